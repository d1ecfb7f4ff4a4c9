"""What one would write with the usual libraries, as well tuned as we know how. The benchmarks time these."""

import math
import time
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from statistics import mean

import numpy as np
import timm
import torch
import torch.nn.functional as F
from benchmark_data import Benchmark
from sklearn.cluster import MeanShift
from torch import Tensor
from torchvision.models.detection import fasterrcnn_resnet50_fpn

from track_transfer.config import Config
from track_transfer.datasets.images import find_images, read_image, resize_image
from track_transfer.datasets.tags import read_tags
from track_transfer.datasets.video_discovery import find_videos
from track_transfer.datasets.videos import read_frames
from track_transfer.label_sources.window_transfer.voting import SEEDS, compute_bandwidth
from track_transfer.search.windows import Windows
from track_transfer.settings import VotingSettings
from track_transfer.structures.boxes import get_size
from track_transfer.utils.sampling import sample_evenly

FRAME_STEP = 8
TIMED_IMAGES, TIMED_VIDEOS, TIMED_DETECTIONS = 100, 20, 24


@torch.inference_mode()
def match_by_convolution(
    templates: Tensor, pyramids: Sequence[Sequence[Tensor]], shape: tuple[int, int], count: int, device: torch.device
) -> tuple[Tensor, Tensor]:
    """Each template's `count` best frames and their similarities, by `conv2d` on batches of equally sized levels.

    It is channels-last, and on a GPU in float16 with cuDNN's autotuning. It is spared finding the windows' places.
    """
    torch.backends.cudnn.benchmark = True
    dtype, cells = (torch.float16, 2**16) if device.type == "cuda" else (torch.float32, 2**11)
    kernels = templates.unflatten(1, (*shape, -1)).permute(0, 3, 1, 2).to(device, dtype)
    alike, best = defaultdict(list), torch.zeros(len(pyramids), len(templates), device=device)
    for frame, pyramid in enumerate(pyramids):
        for level in pyramid:
            if level.shape[0] >= shape[0] and level.shape[1] >= shape[1]:
                alike[level.shape].append((frame, level))
    for size, members in alike.items():
        step = max(1, cells // (size[0] * size[1]))
        for start in range(0, len(members), step):
            frames, levels = (list(part) for part in zip(*members[start : start + step], strict=True))
            maps = torch.stack(levels).to(device, dtype).permute(0, 3, 1, 2)
            norms = F.avg_pool2d(maps.square().sum(1, keepdim=True), shape, 1, divisor_override=1).sqrt()
            best[frames] = best[frames].maximum(
                F.conv2d(maps, kernels).div_(norms).permute(0, 2, 3, 1).flatten(1, 2).amax(1)
            )
    similarities, frames = best.T.topk(min(count, len(pyramids)))
    return frames.cpu(), similarities.cpu()


@torch.inference_mode()
def time_backbone_baseline(bench: Benchmark, device: torch.device) -> float:
    """Seconds that float32 timm takes for every image and every 8th frame, scaled up from an even sample.

    Decoding is not counted.
    """
    settings = Config().features
    model = (
        timm.create_model(settings.backbone, pretrained=True, dynamic_img_size=True, num_classes=0).eval().to(device)
    )
    patch = model.patch_embed.patch_size[0]

    def seconds(pixels: np.ndarray) -> float:
        scale = settings.long_side / max(pixels.shape[:2])
        width, height = (round(side * scale / patch) * patch for side in get_size(pixels))
        inputs = torch.from_numpy(resize_image(pixels, (width, height))).permute(2, 0, 1)[None].to(device) / 255
        start = time.perf_counter()
        model.forward_features(inputs).cpu()
        return time.perf_counter() - start

    tags, videos = read_tags(bench.images, bench.tags), find_videos(bench.videos)
    images = [read_image(tags.root / image.name).pixels for image in sample_evenly(tags.images, TIMED_IMAGES)]
    frames = [next(read_frames(video)).read_pixels() for video in sample_evenly(videos, TIMED_VIDEOS)]
    frame_count = sum(math.ceil(sum(1 for _ in read_frames(video)) / FRAME_STEP) for video in videos)
    seconds(images[0])
    return sum(
        count * mean(map(seconds, samples)) for samples, count in [(images, len(tags.images)), (frames, frame_count)]
    )


@torch.inference_mode()
def time_faster_rcnn(directory: Path, long_side: int, device: torch.device) -> float:
    """Seconds that torchvision's Faster R-CNN takes for a directory's images, scaled up from an even sample.

    Its weights are random, which changes none of its arithmetic. Loading and decoding are not counted.
    """
    model = fasterrcnn_resnet50_fpn(weights=None, weights_backbone=None, min_size=long_side, max_size=long_side)
    model, names = model.eval().to(device, memory_format=torch.channels_last), find_images(directory)
    images = [read_image(directory / name).pixels for name in sample_evenly(names, TIMED_DETECTIONS)]
    inputs = [torch.tensor(image, device=device).permute(2, 0, 1) / 255 for image in images]
    model(inputs[:1])
    start = time.perf_counter()
    for image in inputs:
        model([image])[0]["boxes"].cpu()
    return (time.perf_counter() - start) * len(names) / len(inputs)


def find_modes_with_sklearn(ballots: Sequence[Tensor], settings: VotingSettings) -> list[np.ndarray]:
    """Each image's modes by scikit-learn, from as few seeds as `vote` takes, and with its bandwidths."""
    return [
        MeanShift(bandwidth=2 * compute_bandwidth(boxes, settings), seeds=np.array(sample_evenly(boxes.numpy(), SEEDS)))
        .fit(boxes.numpy())
        .cluster_centers_
        for boxes in ballots
    ]


def match_by_flat_index(templates: Tensor, windows: Windows, count: int) -> None:
    """faiss-gpu's flat float16 index of every window. It is spared sorting its results by frame."""
    import faiss

    config = faiss.GpuIndexFlatConfig()
    config.useFloat16 = True
    index = faiss.GpuIndexFlatIP(faiss.StandardGpuResources(), templates.shape[1], config)
    for ids in torch.arange(len(windows), device=windows.frames.device).split(2**16):
        index.add(windows.get_vectors(ids).cpu().numpy())
    index.search(templates.numpy(), count)
