"""A user's decisions as they apply to an image now, and their effect on its labels."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from track_transfer.datasets.coco import AnnotationSet
from track_transfer.structures.boxes import Detections, pairwise_class_iou
from track_transfer.structures.image_labels import ABSENT, PRESENT, ImageLabels, Instances, LabelSource

REJECTED_VIDEO = "rejected in review"
# A model's box that overlaps a checked or rejected one of its class by more than this is about the same object.
SAME_OBJECT_IOU = 0.5
# An outline is as good as checked when its box overlaps a checked one by more than this.
SAME_MASK_IOU = 0.8
# Leaves a score of 1 to the checked boxes alone.
MAX_MODEL_SCORE = 0.999


@dataclass(frozen=True)
class ReviewStatus:
    """A decision as it applies to an image now. The classes in `settled` have no objects but the `checked` ones."""

    checked: Detections = field(default_factory=Detections)
    rejected: Detections = field(default_factory=Detections)
    settled: frozenset[int] = frozenset()

    def is_undecided(self, detections: Detections) -> Tensor:
        """Which of a model's N boxes the user has said nothing about."""
        settled = torch.isin(detections.classes, torch.tensor(sorted(self.settled), dtype=torch.long))
        return ~(settled | _find_overlaps(detections, Detections.join([self.checked, self.rejected]), SAME_OBJECT_IOU))

    def tags(self, stated: Sequence[int]) -> list[int]:
        """The classes in the image. Boxes that a user checked overrule the tags."""
        return sorted({*stated} - self.settled | {*self.checked.classes.tolist()})


ReviewStatuses = dict[str, ReviewStatus]


def list_reviewed_rows(statuses: Sequence[ReviewStatus]) -> list[int]:
    return [row for row, status in enumerate(statuses) if status.settled or len(status.checked)]


def correct_labels(labels: ImageLabels, review_status: ReviewStatus) -> ImageLabels:
    """Apply a user's decisions. Checked boxes come first, with weight 1 and the mask of a model's matching box."""
    instances, checked = labels.instances, review_status.checked
    predicted = instances.to_detections()
    masked = instances[instances.has_mask & ~_find_overlaps(predicted, review_status.rejected, SAME_MASK_IOU)]
    masks = None
    if len(masked):
        overlap, rows = pairwise_class_iou(checked, masked.to_detections()).max(1)
        masks = masked.masks[rows] & (overlap > SAME_MASK_IOU)[:, None, None]
    confirmed = Instances.from_detections(checked, LabelSource.USER, masks)
    settled = torch.tensor(sorted(review_status.settled), dtype=torch.long)
    return replace(
        labels,
        presence=labels.presence.index_fill(0, settled, ABSENT).index_fill(0, checked.classes, PRESENT),
        exhaustive=labels.exhaustive.index_fill(0, settled, True),
        instances=Instances.join([confirmed, instances[review_status.is_undecided(predicted)]]),
        ignore_regions=labels.ignore_regions[review_status.is_undecided(labels.ignore_regions)],
    )


def apply_corrections(annotation_set: AnnotationSet, review_statuses: ReviewStatuses) -> AnnotationSet:
    """`correct_labels` for the boxes of a COCO file."""
    images = []
    for image in annotation_set.images:
        detections = replace(image.detections, scores=image.detections.scores.clamp(max=MAX_MODEL_SCORE))
        if image.name in review_statuses:
            labels = ImageLabels.from_tags(image.size, None, len(annotation_set.classes))
            labels = labels.with_instances(Instances.from_detections(detections, LabelSource.DETECTOR))
            detections = correct_labels(labels, review_statuses[image.name]).instances.to_detections()
        images.append(replace(image, detections=detections))
    return AnnotationSet(
        annotation_set.classes, tuple(images), checked=any(len(status.checked) for status in review_statuses.values())
    )


def _find_overlaps(detections: Detections, others: Detections, threshold: float) -> Tensor:
    return (pairwise_class_iou(detections, others) > threshold).any(1)
