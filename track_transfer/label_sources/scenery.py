"""Scenery: the most object-like box at one position in nearly all images, such as a scope's field of view.

It contains whatever the tags are about, so MIL would predict the tags from it and never look inside.
"""

import torch
from torch import Tensor

from track_transfer.label_sources.candidate_bank import CandidateBank
from track_transfer.structures.boxes import box_iou
from track_transfer.utils.sampling import sample_evenly

SAMPLED_IMAGES = 64
SAME_POSITION_IOU = 0.55
# A candidate is scenery if it lies on the best box of this fraction of the images, and scenery matters if it is
# the best box of the second fraction.
RECURRING_FRACTION, DOMINANT_FRACTION = 0.5, 0.85


def find_scenery(bank: CandidateBank) -> Tensor | None:
    """N x K bools, or None if no box dominates the images."""
    rows = sample_evenly(range(len(bank.boxes)), SAMPLED_IMAGES)
    best = bank.objectness.argmax(1)
    overlaps = torch.stack([box_iou(bank.boxes, box) > SAME_POSITION_IOU for box in bank.boxes[rows, best[rows]]])
    is_scenery = bank.is_valid & (overlaps.float().mean(0) > RECURRING_FRACTION)
    return is_scenery if is_scenery.gather(1, best[:, None]).float().mean() > DOMINANT_FRACTION else None
