"""Per-class score thresholds: those at which a model's detections best reproduce a set of labels."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from track_transfer.structures.boxes import Detections, pairwise_class_iou
from track_transfer.structures.image_labels import ImageLabels

MATCH_IOU = 0.5
DEFAULT_THRESHOLD = 0.5
# A gap of this many logits, within this fraction of the count, is a better threshold than the count gives.
CLEAR_GAP, COUNT_TOLERANCE = 1.0, 0.25


@dataclass(frozen=True)
class OperatingPoints:
    """Each class's score threshold (C), and the F1 that it reaches (C)."""

    thresholds: Tensor
    f1_scores: Tensor

    def calibrate(self, detections: Detections) -> Detections:
        """Scale each class's odds so that its threshold becomes 0.5."""
        return replace(
            detections,
            scores=(detections.scores.logit(1e-6) - self.thresholds.logit(1e-6)[detections.classes]).sigmoid(),
        )


def fit_operating_points(detections: Sequence[Detections], labels: Sequence[ImageLabels]) -> OperatingPoints:
    """`detections` are in pixels. The threshold keeps as many boxes as there are labels, so counts are unbiased."""
    class_count = len(labels[0].presence)
    scored = [
        (predictions[mask], hits)
        for predictions, (mask, hits) in zip(
            detections, map(match_labels, detections, labels, strict=True), strict=True
        )
    ]
    predictions, is_hit = Detections.join([part for part, _ in scored]), torch.cat([hits for _, hits in scored])
    counts = torch.cat([image.instances.classes[image.exhaustive[image.instances.classes]] for image in labels])
    counts = counts.bincount(minlength=class_count)
    thresholds = find_count_thresholds(predictions, counts)
    hit_counts = predictions.classes[is_hit & (predictions.scores >= thresholds[predictions.classes])].bincount(
        minlength=class_count
    )
    return OperatingPoints(thresholds, hit_counts / counts.clamp(min=1))


def find_count_thresholds(detections: Detections, counts: Tensor) -> Tensor:
    """For each of C classes, a score between the last of the `counts` (C) best detections and the next."""
    thresholds = torch.full((len(counts),), DEFAULT_THRESHOLD)
    for index, count in enumerate(counts.tolist()):
        scores = detections.scores[detections.classes == index].sort(descending=True).values
        if count and len(scores):
            scores = torch.cat([scores, scores[-1:] / 4])
            last = min(count, len(scores) - 1) - 1
            gaps = -scores.logit(1e-6).diff()[last : last + 1 + math.ceil(COUNT_TOLERANCE * count)]
            last += int(gaps.argmax()) if gaps.max() > CLEAR_GAP else 0
            thresholds[index] = scores[last : last + 2].logit(1e-6).mean().sigmoid()
    return thresholds


def match_labels(detections: Detections, labels: ImageLabels) -> tuple[Tensor, Tensor]:
    """Which of N detections are of an exhaustively labeled class (N), and which of those M match a label (M).

    A label matches the best-scoring detection of its class that overlaps it.
    """
    is_scored = labels.exhaustive[detections.classes]
    detections = detections[is_scored]
    overlaps = pairwise_class_iou(detections, labels.instances.to_detections())
    if not overlaps.numel():
        return is_scored, torch.zeros(len(detections), dtype=torch.bool)
    scores = ((overlaps > MATCH_IOU) & (overlaps == overlaps.amax(1, keepdim=True))) * detections.scores[:, None]
    return is_scored, ((scores > 0) & (scores == scores.amax(0))).any(1)
