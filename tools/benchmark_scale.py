"""Ten times the images, and ten times the videos, from cached features: the backbone's own pass is plainly linear.

The images are copies with other bytes and perturbed features. The videos are the same ones under other names.
"""

import copy
import shutil
from dataclasses import replace
from pathlib import Path

import torch
import torch.nn.functional as F
from benchmark_data import Benchmark, print_header, print_row
from timing import ResourceUsage, time_command

import track_transfer as tt
from track_transfer.datasets.tags import TaggedImage, read_tags, write_tags
from track_transfer.datasets.video_discovery import find_videos
from track_transfer.features.image_dataset import ImageDataset, get_features_entry
from track_transfer.parallel import parallel_map
from track_transfer.pipeline.workspace import resume_run
from track_transfer.utils.files import hash_file
from track_transfer.utils.sampling import sample_evenly

FACTOR = 10
NOISE = 0.2  # Of a token's length.
IMAGES_BESIDE_VIDEOS = 300


def time_scale(bench: Benchmark, scratch: Path, device: torch.device) -> None:
    run, cache = bench.work / "labels", scratch / "cache"
    tt.run(bench.images, bench.tags, bench.videos, out=run, train=False, cache=bench.cache, device=str(device))
    for kind in "clips", "segments":
        shutil.copytree(bench.cache / kind, cache / kind, copy_function=lambda old, new: Path(new).hardlink_to(old))
    with resume_run(run, device=str(device)) as workspace:
        dataset = workspace.dataset.with_reserve_negatives()
        copies = [_copy_images(dataset, number, scratch / "images", cache) for number in range(FACTOR)]
    video_records = find_videos(bench.videos, read_tags(bench.images, bench.tags).classes)
    for number in range(FACTOR):
        for video in video_records:
            (link := scratch / "videos" / video.class_name / f"{number}-{video.path.name}").parent.mkdir(
                parents=True, exist_ok=True
            )
            link.symlink_to(video.path.absolute())

    def label(images: list[TaggedImage], videos: Path) -> ResourceUsage:
        for derived in scratch / "run", cache / "proposals", cache / "regions":
            shutil.rmtree(derived, ignore_errors=True)
        write_tags(scratch / "tags.csv", images)
        inputs = scratch / "images", "--tags", scratch / "tags.csv", "--videos", videos
        return time_command(
            "run", *inputs, "--out", scratch / "run", "--no-train", "--cache", cache, "--device", device
        )

    print_header("photos", "clips", "seconds", "peak GB")
    few = sample_evenly(copies[0], IMAGES_BESIDE_VIDEOS)
    print_row(len(few), len(video_records), *label(few, bench.videos))
    print_row(len(few), FACTOR * len(video_records), *label(few, scratch / "videos"))
    for images in copies[0], [image for image_noise in copies for image in image_noise]:
        print_row(len(images), len(video_records), *label(images, bench.videos))
        # The first copies keep the images' names, so that they can be scored.
        print("pseudo_gt.json", bench.score_labels(scratch / "run/pseudo_gt.json"))


def _copy_images(dataset: ImageDataset, number: int, directory: Path, cache: Path) -> list[TaggedImage]:
    extractor = copy.copy(dataset.extractor)
    extractor.cache = replace(extractor.cache, directory=cache)
    noise = torch.randn(2**22, generator=torch.Generator().manual_seed(number))
    directory.mkdir(exist_ok=True)

    def write(index: int) -> TaggedImage:
        image, features = dataset.images[index], dataset.load_features(index)
        path = directory / (f"{number}-{image.path.name}" if number else image.path.name)
        path.write_bytes(image.path.read_bytes() + bytes(number + 1))  # Decoders ignore what follows an image.
        image_noise = noise[index : index + features.tokens.numel()].view(features.tokens.shape)
        tokens = F.normalize(features.tokens + image_noise * NOISE / image_noise.shape[-1] ** 0.5, dim=-1).half()
        get_features_entry(hash_file(path), extractor).write(replace(features, tokens=tokens).to_tensors())
        return TaggedImage(path.name, frozenset(dataset.classes[tag] for tag in image.tags))

    return parallel_map(write, range(len(dataset.images)), "Copying")
