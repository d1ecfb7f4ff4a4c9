"""The peak memory of `tt detect` on a short video and on an hour of it. The video pans over one image."""

import argparse
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from benchmark_data import print_header, print_row
from timing import time_command

from track_transfer.datasets.images import read_image, resize_image
from track_transfer.datasets.video_writer import write_video

FRAME_SIZE, FRAME_RATE, SAMPLED_RATE = (160, 96), 2, 1
DURATIONS_MINUTES = (2, 60)


def main(detector: Path, image_path: Path) -> None:
    pixels = resize_image(read_image(image_path).pixels, FRAME_SIZE)
    print_header("minutes of video", "frames detected", "peak MB")
    for minutes in DURATIONS_MINUTES:
        with TemporaryDirectory() as directory:
            frames = (np.roll(pixels, index, axis=1) for index in range(60 * minutes * FRAME_RATE))
            write_video(video := Path(directory, "video.mp4"), frames, FRAME_RATE)
            usage = time_command("detect", detector, video, "--out", video.with_suffix(".csv"), "--fps", SAMPLED_RATE)
        print_row(minutes, 60 * minutes * SAMPLED_RATE, 1000 * usage.gigabytes)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("detector", type=Path)
    parser.add_argument("image", type=Path, help="an image in which the detector finds objects")
    arguments = parser.parse_args()
    main(arguments.detector, arguments.image)
