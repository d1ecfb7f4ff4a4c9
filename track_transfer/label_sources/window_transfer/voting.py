"""Hough voting: the modes of transferred boxes in the 4-D space of their corners, by mean shift."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from track_transfer.settings import VotingSettings
from track_transfer.structures.boxes import box_area, pairwise_iou

SEEDS = 24
MAX_STEPS = 50
TOLERANCE = 1e-2  # In bandwidths.
BATCH = 64
# With no limit on the number of modes: the side of the bins that each give a seed, in bandwidths, and the least
# height of a mode as a fraction of the highest.
SEED_BIN_SIDE, MIN_RELATIVE_HEIGHT = 3.0, 0.1


@dataclass(frozen=True)
class Modes:
    """`boxes` is M x 4, the strongest first, and `votes` is M: Eq. 1 with a kernel of height one."""

    boxes: Tensor
    votes: Tensor


def compute_vote_agreement(boxes: Tensor, modes: Modes | None) -> Tensor:
    """Each of N x 4 boxes' best overlap with a mode, discounted for the weaker modes."""
    if modes is None or not len(modes.votes):
        return torch.zeros(len(boxes))
    return (pairwise_iou(boxes, modes.boxes) * (modes.votes / modes.votes[0]).sqrt()).amax(1)


def find_vote_modes(image_votes: Sequence[Tensor], settings: VotingSettings) -> list[Modes]:
    """The modes of each image's N x 4 boxes, in pixels; N is at least 1."""
    if settings.modes is None:
        return [_find_all_modes(boxes, settings) for boxes in image_votes]
    result = []
    for start in range(0, len(image_votes), BATCH):
        batch = image_votes[start : start + BATCH]
        bandwidths = torch.tensor([compute_bandwidth(boxes, settings) for boxes in batch])[:, None, None]
        points = pad_sequence(list(batch), batch_first=True) / bandwidths
        counts = torch.tensor([len(boxes) for boxes in batch])
        starts = torch.arange(SEEDS) * counts[:, None] // SEEDS
        peaks, heights = mean_shift(points, torch.arange(points.shape[1]) < counts[:, None], starts)
        boxes, votes = _select_distinct_modes(peaks, heights, settings.modes)
        kept = votes >= max(settings.min_votes, 1e-6)
        result += [Modes(b[keep], v[keep]) for b, v, keep in zip(boxes * bandwidths, votes, kept, strict=True)]
    return result


def _find_all_modes(boxes: Tensor, settings: VotingSettings) -> Modes:
    """Seeds come from every occupied bin, so their number grows with the number of objects."""
    bandwidth = compute_bandwidth(boxes, settings)
    points = boxes / bandwidth
    starts = torch.from_numpy(np.unique((points // SEED_BIN_SIDE).numpy(), axis=0, return_index=True)[1])
    [peaks], [heights] = mean_shift(points[None], torch.ones(1, len(points), dtype=torch.bool), starts[None])
    order = heights.argsort(descending=True, stable=True)
    peaks, heights = peaks[order], heights[order]
    is_duplicate = (torch.cdist(peaks, peaks) <= 1).tril(-1).any(1)
    kept = ~is_duplicate & (heights >= max(settings.min_votes, MIN_RELATIVE_HEIGHT * float(heights[0])))
    return Modes(peaks[kept] * bandwidth, heights[kept])


def mean_shift(points: Tensor, present: Tensor, starts: Tensor) -> tuple[Tensor, Tensor]:
    """Climb a unit Gaussian density from the points of each set at the B x S indices `starts`.

    `points` is B x N x D, of which the first are `present` (B x N). Returns peaks B x S x D and their heights B x S.
    """
    peaks = points.gather(1, starts[..., None].expand(-1, -1, points.shape[2]))
    heights, active_rows = torch.zeros(peaks.shape[:2]), torch.arange(len(points))
    for _ in range(MAX_STEPS):
        distances = torch.cdist(peaks[active_rows], points[active_rows]).square_()
        # Without the clamp, far votes give denormal numbers, which are slow.
        kernel = distances.clamp_(max=60).mul_(-0.5).exp_().mul_(present[active_rows, None])
        heights[active_rows] = kernel.sum(2)
        moved = kernel @ points[active_rows] / heights[active_rows, :, None]
        shift = (moved - peaks[active_rows]).abs().amax((1, 2))
        peaks[active_rows] = moved
        if not len(active_rows := active_rows[shift > TOLERANCE]):
            break
    return peaks, heights


def compute_bandwidth(boxes: Tensor, settings: VotingSettings) -> float:
    if settings.bandwidth_unit == "squared_pixels":
        return float(settings.bandwidth**0.5)
    return settings.bandwidth * max(1.0, float(box_area(boxes).median().sqrt()))


def _select_distinct_modes(peaks: Tensor, heights: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """The `count` highest peaks that lie a bandwidth apart; where there are fewer, the rest have no height."""
    rows, boxes, votes = torch.arange(len(peaks)), [], []
    for _ in range(count):
        height, best = heights.max(1)
        boxes.append(peaks[rows, best])
        votes.append(height)
        heights = heights * ((peaks - boxes[-1][:, None]).norm(dim=2) > 1)
    return torch.stack(boxes, 1), torch.stack(votes, 1)
