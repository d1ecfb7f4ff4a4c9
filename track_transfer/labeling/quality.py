"""Rating each class's labels: from cross-validation on the user's boxes, or else from what the tags show."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from track_transfer.labeling.thresholds import match_labels
from track_transfer.structures.boxes import Detections
from track_transfer.structures.image_labels import ImageLabels
from track_transfer.structures.summary import ClassQuality, Estimate

CONFIDENCE_LEVEL = 0.8
# `good` needs this F1 in cross-validation, and lower bounds of precision and recall that average the second value.
GOOD_F1, GOOD_LOWER_BOUND = 0.55, 0.45
# `poor` is an F1 below the first value, with upper bounds that average less than the second.
POOR_F1, POOR_UPPER_BOUND = 0.35, 0.7
# Below this held-out AUC, whatever was boxed is not what the tags are about.
POOR_TAG_AUC = 0.7
# Below this fraction of a class's images with a confident box, the seeds had nothing in common.
POOR_CONFIDENT_FRACTION = 0.5
SUGGESTED_IMAGE_COUNT = 5


@dataclass(frozen=True)
class ClassEvidence:
    """`tag_auc` is None without enough images of both kinds. The counts are from cross-validation on boxed images."""

    tag_auc: float | None
    confident_fraction: float
    true_positives: int
    predicted: int
    expected: int


def count_matches(predicted: Sequence[Detections], labels: Sequence[ImageLabels], class_count: int) -> list[list[int]]:
    """For each class: true positives, predictions and labels, over the images that are boxed in full for it."""
    counts = torch.zeros(3, class_count, dtype=torch.long)
    for detections, image in zip(predicted, labels, strict=True):
        is_scored, is_hit = match_labels(detections, image)
        classes, expected = detections.classes[is_scored], image.instances.classes
        for row, indices in enumerate([classes[is_hit], classes, expected[image.exhaustive[expected]]]):
            counts[row] += indices.bincount(minlength=class_count)
    return counts.T.tolist()


def compute_uncertainty(detections: Detections) -> float:
    """How much a user's boxes on this image would teach, in 0..1: high where the scores are near 0.5, or all low."""
    if not len(detections):
        return 1.0
    ambiguity = (detections.scores * (1 - detections.scores)).sum() / detections.scores.sum().clamp(min=1e-9)
    return float(ambiguity + 1 - detections.scores.max()) / 2


def rate_class(evidence: ClassEvidence, suggested_images: Sequence[str]) -> ClassQuality:
    """`suggested_images` names the images whose boxes would help most, the best first."""
    images = list(suggested_images[:SUGGESTED_IMAGE_COUNT])
    step = f"Box every object in {', '.join(images)}, and run again." if images else "Add images of this class."
    quality = ClassQuality(rating="unverified", reason="", next_step=step, suggested_images=images)
    if evidence.expected:
        precision = _estimate_proportion(evidence.true_positives, evidence.predicted)
        recall = _estimate_proportion(evidence.true_positives, evidence.expected)
        f1_score = 2 * evidence.true_positives / (evidence.predicted + evidence.expected)
        quality.precision, quality.recall = precision, recall
        quality.reason = f"On {evidence.expected} of your boxes, held out: precision {precision}, recall {recall}."
        if f1_score >= GOOD_F1 and (precision.low + recall.low) / 2 >= GOOD_LOWER_BOUND:
            quality.rating, quality.next_step = "good", "Export the labels, or box more images to improve them."
            return quality
        if f1_score < POOR_F1 and (precision.high + recall.high) / 2 < POOR_UPPER_BOUND:
            quality.rating = "poor"
            return quality
    if doubt := _describe_doubt(evidence):
        quality.rating, quality.reason = "poor", f"{doubt} {quality.reason}".strip()
    elif not evidence.expected:
        support = "" if evidence.tag_auc is None else f"They predict held-out tags (AUC {evidence.tag_auc:.2f}). "
        quality.reason = f"{support}No image is boxed in full, so the boxes' position and extent are unchecked."
    return quality


def _describe_doubt(evidence: ClassEvidence) -> str | None:
    if evidence.tag_auc is not None and evidence.tag_auc < POOR_TAG_AUC:
        return f"The boxes hardly predict held-out tags (AUC {evidence.tag_auc:.2f}; chance is 0.50)."
    if evidence.confident_fraction < POOR_CONFIDENT_FRACTION:
        return f"Only {evidence.confident_fraction:.0%} of the tagged images have a confident box."
    return None


def _estimate_proportion(successes: int, trials: int) -> Estimate:
    from scipy.stats import binomtest  # Its import takes 0.6 seconds, which a run without boxes need not spend.

    if not trials:
        return Estimate(value=0, low=0, high=1)
    low, high = binomtest(successes, trials).proportion_ci(CONFIDENCE_LEVEL, "wilson")
    return Estimate(value=round(successes / trials, 3), low=round(low, 3), high=round(high, 3))
