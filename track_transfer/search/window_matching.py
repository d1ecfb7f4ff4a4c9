"""Sliding templates over every location and scale of many frames, by cosine similarity."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from track_transfer.search import window_index
from track_transfer.search.window_codes import DIMENSIONS, WindowCodes, positive_amax
from track_transfer.search.windows import Windows
from track_transfer.structures.tensor_table import TensorTable
from track_transfer.utils.devices import get_block_size

BLOCK_VALUES = 2**20
# Frames that are scored exactly in addition to the requested count, since the codes' ranking is approximate.
EXTRA_FRAMES = 14
# A window is scored exactly if its approximate score is within this margin of a template's best in the frame.
MARGIN = 0.01
# The size from which building an index is faster than a linear scan.
FAISS_MIN_TEMPLATES, FAISS_MIN_WINDOWS = 3000, 2_000_000

SearchMethod = Literal["auto", "exact", "codes", "faiss"]


@dataclass(frozen=True)
class Matches(TensorTable):
    """Each template's best window in its n best frames, the best first.

    `frames` and `similarities` are Q x n; `boxes` is Q x n x 4, in fractions of the frame.
    """

    frames: Tensor
    boxes: Tensor
    similarities: Tensor


def match_windows(
    templates: Tensor, windows: Windows, count: int, method: SearchMethod = "auto", dtype: torch.dtype = torch.float32
) -> Matches:
    """Match Q x D unit-length templates. Every method but `exact` multiplies in `dtype`."""
    templates, frame_count = templates.to(windows.cells.device), len(windows.counts)
    if method == "auto":
        method = _select_search_method(templates, windows)
    if method == "exact":
        scores, ids = _scan_windows(templates, windows)
    else:
        codes, requested = WindowCodes.build(templates, windows, dtype), min(count + EXTRA_FRAMES, frame_count)
        frames = (
            window_index.search_top_frames(codes, windows, requested)
            if method == "faiss"
            else codes.search_top_frames(windows, requested)
        )
        scores, ids = _score_candidates(templates, windows, codes, frames)
    similarities, ranks = scores.topk(min(count, frame_count))
    ids = ids.gather(1, ranks)
    return Matches(windows.frames[ids].cpu(), windows.boxes[ids].cpu(), similarities.cpu())


def _select_search_method(templates: Tensor, windows: Windows) -> SearchMethod:
    if len(templates) <= DIMENSIONS / 2:
        return "exact"
    is_large = len(templates) >= FAISS_MIN_TEMPLATES and len(windows) >= FAISS_MIN_WINDOWS
    return "faiss" if is_large and window_index.is_faiss_usable(templates.device) else "codes"


def _scan_windows(templates: Tensor, windows: Windows) -> tuple[Tensor, Tensor]:
    """The score and the index of each template's best window in every frame: Q x F."""
    step = max(256, get_block_size(templates.device, BLOCK_VALUES) // max(templates.shape))
    # Filled in place: small results kept between large temporaries would stop glibc from reusing their memory.
    scores = templates.new_empty(len(templates), len(windows.counts))
    indices = torch.empty_like(scores, dtype=torch.long)
    for frame, ids in enumerate(torch.arange(len(windows), device=templates.device).split(windows.counts.tolist())):
        similarities = torch.cat([templates @ windows.get_vectors(part).T for part in ids.split(step)], 1)
        scores[:, frame], indices[:, frame] = similarities.max(1)
    return scores, windows.starts + indices


def _score_candidates(templates: Tensor, windows: Windows, codes: WindowCodes, frames: Tensor) -> tuple[Tensor, Tensor]:
    """The score and the index of each template's best window in each of its Q x n `frames`.

    Templates that selected the same frame share one shortlist of windows, so one matrix product scores them all.
    """
    scores, ids = templates.new_empty(frames.numel()), frames.new_empty(frames.numel())
    templates = templates.to(codes.templates.dtype)
    for block, choices in _group_candidates_by_frame(frames, max(int(windows.counts.max()), templates.shape[1])):
        rows = choices // frames.shape[1]
        candidates, expected = _shortlist_windows(codes, rows, windows.get_frame_windows(block))
        # bfloat16 has three digits, so a frame's best windows would tie. Sums are kept in float32 until the end, and
        # subtracting the expected best there leaves small numbers, which round finely.
        vectors = windows.get_vectors(candidates).to(templates.dtype)
        residuals, indices = torch.baddbmm(-expected, F.embedding(rows, templates), vectors.mT).max(2)
        scores[choices] = residuals.float() + expected[..., 0]
        ids[choices] = candidates.gather(1, indices)
    return scores.view_as(frames), ids.view_as(frames)


def _group_candidates_by_frame(frames: Tensor, values_per_choice: int) -> Iterator[tuple[Tensor, Tensor]]:
    """Blocks of B frames, and their indices in the flattened `frames`: B x K, padded by repeating the last.

    Frames are sorted by descending count, which minimizes the padding within a block.
    """
    indices, counts = frames.flatten().argsort(stable=True), frames.flatten().bincount()
    starts, frame_order = counts.cumsum(0) - counts, counts.argsort(descending=True, stable=True)
    sorted_counts, start = [count for count in counts[frame_order].tolist() if count], 0
    while start < len(sorted_counts):
        step = max(
            1,
            get_block_size(frames.device, BLOCK_VALUES)
            // (2 * values_per_choice * max(sorted_counts[start], DIMENSIONS)),
        )
        block = frame_order[start : min(start + step, len(sorted_counts))]
        slots = torch.arange(_round_up(sorted_counts[start]), device=frames.device)
        yield block, indices[starts[block, None] + slots.minimum(counts[block, None] - 1)]
        start += step


def _shortlist_windows(codes: WindowCodes, rows: Tensor, window_ids: Tensor) -> tuple[Tensor, Tensor]:
    """The B x M windows within MARGIN of any of B x K templates' best score, and those scores: B x K x 1."""
    approximate_scores = F.embedding(rows, codes.templates) @ F.embedding(window_ids, codes.windows).mT
    best = positive_amax(approximate_scores, 2)[..., None]
    margins = approximate_scores.sub_(best).amax(1).float()
    count = min(window_ids.shape[1], _round_up(int((margins > -MARGIN).sum(1).max())))
    return window_ids.gather(1, margins.topk(count).indices), best


def _round_up(size: int) -> int:
    """Round up to one of a few sizes, since oneDNN compiles a kernel for each distinct shape."""
    step = max(16, 2 ** (size.bit_length() - 3))
    return math.ceil(size / step) * step
