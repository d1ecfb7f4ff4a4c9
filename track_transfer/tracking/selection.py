"""Choosing between the multi-object tracks and the single-subject track as the description of a segment's motion."""

import torch
from torch import Tensor

from track_transfer.structures.boxes import box_area, box_centers, box_intersection, box_sizes
from track_transfer.tracking.multi_object import ObjectTracks

CROWD_SCORE, MIN_CROWD_SIZE = 0.4, 3
# Parts of one body move alike: their steps deviate from the median step by less than this fraction of their length.
MAX_RIGID_DEVIATION = 0.4
SMALL_OBJECT_SCORE = 0.6
# In tokens. A box cut from tokens is about MAX_BLURRED_SIDE wide for any object up to MAX_SMALL_SIDE.
MAX_SMALL_SIDE, MAX_BLURRED_SIDE = 2.5, 6.0


def should_use_object_tracks(objects: ObjectTracks, subject_boxes: Tensor, grid_size: tuple[int, int]) -> bool:
    """Whether `objects` shows a crowd, or objects too small for a token grid of `grid_size` (width, height).

    `subject_boxes` is the single-subject track: T x 4 in fractions of the frame, empty where it has no box.
    """
    frame_count, subjects = len(subject_boxes), subject_boxes[objects.rows]
    outside = box_intersection(objects.boxes, subjects) < box_area(objects.boxes) / 2
    confident = objects.scores >= CROWD_SCORE
    if (confident & outside).sum() >= MIN_CROWD_SIZE * frame_count:
        return True
    if confident.sum() >= MIN_CROWD_SIZE * frame_count and _is_motion_independent(objects[confident]):
        return True
    object_sides, subject_sides = (
        (box_sizes(boxes) * torch.tensor(grid_size)).amax(1) for boxes in (objects.boxes, subjects)
    )
    small = (objects.scores >= SMALL_OBJECT_SCORE) & (object_sides <= MAX_SMALL_SIDE)
    # A small blob inside a large subject is one of its parts.
    return len(objects.rows[small & (outside | (subject_sides <= MAX_BLURRED_SIDE))].unique()) > frame_count / 2


def _is_motion_independent(objects: ObjectTracks) -> bool:
    ordered = objects[objects.track_ids.argsort(stable=True)]
    consecutive = (ordered.track_ids.diff() == 0) & (ordered.rows.diff() == 1)
    steps, rows = box_centers(ordered.boxes).diff(dim=0)[consecutive], ordered.rows[1:][consecutive]
    if not len(steps):
        return False
    deviations = torch.cat([steps[rows == row] - steps[rows == row].median(0).values for row in rows.unique()])
    return bool(deviations.norm(dim=1).median() > MAX_RIGID_DEVIATION * steps.norm(dim=1).median())
