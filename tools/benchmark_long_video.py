"""Peak memory of sampling the frames and clips of an hour of generated 1080p video with interval tags."""

import argparse
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import av
import numpy as np
from benchmark_data import print_header, print_row
from timing import time_call

from track_transfer.datasets.tag_options import TagOptions
from track_transfer.datasets.video_frames import read_frame_table, read_video_tags, write_frames

WIDTH, HEIGHT, LOOP_SECONDS = 1920, 1080, 60


def write_looped_video(path: Path, minutes: int, rate: int) -> None:
    """A square moves every 6 seconds. One minute is encoded, and its packets are repeated."""
    with av.open(path, "w") as container:
        stream = container.add_stream("libx264", rate, {"preset": "ultrafast"}, width=WIDTH, height=HEIGHT)
        packets = []
        for index in range(LOOP_SECONDS * rate):
            pixels, left = np.full((HEIGHT, WIDTH, 3), 90, np.uint8), 150 * (index // (6 * rate))
            pixels[400:700, left : left + 300] = 230
            packets += stream.encode(av.VideoFrame.from_ndarray(pixels, "rgb24"))
        packets += stream.encode()
        for index, original in enumerate(packets * minutes):
            packet = av.Packet(bytes(original))
            packet.stream, packet.time_base, packet.is_keyframe = stream, original.time_base, original.is_keyframe
            packet.pts = packet.dts = index
            container.mux(packet)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=int, default=60)
    parser.add_argument("--rate", type=int, default=1, help="frames a second")
    arguments = parser.parse_args()
    with TemporaryDirectory() as name:
        video, table, frames = Path(name, "long.mp4"), Path(name, "intervals.csv"), Path(name, "frames")
        write_looped_video(video, arguments.minutes, arguments.rate)
        rows = (f"long.mp4,{start},{start + 30},square\n" for start in range(0, 60 * arguments.minutes, 120))
        table.write_text("video,start,end,class\n" + "".join(rows))
        start = time.process_time()
        _, usage = time_call(lambda: write_frames(frames, *read_video_tags(video, table, TagOptions()), None))
        print_header("frames decoded", "frames kept", "CPU seconds", "added GB")
        decoded_count, kept_count = 60 * arguments.minutes * arguments.rate, len(read_frame_table(frames).images)
        print_row(decoded_count, kept_count, time.process_time() - start, f"{usage.gigabytes:.2f}")


if __name__ == "__main__":
    main()
