"""Mean IoU of the chosen track, with and without the mined regions, also in videos in which something else moves.

For those, each video that has true tracks gets a video of another class beside it. Its own boxes do not move.
"""

import json
from itertools import cycle
from pathlib import Path

import numpy as np
from benchmark_data import Benchmark, build_argument_parser, print_header, print_row

import track_transfer as tt
from track_transfer.datasets.video_writer import write_video
from track_transfer.datasets.videos import read_frame_rate, read_frames
from track_transfer.pipeline.run_directory import TRACKS_FILE
from track_transfer.pipeline.workspace import resume_run

SETTINGS = {"voting.candidates": []}


def write_distractor_videos(benchmark: Benchmark, run: Path, directory: Path) -> None:
    names = json.loads((benchmark.data / "truth" / "tracks.json").read_text())
    with resume_run(run) as workspace:
        videos = [video for video in workspace.video_files if video.name in names]
    for index, video in enumerate(videos):
        # Videos are sorted by class, so the search starts far from this one.
        start = (index + len(videos) // 2) % len(videos)
        other = next(other for other in videos[start:] + videos[:start] if other.class_name != video.class_name)
        frames = [frame.read_pixels() for frame in read_frames(video)]
        others = [frame.read_pixels(frames[0].shape[1::-1]) for frame in read_frames(other)]
        (path := directory / video.name).parent.mkdir(parents=True, exist_ok=True)
        # A shorter video plays forward and then backward, so that it has no cut.
        write_video(path, map(np.hstack, zip(frames, cycle(others + others[::-1]))), read_frame_rate(video))


def score_tracks(benchmark: Benchmark, videos: Path, run: Path, uses_regions: bool) -> dict[str, float]:
    settings = SETTINGS | {"tracking.choose_by_regions": uses_regions}
    options = {"config": "track_and_transfer_quick", "settings": settings, "cache": benchmark.cache}
    tt.run(benchmark.images, benchmark.tags, videos, out=run, train=False, replace=True, **options)
    return benchmark.score_tracks(run / TRACKS_FILE)


def main() -> None:
    benchmark = Benchmark.from_arguments(build_argument_parser(__doc__).parse_args())
    run, distractors = benchmark.work / "tracks", benchmark.work / "distractors"
    print_header("videos", "first track", "chosen by the mined regions", "best of 9")
    for name, videos in ("as they are", benchmark.videos), ("beside another class's", distractors):
        if not videos.is_dir():
            write_distractor_videos(benchmark, run, videos)
        first, chosen = (score_tracks(benchmark, videos, run, uses_regions) for uses_regions in (False, True))
        print_row(name, first["iou"], chosen["iou"], chosen["best_of_9"])


if __name__ == "__main__":
    main()
