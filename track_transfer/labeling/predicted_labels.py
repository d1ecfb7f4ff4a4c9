"""From a model's detections on the run's images to labels that agree with the tags."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from track_transfer.detectors.ensemble_detector import MEMBER_MIN_SCORE
from track_transfer.detectors.nms import apply_nms
from track_transfer.detectors.region_classifier import RegionClassifier, suppress_nested
from track_transfer.features.image_dataset import ImageDataset
from track_transfer.labeling.tag_check import find_missing_tags, find_unsupported_tags
from track_transfer.parallel import parallel_map
from track_transfer.proposals.generator import CandidateGenerator
from track_transfer.structures.boxes import Detections
from track_transfer.structures.image_labels import ABSENT, PRESENT, UNKNOWN, ImageLabels, Instances, LabelSource

# A detection is a label from this score on, and an ignore region from the second.
LABEL_SCORE, IGNORE_SCORE = 0.5, 0.2
MIN_SCORE = 1e-4


def predict_regions(
    dataset: ImageDataset,
    rows: Sequence[int],
    generator: CandidateGenerator,
    classifier: RegionClassifier,
    nms_iou: float,
) -> list[Detections]:
    """The classifier's detections in these images, in fractions of them."""

    def detect(row: int) -> Detections:
        scores, boxes = classifier(dataset.load_features(row).tokens, generator.load(dataset, row))
        # A class's best candidate is kept whatever its score: a tag promises an object.
        is_kept = (scores >= MEMBER_MIN_SCORE) | (scores == scores.amax(0))
        return suppress_nested(apply_nms(scores.clamp(min=MIN_SCORE) * is_kept, boxes, nms_iou, MIN_SCORE))

    return parallel_map(detect, rows, "Classifying candidates")


def compute_image_logits(detections: Sequence[Detections], class_count: int) -> Tensor:
    """N x C: the logit of each image's best detection of each class."""
    return torch.stack([image.compute_best_scores(class_count) for image in detections]).logit(MIN_SCORE)


def find_doubtful_tags(detections: Sequence[Detections], presence: Tensor) -> tuple[Tensor, Tensor]:
    """Two N x C masks: the tags that seem wrong, and those that seem to be missing."""
    logits = compute_image_logits(detections, presence.shape[1])
    is_detected = logits.sigmoid() >= LABEL_SCORE
    return find_unsupported_tags(logits, presence) & ~is_detected, find_missing_tags(logits, presence) & is_detected


def select_labels(
    tags: Sequence[ImageLabels], detections: Sequence[Detections], source: LabelSource
) -> list[ImageLabels]:
    """`tags` holds each image's labels without boxes, and `detections` are in its pixels.

    A tagged class keeps its best detection even below `LABEL_SCORE`, unless the tag seems wrong.
    """
    is_wrong, _ = find_doubtful_tags(detections, torch.stack([labels.presence for labels in tags]))
    return [_select_image_labels(*row, source) for row in zip(tags, detections, is_wrong, strict=True)]


def _select_image_labels(
    tags: ImageLabels, detections: Detections, is_wrong: Tensor, source: LabelSource
) -> ImageLabels:
    detections = detections[(tags.presence != ABSENT)[detections.classes] & ~is_wrong[detections.classes]]
    best = detections.compute_best_scores(len(is_wrong))
    is_best = (detections.scores == best[detections.classes]) & (tags.presence == PRESENT)[detections.classes]
    is_label = (detections.scores >= LABEL_SCORE) | is_best
    # For an untagged class the model decides, and it stays unknown only where the model is unsure.
    inferred = torch.where(best >= LABEL_SCORE, PRESENT, torch.where(best < IGNORE_SCORE, ABSENT, UNKNOWN))
    tags = replace(tags, presence=torch.where(tags.presence == UNKNOWN, inferred, tags.presence))
    labels = tags.with_instances(Instances.from_detections(detections[is_label], source))
    return replace(labels, ignore_regions=detections[~is_label & (detections.scores >= IGNORE_SCORE)])
