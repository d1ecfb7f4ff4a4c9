"""Tracks in the manner of Track and Segment (Xiao and Lee), as section 3.4 of Track and Transfer describes them.

Proposals are scored for objectness; strong ones that recur form groups; and from each group a discriminative model
grows a track, frame by frame. No constants are published, so those here are this package's.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from track_transfer.datasets.frame_reader import open_frame_reader
from track_transfer.features.projection import Projection
from track_transfer.features.pyramid import pool_boxes
from track_transfer.features.ridge_classifier import RidgeClassifier, RidgeStatistics, compute_moments
from track_transfer.features.score_maps import upsample_scores
from track_transfer.proposals.propose import Proposer
from track_transfer.search.neighbors import find_nearest_images
from track_transfer.structures.boxes import box_area, box_iou, rescale_boxes
from track_transfer.tracking.analysis import AnalyzedVideo, Segment
from track_transfer.tracking.objectness import compute_motion_evidence
from track_transfer.tracking.tracks import Tracks
from track_transfer.utils.cache import Tensors

TOKEN_DIMENSIONS = 24
GRID = (3, 3)
OBJECT_THRESHOLD = 0.5
TOP_PROPOSAL_COUNT = 60
GROUP_FRACTION = 1 / 3  # Of the frames.
SAME_GROUP_IOU = 0.6
NEGATIVE_IOU = 0.3
RIDGE = 1e-2
# Relative to the model's score, which is about 1 on the object.
OBJECTNESS_WEIGHT, CONTINUITY_WEIGHT = 1.0, 0.5


@dataclass(frozen=True)
class ScoredProposals:
    """R proposals in each of T frames: `boxes` T x R x 4, unit-length `descriptors` T x R x D, `objectness` T x R."""

    boxes: Tensor
    descriptors: Tensor
    objectness: Tensor


def track_proposals(
    video: AnalyzedVideo, index: int, objectness: RidgeClassifier, proposer: Proposer
) -> tuple[Tracks, Tensor]:
    """The ranked tracks of a video's segment, and its T x H x W appearance objectness."""
    segment, count = video.load_segment(index), video.settings.tracks
    appearance = objectness.compute_normalized_scores(segment.features.tokens)
    proposals = _score_proposals(segment, load_segment_proposals(video, index, proposer), appearance)
    paths = [grow_track(proposals, group) for group in find_groups(proposals, count)]
    rows = torch.arange(len(segment.frames))
    # Segments are joined, so each has the same number of tracks; the surplus tracks have quality 0.
    boxes, quality = torch.zeros(len(rows), count, 4), torch.zeros(len(rows), count)
    for rank, path in enumerate(paths):
        boxes[:, rank], quality[:, rank] = proposals.boxes[rows, path], 1
    tracks = Tracks(segment.frames, torch.full_like(rows, video.shots[index]), boxes, quality, torch.zeros_like(rows))
    return tracks, torch.stack([upsample_scores(scores, segment.features.colors[0]) for scores in appearance])


def load_segment_proposals(video: AnalyzedVideo, index: int, proposer: Proposer) -> list[Tensor]:
    """The proposals of each analysed frame of a segment, from the cache if they are there."""

    def compute() -> Tensors:
        segment, read_frame = video.load_segment(index), open_frame_reader(video.video)
        return {
            str(row): proposer(partial(read_frame, frame_index), partial(torch.clone, tokens))
            for row, (frame_index, tokens) in enumerate(
                zip(segment.frames.tolist(), segment.features.tokens, strict=True)
            )
        }

    assert video.entry is not None
    entry = video.extractor.cache.get_entry("frame proposals", video.entry.key, index, proposer.key)
    stored = entry.get_or_compute(compute)
    return [stored[str(row)] for row in range(len(stored))]


def compute_box_fit(masks: Tensor, boxes: Tensor) -> Tensor:
    """How well T x R x 4 boxes outline the mass of T x h x w masks: its share inside, times the root of its density."""
    height, width = masks.shape[1:]
    sums = F.pad(masks.cumsum(1).cumsum(2), (1, 0, 1, 0))
    corners = boxes[..., [0, 1, 2, 1, 0, 3, 2, 3]].unflatten(-1, (4, 2))
    # Between its grid points, the integral of a map of flat cells is bilinear.
    at_corners = F.grid_sample(sums[:, None], 2 * corners - 1, align_corners=True)[:, 0]
    inside = (at_corners @ torch.tensor([1.0, -1, -1, 1])).clamp(min=0)
    density = inside / box_area(rescale_boxes(boxes, (1, 1), (width, height))).clamp(min=1e-6)
    return inside / sums[:, -1, -1, None].clamp(min=1e-6) * density.sqrt()


def find_groups(proposals: ScoredProposals, count: int) -> list[dict[int, int]]:
    """At most `count` distinct groups, by descending mean objectness. Each maps its frames to its proposals there."""
    top_indices = proposals.objectness.topk(min(TOP_PROPOSAL_COUNT, proposals.objectness.shape[1])).indices
    descriptors = proposals.descriptors.take_along_dim(top_indices[..., None], 1)
    frames, member_ranks = find_nearest_images(
        descriptors.flatten(0, 1), descriptors, max(1, round(GROUP_FRACTION * len(top_indices)))
    )
    members = top_indices[frames, member_ranks]
    group_scores, boxes = proposals.objectness[frames, members].mean(1), proposals.boxes[frames, members]
    groups: list[dict[int, int]] = []
    while len(groups) < count and group_scores.max() >= 0:
        best = int(group_scores.argmax())
        groups.append(dict(zip(frames[best].tolist(), members[best].tolist(), strict=True)))
        # A group in other frames may cover the same object, so each frame is compared with the nearest member.
        nearest = (torch.arange(len(top_indices))[:, None] - frames[best]).abs().argmin(1)
        group_scores[box_iou(boxes, boxes[best, nearest[frames]]).mean(1) > SAME_GROUP_IOU] = -1
        group_scores[best] = -1
    return groups


def grow_track(proposals: ScoredProposals, group: dict[int, int]) -> Tensor:
    """A proposal in each of the T frames. Each iteration extends the track by one frame and refits the model."""
    frame_count, track = len(proposals.boxes), dict(group)
    statistics = RidgeStatistics.sum(_compute_statistics(proposals, frame, member) for frame, member in group.items())
    while len(track) < frame_count:
        model = statistics.fit(RIDGE)
        adjacent = {source_frame + step: source_frame for source_frame in sorted(track) for step in (-1, 1)}
        for frame, source_frame in adjacent.items():
            if 0 <= frame < frame_count and frame not in track:
                overlap = box_iou(proposals.boxes[frame], proposals.boxes[source_frame, track[source_frame]])
                prior = OBJECTNESS_WEIGHT * proposals.objectness[frame] + CONTINUITY_WEIGHT * overlap
                track[frame] = int((model(proposals.descriptors[frame]) + prior).argmax())
                statistics += _compute_statistics(proposals, frame, track[frame])
    return torch.tensor([track[frame] for frame in range(frame_count)])


def _compute_statistics(proposals: ScoredProposals, frame: int, member: int) -> RidgeStatistics:
    is_negative = box_iou(proposals.boxes[frame], proposals.boxes[frame, member]) < NEGATIVE_IOU
    return RidgeStatistics(
        compute_moments(proposals.descriptors[frame, member]),
        compute_moments(proposals.descriptors[frame], is_negative),
    )


def _score_proposals(segment: Segment, frame_proposals: Sequence[Tensor], appearance: Tensor) -> ScoredProposals:
    slots = torch.arange(max(map(len, frame_proposals)))
    boxes = torch.stack([frame_boxes[slots % len(frame_boxes)] for frame_boxes in frame_proposals])
    moving, reliability = compute_motion_evidence(segment.speeds)
    fits = [compute_box_fit((cells > OBJECT_THRESHOLD).float(), boxes) for cells in (appearance, moving)]
    objectness = (fits[0] + reliability[:, None] * fits[1]) / (1 + reliability[:, None])
    is_padding = slots >= torch.tensor([len(frame_boxes) for frame_boxes in frame_proposals])[:, None]
    objectness[is_padding] = 0
    tokens = Projection.fit(segment.features.tokens.flatten(0, 2), TOKEN_DIMENSIONS)(segment.features.tokens)
    descriptors = [
        pool_boxes([grid], frame_boxes, GRID)[slots % len(frame_boxes)]
        for grid, frame_boxes in zip(tokens, frame_proposals, strict=True)
    ]
    return ScoredProposals(boxes, torch.stack(descriptors), objectness)
