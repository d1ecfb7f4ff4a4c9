"""MIST as published: its heads on region proposals, and the backbone's fc6 and fc7 as their layers."""

import math
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn

from track_transfer.detectors.dense_detector import DenseDetector, DenseSpec
from track_transfer.detectors.detector import MIN_SCORE
from track_transfer.detectors.mist import MistHead, MistSpec
from track_transfer.detectors.network import DenseNetwork, TokenNetwork, sample_training_regions
from track_transfer.detectors.nms import apply_nms
from track_transfer.detectors.targets import TrainingTarget
from track_transfer.detectors.token_detector import TokenDetector, TokenSpec
from track_transfer.features.backbone import load_fully_connected
from track_transfer.features.views import ImageView
from track_transfer.papers.multi_scale import average_over_scales
from track_transfer.papers.pool5 import roi_max_pool
from track_transfer.papers.proposal_detection import ProposalSpec, detect_on_proposals
from track_transfer.settings import MistSettings, Pixels
from track_transfer.structures.boxes import Detections, Size, rescale_boxes
from track_transfer.structures.losses import Losses


class PretrainedMistHead(MistHead):
    """`layers` holds fc6 and fc7, which take max-pooled raw tokens and determine the pooled size."""

    uses_raw_tokens = True

    def __init__(self, width: int, class_count: int, spec: MistSpec, layers: tuple[nn.Linear, nn.Linear]) -> None:
        super().__init__(width, class_count, spec, layers)
        self.side = math.isqrt(layers[0].in_features // width)

    def pool(self, maps: Tensor, boxes: Tensor) -> Tensor:
        pairs = zip(maps, rescale_boxes(boxes, (maps.shape[3], maps.shape[2]), (1, 1)), strict=True)
        return torch.cat([roi_max_pool(feature_map, regions, self.side) for feature_map, regions in pairs])


class PretrainedDenseDetector(DenseDetector):
    kind = "dense_pretrained_mist"

    @classmethod
    def build_network(cls, spec: DenseSpec, channels: int, class_count: int, weights: str) -> DenseNetwork:
        return DenseNetwork(channels, class_count, spec.width, _make_head_factory(spec, class_count, weights))


class ProposalMistNetwork(TokenNetwork):
    def __init__(self, channels: int, width: int | None, build_mist: Callable[[int], MistHead]) -> None:
        super().__init__(channels, width)
        self.mist = build_mist(self.width)

    def compute_losses(
        self,
        maps: Tensor,
        targets: Sequence[TrainingTarget],
        grids: Sequence[Size],
        has_labels: bool,
        settings: MistSettings,
    ) -> Losses:
        no_boxes = maps.new_zeros(0, 4, dtype=torch.float32)
        regions = [
            sample_training_regions(no_boxes, target, grid, settings.proposals, repeat=True)
            for target, grid in zip(targets, grids, strict=True)
        ]
        return self.compute_region_losses(maps, torch.stack(regions), targets, settings)


class ProposalMistSpec(TokenSpec):
    proposals: ProposalSpec
    scales: tuple[Pixels, ...]


class ProposalMistDetector(TokenDetector[ProposalMistSpec, ProposalMistNetwork]):
    kind = "proposal_mist"
    spec_type = ProposalMistSpec
    requires_proposals = True

    @classmethod
    def build_network(
        cls, spec: ProposalMistSpec, channels: int, class_count: int, weights: str
    ) -> ProposalMistNetwork:
        return ProposalMistNetwork(channels, spec.width, _make_head_factory(spec, class_count, weights))

    def __call__(self, images: Sequence[np.ndarray], min_score: float = MIN_SCORE) -> list[Detections]:
        return detect_on_proposals(self.score_proposals, images, self.extractor, self.spec.proposals, min_score)

    @torch.no_grad()
    def score_proposals(self, view: ImageView, proposals: Tensor, min_score: float) -> Detections:
        """The objects among an image's P x 4 proposals, all in fractions of it."""
        extractor, spec = self.extractor, self.spec
        if spec.scales:
            scores, boxes = average_over_scales(
                self.compute_candidates, view.pixels(), proposals, extractor, spec.scales
            )
        else:
            scores, boxes = self.compute_candidates(view.tokens(), proposals)
        return apply_nms(scores, boxes, spec.nms, min_score, spec.merge)


def _make_head_factory(spec: TokenSpec, class_count: int, weights: str) -> Callable[[int], MistHead]:
    if spec.mist is None:
        raise ValueError("this kind of detector needs a value for mist; got null")
    if not spec.mist.pretrained:
        return partial(MistHead, class_count=class_count, spec=spec.mist)
    layers = load_fully_connected(spec.features.backbone, weights)
    return partial(PretrainedMistHead, class_count=class_count, spec=spec.mist, layers=layers)
