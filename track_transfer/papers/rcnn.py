"""R-CNN's head (Girshick et al., 2014): linear SVMs on each proposal's fc7, and box regression on its pool5."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import ClassVar, Literal

import numpy as np
import torch
from pydantic import PositiveInt
from torch import Tensor, nn

from track_transfer.detectors.backbone_detector import BackboneDetector, DetectorSpec, FeatureSpec, Spec
from track_transfer.detectors.detector import MIN_SCORE
from track_transfer.detectors.nms import apply_nms
from track_transfer.detectors.roi_ops import apply_offsets, build_region_layers
from track_transfer.features.backbone import Backbone, has_fully_connected, load_fully_connected
from track_transfer.features.views import ImageView
from track_transfer.papers.pool5 import extract_pool5
from track_transfer.papers.proposal_detection import ProposalSpec, detect_on_proposals
from track_transfer.parallel.serialization import WorkerState
from track_transfer.settings import FeatureSettings, Pixels
from track_transfer.structures.boxes import Detections, clip_boxes
from track_transfer.utils.devices import mixed_precision

DROPOUT = 0.5
# A margin becomes a score from 0 to 1. At this slope, whatever is beyond the negatives' margin scores under 0.02.
SCORE_SLOPE = 4.0


class RcnnFeatureSpec(FeatureSpec):
    regions: Literal["pooled", "warped"]
    warp_side: Pixels


class RcnnHeadSpec(Spec):
    pool: PositiveInt


class RcnnSpec(DetectorSpec):
    features: RcnnFeatureSpec
    proposals: ProposalSpec
    rcnn: RcnnHeadSpec


class RcnnHead(nn.Module, WorkerState, ABC):
    """Boxes here are in fractions of their image. `layers` takes the pooled features to `width` dimensions."""

    # Whether the features come from a pass of the backbone, which fine-tuning can then train.
    uses_backbone: ClassVar[bool]

    def __init__(self, layers: nn.Module, pooled_width: int, width: int, class_count: int) -> None:
        super().__init__()
        self.layers, self.width = layers, width
        self.svms = nn.Linear(width, class_count).requires_grad_(False)
        self.regress = nn.Linear(pooled_width, class_count * 4).requires_grad_(False)
        for parameter in *self.svms.parameters(), *self.regress.parameters():
            nn.init.zeros_(parameter)

    @property
    @abstractmethod
    def key(self) -> object:
        """The settings that `pool` reads."""

    @abstractmethod
    def pool(self, backbone: Backbone, views: Sequence[ImageView], boxes: Sequence[Tensor]) -> Tensor:
        """The float32 N x D features of all the views' boxes, on the head's device."""

    def move_to(self, device: torch.device) -> None:
        self.to(device)

    def extract_features(
        self, backbone: Backbone, views: Sequence[ImageView], boxes: Sequence[Tensor]
    ) -> tuple[Tensor, Tensor]:
        """The inputs of the regression and of the SVMs (pool5 and fc7), each float32 N x D."""
        pooled = self.pool(backbone, views, boxes)
        with mixed_precision(pooled.device):
            return pooled, self.layers(pooled).float()

    def compute_candidates(self, backbone: Backbone, view: ImageView, proposals: Tensor) -> tuple[Tensor, Tensor]:
        """Scores (R x C) and boxes (R x C x 4) for R x 4 proposals."""
        pooled, features = self.extract_features(backbone, [view], [proposals])
        offsets = self.regress(pooled).unflatten(1, (-1, 4))
        boxes = apply_offsets(proposals.to(offsets.device)[:, None], offsets)
        return margins_to_scores(self.svms(features)), clip_boxes(boxes, (1, 1))


class Pool5Head(RcnnHead):
    uses_backbone = True

    def __init__(self, channels: int, class_count: int, features: FeatureSettings, side: int) -> None:
        layers: nn.Module = nn.Flatten()
        width = channels * side**2
        if has_fully_connected(features.backbone):
            fc6, fc7 = load_fully_connected(features.backbone, features.weights)
            layers = build_region_layers(fc6, fc7, DROPOUT)
            side, width = math.isqrt(fc6.in_features // channels), fc7.out_features
        super().__init__(layers, channels * side**2, width, class_count)
        self.settings, self.side = features, side

    @property
    def key(self) -> object:
        return self.settings.regions, self.settings.warp_side, self.side

    def pool(self, backbone: Backbone, views: Sequence[ImageView], boxes: Sequence[Tensor]) -> Tensor:
        return extract_pool5(backbone, [view.pixels() for view in views], boxes, self.side, self.settings).flatten(1)


class RcnnNetwork(nn.Module):
    """The attribute name is the prefix of the saved weights."""

    def __init__(self, head: RcnnHead) -> None:
        super().__init__()
        self.rcnn = head


class RcnnDetector(BackboneDetector[RcnnSpec, RcnnNetwork]):
    kind = "rcnn"
    spec_type = RcnnSpec

    @classmethod
    def build_network(cls, spec: RcnnSpec, channels: int, class_count: int, weights: str) -> RcnnNetwork:
        features = spec.features.to_settings().model_copy(update={"weights": weights})
        return RcnnNetwork(Pool5Head(channels, class_count, features, spec.rcnn.pool))

    def __call__(self, images: Sequence[np.ndarray], min_score: float = MIN_SCORE) -> list[Detections]:
        return detect_on_proposals(self.score_proposals, images, self.extractor, self.spec.proposals, min_score)

    @torch.no_grad()
    def score_proposals(self, view: ImageView, proposals: Tensor, min_score: float) -> Detections:
        """The objects among an image's P x 4 proposals, all in fractions of it."""
        scores, boxes = self.network.rcnn.compute_candidates(self.extractor.backbone, view, proposals)
        return apply_nms(scores.cpu(), boxes.cpu(), self.spec.nms, min_score, self.spec.merge)


def margins_to_scores(margins: Tensor) -> Tensor:
    return torch.sigmoid(SCORE_SLOPE * margins)
