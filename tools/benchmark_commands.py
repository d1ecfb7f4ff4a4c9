"""The commands from a cold cache, on one class with three videos and on the whole benchmark."""

import shutil
from pathlib import Path

import torch
from baselines import time_backbone_baseline, time_faster_rcnn
from benchmark_data import Benchmark, print_header, print_row
from timing import ResourceUsage, time_command

import track_transfer as tt
from track_transfer.datasets.images import find_images
from track_transfer.datasets.tags import read_tags
from track_transfer.datasets.video_discovery import find_videos
from track_transfer.utils.sampling import sample_evenly

SMALL_IMAGES, SMALL_VIDEOS = 40, 3


def time_commands(bench: Benchmark, scratch: Path, device: torch.device) -> None:
    _time_all_commands(bench, scratch, device)
    print("\npseudo_gt.json", bench.score_labels(scratch / "run/pseudo_gt.json"))
    print("tracks.json", bench.score_tracks(scratch / "run/tracks.json"))
    print("refined_gt.json", bench.score_labels(scratch / "run/refined_gt.json"))
    print("detections", bench.score_detections(scratch / "found.json"))
    print("cache", tt.cache(scratch / "cache"), flush=True)
    shutil.copytree(scratch / "run", bench.work / "benchmarked", dirs_exist_ok=True)
    _time_all_commands(_make_small_subset(bench, scratch / "small"), scratch / "small", device)


def _make_small_subset(bench: Benchmark, directory: Path) -> Benchmark:
    classes = read_tags(bench.images, bench.tags).classes
    videos = sample_evenly(
        [video for video in find_videos(bench.videos, classes) if video.class_name == classes[-1]], SMALL_VIDEOS
    )
    small = bench.make_single_class_subset(directory, classes[-1], videos, SMALL_IMAGES, SMALL_IMAGES)
    small.test_images.mkdir()
    for image in sample_evenly(find_images(bench.test_images), SMALL_IMAGES):
        shutil.copyfile(bench.test_images / image, small.test_images / image)
    return small


def _time_all_commands(bench: Benchmark, directory: Path, device: torch.device) -> None:
    run, on = directory / "run", ("--device", device)

    def report(name: str, cost: ResourceUsage, baseline: float | None = None) -> None:
        print_row(name, *cost, *((baseline, f"{cost.seconds / baseline:.2f}") if baseline else ("", "")))

    print_header(
        f"{len(read_tags(bench.images, bench.tags).images)} images", "seconds", "peak GB", "baseline", "share of it"
    )
    report(
        "`tt mine`",
        mine := time_command(
            "mine", bench.images, "--tags", bench.tags, "--out", run, "--cache", directory / "cache", *on
        ),
    )
    report("`tt transfer`", transfer := time_command("transfer", run, "--videos", bench.videos, *on))
    labels = ResourceUsage(mine.seconds + transfer.seconds, max(mine.gigabytes, transfer.gigabytes))
    report("both, against a plain pass", labels, time_backbone_baseline(bench, device))
    report(
        "again, nothing changed",
        time_command(
            "run", bench.images, "--tags", bench.tags, "--videos", bench.videos, "--out", run, "--no-train", *on
        ),
    )
    report("`tt train`", time_command("train", run, *on))
    detect = time_command("detect", run, bench.test_images, "--out", directory / "found.json", *on)
    long_side = round(tt.Config().features.long_side * tt.Config().detector.enlarge)
    report("`tt detect`, against Faster R-CNN", detect, time_faster_rcnn(bench.test_images, long_side, device))
    report("`tt review`", time_command("review", run))
    report("`tt export`", time_command("export", run, "--out", directory / "export"))
