"""The dense detector: a neck, a dense head, and optionally MIST's heads to rescore its boxes."""

from collections.abc import Sequence
from functools import partial

import numpy as np
import torch
from pydantic import PositiveFloat
from torch import Tensor, nn

from track_transfer.detectors.detector import MIN_SCORE, OnnxCore
from track_transfer.detectors.mist import MistHead
from track_transfer.detectors.network import DenseNetwork
from track_transfer.detectors.nms import apply_box_voting, apply_static_nms, filter_by_score
from track_transfer.detectors.token_detector import TokenDetector, TokenSpec
from track_transfer.features.tiling import TileGrid
from track_transfer.settings import FeatureSettings
from track_transfer.structures.boxes import Detections, Size, get_size


class DenseSpec(TokenSpec):
    enlarge: PositiveFloat

    def get_inference_settings(self) -> FeatureSettings:
        settings = self.features.to_settings()
        if (settings.tiles or 1) > 1:
            return settings
        return settings.model_copy(update={"long_side": round(settings.long_side * self.enlarge)})


class DenseDetector(TokenDetector[DenseSpec, DenseNetwork]):
    kind = "dense"
    spec_type = DenseSpec
    requires_proposals = False

    @classmethod
    def build_network(cls, spec: DenseSpec, channels: int, class_count: int, weights: str) -> DenseNetwork:
        build_mist = partial(MistHead, class_count=class_count, spec=spec.mist) if spec.mist else None
        return DenseNetwork(channels, class_count, spec.width, build_mist)

    def __call__(self, images: Sequence[np.ndarray], min_score: float = MIN_SCORE) -> list[Detections]:
        return [
            self.detect(features.tokens, None, min_score).rescale((1, 1), get_size(image))
            for image, features in zip(images, self.extractor.extract_image_features(images), strict=True)
        ]

    def build_onnx_core(self, image_size: Size, min_score: float) -> OnnxCore:
        """Moves this detector to the CPU and float32."""
        size, backbone = self.get_image_size(image_size), self.extractor.backbone
        backbone.move_to(torch.device("cpu"), torch.float32)
        return OnnxCore(_OnnxModule(self, size, min_score).cpu().eval(), size, not backbone.is_transformer)


class _OnnxModule(nn.Module):
    def __init__(self, detector: DenseDetector, size: Size, min_score: float) -> None:
        super().__init__()
        self.backbone, self.network = detector.extractor.backbone, detector.network
        self.min_score, self.nms_iou, self.merge = min_score, detector.spec.nms, detector.spec.merge
        self.grid = TileGrid(size, detector.extractor.long_side, self.backbone.stride)

    def forward(self, image: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        detections = self.detect(self.compute_tokens(image))
        return detections.boxes, detections.scores, detections.classes

    def compute_tokens(self, image: Tensor) -> Tensor:
        """H x W x 3 -> h x w x C, in the same tiles as `FeatureExtractor`. They pass the backbone as one batch."""
        tiles = torch.stack(self.grid.split_image(image))
        return self.grid.join_maps(self.backbone.compute_tokens(tiles.permute(0, 3, 1, 2).float()))

    def detect(self, tokens: Tensor) -> Detections:
        return self.select(*self.network(tokens, static_shapes=True))

    def select(self, scores: Tensor, boxes: Tensor) -> Detections:
        kept = apply_static_nms(filter_by_score(scores, boxes, self.min_score), self.nms_iou)
        return apply_box_voting(kept, scores, boxes) if self.merge else kept
