"""Ranking token groups by their contrast with their surround. Boxes are in cells."""

import torch
from torch import Tensor
from torchvision.ops import nms, roi_align

from track_transfer.structures.boxes import box_area, box_sizes, clip_boxes, get_size

SURROUND_CELLS = 1.5
# Scores are in standard deviations of the boxes' contrasts. This is the penalty per unit of log rank in the dendrogram.
DEPTH_COST = 0.7
# A group often holds an object with its halo, or two side by side. These boxes are in fractions of the group's.
VARIANTS = ((0.15, 0.15, 0.85, 0.85), (0, 0, 0.55, 1), (0.45, 0, 1, 1))
VARIANT_COST = 1.5
DUPLICATE_IOU = 0.75


def rank_boxes(tokens: Tensor, groups: Tensor, count: int) -> Tensor:
    """At most `count` x 4, the likeliest objects first, from an h x w x C map and N x 4 groups in the tree's order."""
    contrasts = _compute_contrasts(tokens, groups)
    scores = contrasts / contrasts.std(correction=0).clamp(min=1e-6) - DEPTH_COST * torch.arange(len(groups)).log1p()
    variants = groups[:, :2].repeat(1, 2) + box_sizes(groups).repeat(1, 2) * torch.tensor(VARIANTS)[:, None]
    boxes, scores = torch.cat([groups, *variants]), torch.cat([scores, (scores - VARIANT_COST).repeat(len(VARIANTS))])
    return boxes[nms(boxes, scores, DUPLICATE_IOU)[:count]]


def _compute_contrasts(tokens: Tensor, boxes: Tensor) -> Tensor:
    """N: the dissimilarity to the image's border inside each of N x 4 boxes, minus that in its surround."""
    border = torch.cat([tokens[0], tokens[-1], tokens[:, 0], tokens[:, -1]]).float().mean(0)
    dissimilarity = -(tokens.float() @ border)[None, None]
    outer = clip_boxes(boxes + SURROUND_CELLS * torch.tensor([-1, -1, 1, 1]), get_size(tokens))
    within, with_surround = (
        roi_align(dissimilarity, [regions], 1, aligned=True).flatten() for regions in (boxes, outer)
    )
    return (within - with_surround) * box_area(outer) / (box_area(outer) - box_area(boxes)).clamp(min=1)
