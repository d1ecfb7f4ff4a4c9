"""Linking blobs into tracks by the Hungarian algorithm, and each track's confidence."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
from scipy.optimize import linear_sum_assignment
from scipy.spatial.distance import cdist

from track_transfer.motion.registration import transform_points
from track_transfer.tracking.blobs import Blob

MAX_MISSED_FRAMES = 2
MIN_TRACK_LENGTH = 3
# A link costs 1 for each of: a prediction error of the blob's side, this colour distance, this log size ratio.
COLOR_SCALE, LOG_SIZE_SCALE = 40.0, 0.7
MAX_LINK_COST = 2.5
# The weight of the prediction error where no velocity is known, which widens the search radius.
UNKNOWN_VELOCITY_WEIGHT = 0.4
MIN_DISPLACEMENT = 0.4  # Over the whole track, against the camera, in sides of the blob.
LENGTH_SCALE = 2.0


@dataclass
class BlobTrack:
    """`blobs` by analysed frame index. `position` is the last blob's center, moved with the camera since."""

    blobs: dict[int, Blob]
    position: np.ndarray
    velocity: np.ndarray | None = None
    costs: list[float] = field(default_factory=list)
    steps: list[np.ndarray] = field(default_factory=list)

    @property
    def last_row(self) -> int:
        return next(reversed(self.blobs))

    def compute_confidence(self) -> float:
        """0..1 from the length, the link costs and the blobs' saliency; 0 for change that stays in one position."""
        if len(self.blobs) < MIN_TRACK_LENGTH:
            return 0.0
        side = np.median([_compute_sizes(blob.box).prod() ** 0.5 for blob in self.blobs.values()])
        path = np.cumsum([np.zeros(2), *self.steps], axis=0)
        if np.linalg.norm(np.ptp(path, axis=0)) < MIN_DISPLACEMENT * side:
            return 0.0
        length = 1 - np.exp(-len(self.costs) / LENGTH_SCALE)
        consistency = 1 - np.median(self.costs) / MAX_LINK_COST
        return float(length * consistency * np.median([blob.saliency for blob in self.blobs.values()]))

    def compute_size_consistency(self) -> np.ndarray:
        """For each blob, its area's ratio in 0..1 to the median of the track: low for merged and partial blobs."""
        areas = np.array([_compute_sizes(blob.box).prod() for blob in self.blobs.values()])
        return np.minimum(areas / np.median(areas), np.median(areas) / areas)


def link_blobs(
    blobs: Sequence[Sequence[Blob]], frames: Sequence[int], homographies: Sequence[np.ndarray]
) -> list[BlobTrack]:
    """Tracks through the blobs of T frames with the numbers `frames`; T - 1 `homographies` map each to the next."""
    tracks = [BlobTrack({0: blob}, _compute_centers(blob.box)) for blob in blobs[0]]
    active = list(tracks)
    for row, homography in enumerate(homographies, 1):
        active = [track for track in active if row - track.last_row <= MAX_MISSED_FRAMES + 1]
        for track in active:
            track.position = transform_points(track.position[None], homography)[0]
        unmatched = dict(enumerate(blobs[row]))
        if active and unmatched:
            elapsed = np.array([frames[row] - frames[track.last_row] for track in active])
            costs = _compute_link_costs(active, blobs[row], elapsed)
            for index, column in zip(*linear_sum_assignment(np.minimum(costs, MAX_LINK_COST)), strict=True):
                if costs[index, column] < MAX_LINK_COST:
                    track, blob = active[index], unmatched.pop(column)
                    step = _compute_centers(blob.box) - track.position
                    track.blobs[row], track.position, track.velocity = (
                        blob,
                        track.position + step,
                        step / elapsed[index],
                    )
                    track.costs.append(float(costs[index, column]))
                    track.steps.append(step)
        started = [BlobTrack({row: blob}, _compute_centers(blob.box)) for blob in unmatched.values()]
        tracks += started
        active += started
    return tracks


def _compute_link_costs(tracks: Sequence[BlobTrack], blobs: Sequence[Blob], elapsed: np.ndarray) -> np.ndarray:
    """N x M costs. Flow and the last step each predict a position, and the nearer prediction counts."""
    previous = [track.blobs[track.last_row] for track in tracks]
    previous_sizes, boxes = _compute_sizes(np.array([b.box for b in previous])), np.array([b.box for b in blobs])
    positions, unknown = np.array([track.position for track in tracks]), np.full(2, np.nan)
    errors = []
    for velocities in ([blob.velocity for blob in previous], [track.velocity for track in tracks]):
        known = np.array([unknown if velocity is None else velocity for velocity in velocities])
        errors.append(cdist(positions + known * elapsed[:, None], _compute_centers(boxes)))
    sides = np.sqrt(previous_sizes.prod(1))[:, None]
    distances = cdist(positions, _compute_centers(boxes)) / sides
    motion = np.fmin(np.fmin(*errors) / sides, 0.5 + UNKNOWN_VELOCITY_WEIGHT * distances)
    color = cdist([blob.color for blob in previous], [blob.color for blob in blobs]) / COLOR_SCALE
    size = cdist(np.log(previous_sizes), np.log(_compute_sizes(boxes))) / LOG_SIZE_SCALE
    return motion + color + size


def _compute_sizes(boxes: np.ndarray) -> np.ndarray:
    return boxes[..., 2:] - boxes[..., :2]


def _compute_centers(boxes: np.ndarray) -> np.ndarray:
    return (boxes[..., :2] + boxes[..., 2:]) / 2
