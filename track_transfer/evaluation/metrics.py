"""Scoring boxes against ground truth: CorLoc, and average precision by the PASCAL VOC and COCO rules."""

from dataclasses import astuple, dataclass

import numpy as np

from track_transfer.evaluation.alignment import AlignedResults
from track_transfer.evaluation.matching import (
    Overlaps,
    classify_matches,
    find_nearest,
    match_voc,
)

COCO_RECALL_LEVELS = np.linspace(0, 1, 101)
VOC07_RECALL_LEVELS = np.arange(11) / 10


@dataclass(frozen=True)
class DetectionMetrics:
    """All from 0 to 1. `corloc` and the two VOC figures need an IoU above 0.5; `coco_ap` averages 0.5 to 0.95."""

    corloc: float
    corloc75: float
    voc07_ap: float
    voc2010_ap: float
    coco_ap: float
    coco_ap50: float
    coco_ap75: float


@dataclass(frozen=True)
class Evaluation:
    """`per_class` has the classes with a true box in the scored `images`; `mean` weighs them equally.

    `instances` counts each class's true boxes, without difficult ones and crowds. `precision_curves` has each class's
    interpolated precision at an IoU of 0.5 and the recalls 0, 0.01, ..., 1.
    """

    per_class: dict[str, DetectionMetrics]
    mean: DetectionMetrics
    images: int
    instances: dict[str, int]
    precision_curves: dict[str, list[float]]


def compute_metrics(aligned: AlignedResults, overlaps: Overlaps, coco_matches: np.ndarray) -> Evaluation:
    detections, truth = overlaps.detections, overlaps.truth
    _, nearest_ious = find_nearest(overlaps, overlaps.is_same_class & (overlaps.ious > 0.5))
    is_correct, is_ignored = classify_matches(np.vstack([match_voc(overlaps), coco_matches]), truth)
    per_class, instances, curves = {}, {}, {}
    for class_index in aligned.class_indices:
        name = aligned.truth.classes[class_index]
        rows, is_of_class = np.flatnonzero(detections.class_indices == class_index), truth.class_indices == class_index
        instances[name] = int((is_of_class & ~truth.is_difficult).sum())
        voc_curve, *coco_curves = (
            compute_envelope(correct[rows][~ignored[rows]], instances[name])
            for correct, ignored in zip(is_correct, is_ignored, strict=True)
        )
        coco_precisions = np.array([_sample_precision(curve, COCO_RECALL_LEVELS) for curve in coco_curves])
        # CorLoc: the fraction of a class's images whose top-scoring box matches a true box, difficult or not.
        best_ious = nearest_ious[rows[np.unique(detections.image_indices[rows], return_index=True)[1]]]
        image_count = len(np.unique(truth.image_indices[is_of_class]))
        per_class[name] = DetectionMetrics(
            corloc=float((best_ious > 0.5).sum() / image_count),
            corloc75=float((best_ious > 0.75).sum() / image_count),
            voc07_ap=float(_sample_precision(voc_curve, VOC07_RECALL_LEVELS).mean()),
            voc2010_ap=float(voc_curve[1].sum() / instances[name]),
            coco_ap=float(coco_precisions.mean()),
            coco_ap50=float(coco_precisions[0].mean()),
            coco_ap75=float(coco_precisions[5].mean()),
        )
        curves[name] = coco_precisions[0].tolist()
    mean = DetectionMetrics(*np.mean([astuple(metrics) for metrics in per_class.values()], axis=0).tolist())
    return Evaluation(per_class, mean, len(aligned.image_indices), instances, curves)


def compute_envelope(is_correct: np.ndarray, instance_count: int) -> tuple[np.ndarray, np.ndarray]:
    """The recall at each true positive of a ranking, and the highest precision at that recall or beyond."""
    ranks = np.flatnonzero(is_correct) + 1
    correct_counts = np.arange(1, len(ranks) + 1)
    return correct_counts / instance_count, np.maximum.accumulate((correct_counts / ranks)[::-1])[::-1]


def _sample_precision(curve: tuple[np.ndarray, np.ndarray], recall_levels: np.ndarray) -> np.ndarray:
    recall, precision = curve
    return np.append(precision, 0)[np.searchsorted(recall, recall_levels)]
