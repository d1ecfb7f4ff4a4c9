"""Boxes on a user's request, from one image's candidates: the object at a point, and the objects like a given one.

All boxes and points are in fractions of the image.
"""

from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor
from torchvision.ops import nms

from track_transfer.detectors.region_classifier import compute_feature_blocks, suppress_nested
from track_transfer.proposals.candidates import Candidates
from track_transfer.structures.boxes import Detections, box_area, box_centers, box_sizes, pairwise_iou

EXTENT_COUNT, EXTENT_NMS_IOU = 6, 0.65
# In sides of the box. A click lies within this of the object's center; a candidate further off is moved towards it.
CLICK_TOLERANCE = 0.08
# The logit that a candidate loses for each squared side between its center and the click.
OFFSET_PENALTY = 30.0
# A candidate that overlaps an existing box by more than this IoU shows the same object, and loses this logit.
DUPLICATE_IOU, DUPLICATE_PENALTY = 0.5, 2.0

MIN_SIMILARITY, SIMILAR_NMS_IOU, MAX_SIMILAR_COUNT = 0.3, 0.35, 200
MIN_CLASS_SCORE = 0.2
# The similarity that a candidate loses for each squared log ratio of its sides to the example's.
SIZE_PENALTY = 0.05
# The similarity that a candidate gains for each unit of objectness.
OBJECTNESS_WEIGHT = 0.1


def rank_extents(boxes: Tensor, logits: Tensor, point: Tensor, existing: Tensor) -> Tensor:
    """The likeliest distinct boxes of the object centered near `point` (2), the best first.

    `boxes` (K x 4) and `logits` (K) are the candidates, and `existing` (M x 4) the boxes that the image already has.
    """
    offsets = (point - box_centers(boxes)) / box_sizes(boxes).clamp(min=1e-6)
    is_hit = (offsets.abs() <= 0.5).all(1)
    boxes, logits, offsets = boxes[is_hit], logits[is_hit], offsets[is_hit]
    is_duplicate = (pairwise_iou(boxes, existing) > DUPLICATE_IOU).any(1)
    # The density of the click given a box: a Gaussian around its center, which is the flatter the larger the box.
    log_densities = -OFFSET_PENALTY * offsets.square().sum(1) - box_area(boxes).clamp(min=1e-9).log()
    scores = logits + log_densities - DUPLICATE_PENALTY * is_duplicate
    shifts = F.softshrink(offsets, CLICK_TOLERANCE) * box_sizes(boxes)
    boxes = (boxes + shifts.repeat(1, 2)).clamp(0, 1)
    return boxes[nms(boxes, scores, EXTENT_NMS_IOU)[:EXTENT_COUNT]]


def find_similar_boxes(
    tokens: Tensor, candidates: Candidates, example: Tensor, existing: Tensor, class_scores: Tensor | None = None
) -> Detections:
    """The candidates that look like the `example` box (4), except where `existing` (M x 4) has a box, as class 0.

    `class_scores` (K), from a classifier of the example's class, rule out the candidates that it is sure are not of it.
    """
    # A box that the user drew has no embedding of its own, so it takes that of the nearest candidate.
    nearest = candidates[pairwise_iou(candidates.boxes, example[None]).argmax(0)]
    joined = Candidates.join([candidates, replace(nearest, boxes=example[None])])
    *descriptors, _ = compute_feature_blocks(tokens, joined)
    centered = [F.normalize(block - block.mean(0), dim=1) for block in descriptors if block.shape[1]]
    similarity = torch.stack([block[:-1] @ block[-1] for block in centered]).mean(0)
    log_sizes = box_sizes(joined.boxes).clamp(min=1e-4).log()
    scores = similarity - SIZE_PENALTY * (log_sizes[:-1] - log_sizes[-1]).square().sum(1)
    scores += OBJECTNESS_WEIGHT * (candidates.objectness - candidates.objectness.amax())
    if class_scores is not None:
        scores *= class_scores >= MIN_CLASS_SCORE
    detections = Detections.from_class(0, candidates.boxes, scores.clamp(0, 1))
    detections = suppress_nested(detections[nms(detections.boxes, scores, SIMILAR_NMS_IOU)])
    is_new = (pairwise_iou(detections.boxes, torch.cat([existing, example[None]])) <= SIMILAR_NMS_IOU).all(1)
    return detections[is_new & (detections.scores >= MIN_SIMILARITY)][:MAX_SIMILAR_COUNT]
