"""From labels to training targets, and from a trained detector back to better labels."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from track_transfer.detectors.targets import TrainingTarget
from track_transfer.detectors.token_detector import TokenDetector
from track_transfer.features.extractor import FeatureExtractor
from track_transfer.features.views import ImageView
from track_transfer.structures.boxes import Detections, box_area, box_intersection, pairwise_iou
from track_transfer.structures.image_labels import encode_tags

# A further object must score this fraction of the image's best of its class.
EXTRA_INSTANCE_THRESHOLD = 0.55
NESTED_OVERLAP = 0.85
DUPLICATE_IOU = 0.55
MASK_FRACTION = 0.7


@dataclass(frozen=True)
class PseudoLabeler:
    """A detector that labels images under their tags. `frozen` is what made the views' cached tokens."""

    detector: TokenDetector[Any, Any]
    frozen: FeatureExtractor
    on_proposals: bool

    def __call__(
        self, view: ImageView, tags: Sequence[int], proposals: Tensor | None, transferred: Detections
    ) -> Detections:
        detections = self.detector.detect(self.load_tokens(view), proposals if self.on_proposals else None, 0, tags)
        return select_pseudo_labels(detections, transferred)

    def load_tokens(self, view: ImageView) -> Tensor:
        """The cached tokens, unless the detector has a fine-tuned backbone."""
        extractor = self.detector.extractor
        return (
            view.tokens() if extractor is self.frozen else extractor.extract_image_features([view.pixels()])[0].tokens
        )


def make_target(
    tags: list[int], labels: Detections, weights: Tensor, class_count: int, ignore_below: float
) -> TrainingTarget:
    weighted = replace(labels, scores=weights)
    return TrainingTarget(
        encode_tags(tags, class_count), weighted[weights >= ignore_below], weighted[weights < ignore_below]
    )


def select_pseudo_labels(detections: Detections, transferred: Detections) -> Detections:
    """For each class among the detections: its best, and those that come close without lying inside a better one.

    A detector's boxes are looser than a mask's, so where both see the same object, the mask has the greater weight.
    """
    parts = []
    for index in detections.classes.unique().tolist():
        kept = detections[detections.classes == index]
        kept = kept[kept.scores >= EXTRA_INSTANCE_THRESHOLD * kept.scores.max()]
        shared = box_intersection(kept.boxes[:, None], kept.boxes[None])
        nested = shared > NESTED_OVERLAP * torch.minimum(box_area(kept.boxes)[:, None], box_area(kept.boxes)[None])
        kept = kept[~nested.triu(1).any(0)]
        if len(earlier := transferred.boxes[transferred.classes == index]):
            overlap, nearest = pairwise_iou(kept.boxes, earlier).max(1)
            kept = kept.with_boxes(
                kept.boxes.lerp(earlier[nearest], MASK_FRACTION * (overlap > DUPLICATE_IOU)[:, None])
            )
        parts.append(kept)
    return Detections.join(parts)
