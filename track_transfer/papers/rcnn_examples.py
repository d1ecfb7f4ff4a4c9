"""R-CNN's positive and negative proposals under noisy or missing boxes (Track and Transfer, section 3.3)."""

from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from track_transfer.structures.boxes import Detections, pairwise_iou

POSITIVE_IOU = 0.6
# Proposals below the lower IoU bound are not negatives, since they may contain an unlabeled instance.
NEGATIVE_IOU = (0.1, 0.3)
LATENT_IOU = 0.5


@dataclass(frozen=True)
class RegionExample:
    """An image's tags, its R x 4 proposals and its boxes, all in fractions of it."""

    tags: list[int]
    proposals: Tensor
    labels: Detections

    def get_positives(self) -> tuple[Tensor, Detections]:
        """The proposals (N x 4) that lie on a box, and that box for each."""
        if not len(self.labels):
            return self.proposals[:0], self.labels
        overlap, nearest = pairwise_iou(self.proposals, self.labels.boxes).max(1)
        return self.proposals[overlap >= POSITIVE_IOU], self.labels[nearest[overlap >= POSITIVE_IOU]]

    def is_negative(self, class_index: int | None = None) -> Tensor:
        """R bools: which proposals are background to this class or, with None, to all."""
        if not self.tags or (class_index is not None and class_index not in self.tags):
            return torch.ones(len(self.proposals), dtype=torch.bool)
        labels = self.labels if class_index is None else self.labels[self.labels.classes == class_index]
        overlaps = pairwise_iou(self.proposals, labels.boxes)
        return (overlaps >= NEGATIVE_IOU[0]).any(1) & (overlaps <= NEGATIVE_IOU[1]).all(1)

    def apply_latent_update(self, scores: Tensor) -> Self:
        """By R x C scores, each box moves to its best near proposal, and a tag without a box gets the best of all."""
        parts = []
        for class_index in self.tags:
            class_boxes, class_scores = self.labels.boxes[self.labels.classes == class_index], scores[:, class_index]
            is_eligible = (
                pairwise_iou(class_boxes, self.proposals) >= LATENT_IOU
                if len(class_boxes)
                else torch.ones(1, len(class_scores)).bool()
            )
            best_scores, rows = (class_scores * is_eligible).max(1)
            boxes = (
                self.proposals[rows].where(is_eligible.any(1, keepdim=True), class_boxes)
                if len(class_boxes)
                else self.proposals[rows]
            )
            parts.append(Detections.from_class(class_index, boxes, best_scores))
        return replace(self, labels=Detections.join(parts))
