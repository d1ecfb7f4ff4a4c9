"""The region classifier: one linear model per class on the features of candidate boxes."""

from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from track_transfer.detectors.nms import apply_nms
from track_transfer.detectors.roi_ops import apply_offsets
from track_transfer.features.box_pooling import pool_with_surround
from track_transfer.proposals.candidates import Candidates
from track_transfer.structures.boxes import Detections, box_area, box_intersection, box_sizes
from track_transfer.utils.cache import Tensors

# Bring the scalar features to about the magnitude of one whitened descriptor block, since all share one L2 penalty.
LOGIT_SCALE, SIZE_SCALE = 0.15, 0.2
TYPICAL_LOG_SIDE = -2.0
SCALAR_COUNT = 5
# A nested box has the first fraction of its area inside another. A group's member covers less than the second of it.
NESTED_OVERLAP, MEMBER_AREA = 0.85, 0.5
STORED_KEYS = ("weights", "biases", "name_weights", "name_queries", "offset_weights")


def compute_feature_blocks(tokens: Tensor, candidates: Candidates) -> list[Tensor]:
    """For K candidates on an h x w x C map: three descriptors, then K x `SCALAR_COUNT` for objectness and size.

    The descriptors are the mean token inside (K x C), its contrast with the surround (K x C), which tells a whole
    object from a part, and the candidate's embedding (K x E).
    """
    inside, surround = pool_with_surround(tokens, candidates.boxes)
    sizes = box_sizes(candidates.boxes).clamp(min=1e-3).log() - TYPICAL_LOG_SIDE
    scalars = [LOGIT_SCALE * candidates.objectness[:, None], SIZE_SCALE * sizes, SIZE_SCALE / 2 * sizes.square()]
    return [F.normalize(inside, dim=1), inside - surround, candidates.embeddings.float(), torch.cat(scalars, 1)]


def compute_scores(logits: Tensor) -> Tensor:
    """... x C logits -> scores. A box has one class, so each class's odds are scaled by its share of all the odds."""
    return (logits + logits.log_softmax(-1)).sigmoid()


class RegionClassifier(nn.Module):
    """Over F features and C classes: `weights` is C x F, `biases` and `name_weights` are C, `name_queries` is C x E.

    `offset_weights` (C x 4 x (F + 1), the bias last) regresses each class's box. It is zero unless the user gave boxes.
    """

    weights: Tensor
    biases: Tensor
    name_weights: Tensor
    name_queries: Tensor
    offset_weights: Tensor

    def __init__(self, *tensors: Tensor) -> None:
        super().__init__()
        for name, tensor in zip(STORED_KEYS, tensors, strict=True):
            self.register_buffer(name, tensor)

    @classmethod
    def from_tensors(cls, stored: Tensors, prefix: str = "") -> Self:
        return cls(*(stored[prefix + key] for key in STORED_KEYS))

    @classmethod
    def join(cls, parts: list[Self]) -> Self:
        """One classifier for the classes of all `parts`."""
        return cls(*(torch.cat([part.get_buffer(key) for part in parts]) for key in STORED_KEYS))

    def forward(self, tokens: Tensor, candidates: Candidates) -> tuple[Tensor, Tensor]:
        """Scores (K x C) and boxes (K x C x 4, in fractions of the image)."""
        features = torch.cat(compute_feature_blocks(tokens, candidates), 1)
        name_logits = LOGIT_SCALE * candidates.compute_text_logits(self.name_queries)
        logits = F.linear(features, self.weights, self.biases) + self.name_weights * name_logits
        offsets = torch.einsum("kf,cof->kco", F.pad(features, (0, 1), value=1.0), self.offset_weights)
        return compute_scores(logits), apply_offsets(candidates.boxes[:, None], offsets).clamp(0, 1)

    def detect(self, tokens: Tensor, candidates: Candidates, nms_iou: float, min_score: float) -> Detections:
        scores, boxes = self(tokens, candidates)
        return suppress_nested(apply_nms(scores, boxes, nms_iou, min_score))


def suppress_nested(detections: Detections) -> Detections:
    """Demote a box that holds several likelier ones of its class (a herd), or lies in a likelier one (a part).

    A box's best member does not count against it, so an object is not penalized for containing one of its own parts.
    """
    boxes, areas = detections.boxes, box_area(detections.boxes)
    contains = box_intersection(boxes[:, None], boxes) > NESTED_OVERLAP * areas
    contains &= detections.classes == detections.classes[:, None]
    scores = detections.scores.clamp(1e-6, 1 - 1e-6)
    odds = scores / (1 - scores)
    member_odds = F.pad((contains & (areas < MEMBER_AREA * areas[:, None])) * odds, (0, 1))
    # Squared, since a box around a whole herd can be many times as object-like as any one animal.
    odds = odds * (odds / (odds + member_odds.sum(1) - member_odds.amax(1))) ** 2
    container_odds = F.pad((contains.T & (odds > odds[:, None])) * odds, (0, 1))
    odds = odds.square() / (odds + container_odds.amax(1))
    return Detections(boxes, detections.classes, odds / (1 + odds))
