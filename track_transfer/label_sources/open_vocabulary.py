"""Open-vocabulary detection: the candidates that match the class's name, as far as the name can be trusted."""

import torch
import torch.nn.functional as F
from torch import Tensor

from track_transfer.label_sources.candidate_bank import CandidateBank
from track_transfer.label_sources.logistic import normalize_columns
from track_transfer.label_sources.mil import compute_tag_auc

# What the model answers to these is what it answers to a name that it does not know.
CONTROL_NAMES = ("qwzx", "blorv", "zk 47", "tmpfx", "hjn b2", "vrelk", "xx 9", "plufd")
# The model's customary threshold for a detection.
CONFIDENT_SCORE = 0.1
# The trust in a name that the model knows but that no tags can check.
UNCHECKED_TRUST = 0.25


def compute_name_evidence(bank: CandidateBank) -> Tensor:
    """N x K x C. At a weight of 1, the name's probability replaces objectness."""
    return (F.logsigmoid(bank.name_logits) - bank.objectness[..., None]) * bank.is_valid[..., None]


def estimate_name_weights(bank: CandidateBank) -> Tensor:
    """C weights in 0..1: a name must outscore meaningless ones in its images, and predict the tags."""
    best_logits = bank.name_logits.amax(1)
    known_fraction = _average_over_positives(bank, best_logits > bank.control_logits[:, None])
    reliability = (2 * compute_tag_auc(bank.presence, best_logits) - 1).clamp(min=0).square()
    unchecked = compute_detection_rate(bank).clamp(min=UNCHECKED_TRUST)
    return (2 * known_fraction - 1).clamp(min=0) * torch.where(reliability.isnan(), unchecked, reliability)


def compute_detection_rate(bank: CandidateBank) -> Tensor:
    """C: the fraction of a class's images in which the model finds the name with confidence."""
    return _average_over_positives(bank, bank.name_logits.amax(1).sigmoid() > CONFIDENT_SCORE)


def _average_over_positives(bank: CandidateBank, values: Tensor) -> Tensor:
    return (normalize_columns(bank.is_positive.float()) * values).sum(0)
