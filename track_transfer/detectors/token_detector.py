"""The base class of the detectors that run a neck and heads on the backbone's tokens. Self-training trains these."""

from collections.abc import Sequence
from functools import partial
from typing import ClassVar

import torch
from pydantic import PositiveInt
from torch import Tensor

from track_transfer.detectors.backbone_detector import BackboneDetector, DetectorSpec
from track_transfer.detectors.mist import MistSpec
from track_transfer.detectors.network import TokenNetwork
from track_transfer.detectors.nms import apply_nms
from track_transfer.structures.boxes import Detections
from track_transfer.utils.devices import mixed_precision


class TokenSpec(DetectorSpec):
    width: PositiveInt | None
    mist: MistSpec | None

    @property
    def uses_raw_tokens(self) -> bool:
        return self.mist is not None and self.mist.pretrained


class TokenDetector[SpecType: TokenSpec, NetworkType: TokenNetwork](BackboneDetector[SpecType, NetworkType]):
    requires_proposals: ClassVar[bool]

    @torch.no_grad()
    def detect(
        self, tokens: Tensor, proposals: Tensor | None, min_score: float, classes: Sequence[int] | None = None
    ) -> Detections:
        """The objects on one h x w x C map, in fractions of its image; with `classes`, only theirs."""
        scores, boxes = self.compute_candidates(tokens, proposals)
        keep_best = partial(apply_nms, nms_iou=self.spec.nms, min_score=min_score, merge=self.spec.merge)
        if classes is None:
            return keep_best(scores, boxes)
        by_class = {index: keep_best(scores[:, index, None], boxes[:, index, None]) for index in classes}
        return Detections.join(
            [Detections.from_class(index, kept.boxes, kept.scores) for index, kept in by_class.items()]
        )

    def compute_candidates(self, tokens: Tensor, proposals: Tensor | None) -> tuple[Tensor, Tensor]:
        """Scores (R x C) and boxes (R x C x 4) on the CPU, for R x 4 `proposals` or else from the dense head."""
        device = self.extractor.device
        with mixed_precision(device):
            if proposals is None:
                scores, boxes = self.network(tokens.to(device))
            else:
                scores, boxes = self.network.score_proposals(tokens.to(device), proposals.to(device))
        return scores.cpu(), boxes.cpu()
