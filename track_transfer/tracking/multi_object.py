"""Multi-object tracking on pixels, with no learned model: background subtraction, blobs and linking."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Self

import numpy as np
import torch
from torch import Tensor

from track_transfer.motion.foreground import compute_changed_fraction, compute_foreground_scores
from track_transfer.motion.registration import estimate_homography, normalize_contrast
from track_transfer.motion.shots import FrameSample
from track_transfer.structures.boxes import get_size, rescale_boxes
from track_transfer.structures.sizes import limit_long_side
from track_transfer.structures.tensor_table import TensorTable, empty_boxes, empty_indices
from track_transfer.tracking.blobs import FlowPair, find_blobs
from track_transfer.tracking.linking import link_blobs

MAX_LONG_SIDE = 960
# Analysed frames used as background references, in order of preference. Distant ones reveal slow objects.
REFERENCE_OFFSETS = (2, 4, 7, 1, 3, 5, 6)
REFERENCE_COUNT = 6
MIN_CONFIDENCE = 0.15
# Without a track, a shot has motion if this fraction of the pixels differs between two registered frames.
MIN_CHANGED_FRACTION = 5e-4


@dataclass(frozen=True)
class ObjectTracks(TensorTable):
    """One row for each object in each analysed frame of a segment, ordered by frame and then by descending score.

    `rows` (N) indexes the segment's frames, `track_ids` (N) counts from 0 within the segment, `boxes` (N x 4) is in
    fractions of the frame, and `scores` (N) is in 0..1.
    """

    rows: Tensor = field(default_factory=empty_indices)
    track_ids: Tensor = field(default_factory=empty_indices)
    boxes: Tensor = field(default_factory=empty_boxes)
    scores: Tensor = field(default_factory=lambda: torch.zeros(0))


@dataclass(frozen=True)
class TrackingFrame:
    """An analysed frame's uint8 H x W x 3 pixels, and its pair with a nearby frame for flow."""

    index: int
    pixels: np.ndarray
    flow_pair: FlowPair

    @classmethod
    def from_sample(cls, sample: FrameSample) -> Self:
        frame = sample.frame
        size = limit_long_side(frame.size, MAX_LONG_SIDE)
        pixels, neighbor = frame.read_pixels(size), (frame, *sample.neighbors)[-1]
        first, second = normalize_contrast(pixels), normalize_contrast(neighbor.read_pixels(size))
        pair = FlowPair(first, second, estimate_homography(first, second), neighbor.index - frame.index or 1)
        return cls(frame.index, pixels, pair)


def track_objects(frames: Sequence[TrackingFrame]) -> tuple[ObjectTracks, bool]:
    """The tracks through consecutive analysed frames of a shot, and whether anything moves against the background."""
    homographies = [estimate_homography(a.flow_pair.first, b.flow_pair.first) for a, b in pairwise(frames)]
    blobs = []
    for row, frame in enumerate(frames):
        references = [
            (frames[other].pixels, _compose_homographies(homographies, row, other))
            for other in _select_references(row, len(frames))
        ]
        blobs.append(find_blobs(frame.pixels, compute_foreground_scores(frame.pixels, references), frame.flow_pair))

    size, parts = get_size(frames[0].pixels), list[ObjectTracks]()
    for track in link_blobs(blobs, [frame.index for frame in frames], homographies):
        if (confidence := track.compute_confidence()) >= MIN_CONFIDENCE:
            rows = torch.tensor(list(track.blobs))
            boxes = torch.from_numpy(np.stack([blob.box for blob in track.blobs.values()])).float()
            scores = torch.from_numpy(confidence * track.compute_size_consistency() ** 0.5).float()
            parts.append(
                ObjectTracks(rows, torch.full_like(rows, len(parts)), rescale_boxes(boxes, size, (1, 1)), scores)
            )
    objects = ObjectTracks.join(parts)
    has_motion = bool(parts) or any(
        _has_change(frames, homographies, row, other) for row, other in _select_motion_pairs(len(frames))
    )
    return objects[(objects.rows - objects.scores.double()).argsort(stable=True)], has_motion


def _select_motion_pairs(frame_count: int) -> list[tuple[int, int]]:
    """The longest baseline reveals slow objects, and the short ones brief motion or motion during a long pan."""
    return [(0, frame_count - 1), *pairwise(range(frame_count))]


def _has_change(frames: Sequence[TrackingFrame], homographies: Sequence[np.ndarray], row: int, other: int) -> bool:
    reference = frames[other].pixels, _compose_homographies(homographies, row, other)
    return compute_changed_fraction(frames[row].pixels, *reference) > MIN_CHANGED_FRACTION


def _select_references(row: int, frame_count: int) -> list[int]:
    candidates = (row + sign * offset for offset in REFERENCE_OFFSETS for sign in (-1, 1))
    return [other for other in candidates if 0 <= other < frame_count][:REFERENCE_COUNT]


def _compose_homographies(homographies: Sequence[np.ndarray], source: int, target: int) -> np.ndarray:
    """The homography from frame `source` to frame `target`, from those between consecutive frames."""
    product = np.eye(3)
    for homography in homographies[min(source, target) : max(source, target)]:
        product = homography @ product
    return product if source < target else np.linalg.pinv(product)
