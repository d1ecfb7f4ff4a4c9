"""A FAISS index of window codes, which finds a template's frames without a pass over all of them."""

import math
from importlib import import_module
from typing import Any

import torch
from torch import Tensor

from track_transfer.search.window_codes import WindowCodes
from track_transfer.search.windows import Windows

TRAINING_PER_LIST = 40
PROBED_LISTS = 24
# A template's nearest windows cluster in its top few frames, so covering more frames takes many neighbors.
NEIGHBORS_PER_FRAME = 32
MAX_NEIGHBORS = 2048  # The limit of FAISS's GPU indexes.
BLOCK_SIZE = 2048


def is_faiss_usable(device: torch.device) -> bool:
    """On a GPU, only faiss-gpu is faster than a linear scan."""
    return device.type == "cpu" or (device.type == "cuda" and _import_faiss().get_num_gpus() > 0)


def search_top_frames(codes: WindowCodes, windows: Windows, count: int) -> Tensor:
    """Each template's `count` most promising frames: Q x count."""
    faiss, device = _import_faiss(), windows.frames.device
    list_count = max(1, min(round(math.sqrt(len(windows))), len(windows) // TRAINING_PER_LIST))
    index = faiss.index_factory(codes.windows.shape[1], f"IVF{list_count},SQ8", faiss.METRIC_INNER_PRODUCT)
    index.cp.niter, index.cp.min_points_per_centroid, index.nprobe = 8, 1, min(list_count, PROBED_LISTS)
    if device.type == "cuda" and is_faiss_usable(device):
        resources = faiss.StandardGpuResources()  # One a thread, since they cannot be shared.
        resources.setTempMemory(2**28)
        index = faiss.index_cpu_to_gpu(
            resources, torch.cuda.current_device() if device.index is None else device.index, index
        )
    index.train(_to_numpy(codes.windows[:: max(1, len(windows) // (TRAINING_PER_LIST * list_count))]))
    for block in codes.windows.split(64 * BLOCK_SIZE):
        index.add(_to_numpy(block))

    neighbor_count, parts = min(len(windows), NEIGHBORS_PER_FRAME * count, MAX_NEIGHBORS), []
    for block in codes.templates.split(BLOCK_SIZE):
        # FAISS pads missing neighbors with the ID -1.
        scores, ids = (torch.from_numpy(part).to(device) for part in index.search(_to_numpy(block), neighbor_count))
        frame_scores = scores.new_full((len(block), len(windows.counts)), -torch.inf)
        parts.append(
            frame_scores.scatter_reduce(1, windows.frames[ids], scores.where(ids >= 0, -torch.inf), "amax").topk(count)
        )
    scores, frames = map(torch.cat, zip(*parts, strict=True))
    if (is_incomplete := scores[:, -1].isinf()).any():
        frames[is_incomplete] = codes.search_top_frames(windows, count, is_incomplete)
    return frames


def _import_faiss() -> Any:
    """Loaded on use: beside torch it can crash on macOS, and most runs are too small to need it."""
    return import_module("faiss")


def _to_numpy(codes: Tensor) -> Any:
    return codes.float().cpu().contiguous().numpy()
