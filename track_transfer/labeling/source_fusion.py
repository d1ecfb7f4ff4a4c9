"""Ranking candidates by all label sources together, each weighted per class by how far the data supports it."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import get_args

import torch
from torch import Tensor

from track_transfer.label_sources.candidate_bank import CandidateBank
from track_transfer.label_sources.mil import MilResult, run_mil
from track_transfer.label_sources.open_vocabulary import (
    compute_detection_rate,
    compute_name_evidence,
    estimate_name_weights,
)
from track_transfer.labeling.source_evidence import BackgroundSubtractionSource, SourceEvidence, VoteSource
from track_transfer.settings import SourceName

# MIL counts in full from this held-out AUC on, and not at all at 0.5, which is chance.
RELIABLE_AUC = 0.75
# In log odds.
MAX_TAG_GAP = 3.0
# Candidates within this many log odds of their image's best are plausible.
PLAUSIBLE_MARGIN = 1.0
SATURATION_QUANTILE = 0.25
USER_SOURCE_NAME = "boxes"


@dataclass(frozen=True)
class UserSource:
    """From a classifier fitted on the user's boxes: its N x K x C `logits` and regressed N x K x C x 4 `boxes`.

    `weights` (C) is 0 for a class without boxes, and approaches 1 as they grow in number.
    """

    logits: Tensor
    boxes: Tensor
    weights: Tensor


@dataclass(frozen=True)
class FusedRanking:
    """`scores` is N x K x C log odds, up to a constant per class. `weights` holds each source's C weights in 0..1."""

    scores: Tensor
    weights: dict[str, Tensor]
    mil: MilResult


def fuse_sources(
    bank: CandidateBank, sources: SourceEvidence, user: UserSource, enabled: Collection[SourceName]
) -> FusedRanking:
    """Tags check the name and MIL directly. The other sources count as far as they agree with those and the user."""
    weights: dict[str, Tensor] = {USER_SOURCE_NAME: user.weights}
    disabled = set(get_args(SourceName)).difference(enabled)
    scores = bank.objectness[..., None].expand_as(bank.name_logits)

    def add_source(name: str, evidence: Tensor, weight: Tensor) -> Tensor:
        weights[name] = weight * (name not in disabled)
        return scores + weights[name] * evidence

    name_bank = replace(sources.name_bank, presence=bank.presence)
    scores = add_source("open_vocabulary", compute_name_evidence(name_bank), estimate_name_weights(name_bank))
    scores = scores.lerp(user.logits, user.weights)
    mil = run_mil(bank, scores)
    scores = add_source(
        "mil",
        compress_evidence(bank, mil.evidence, scores),
        ((mil.auc - 0.5) / (RELIABLE_AUC - 0.5)).nan_to_num().clamp(0, 1),
    )

    unexplained = 1 - torch.maximum(weights["mil"], user.weights)
    # Only a fixed camera shows the objects at one size in the videos and in the images.
    has_fixed_camera = sources.by_source[BackgroundSubtractionSource.name].any()
    if has_fixed_camera and "tracks" not in disabled:
        scores = scores + sources.size * unexplained
    consensus = scores
    # Where the tags say nothing, these are the best evidence that there is. Votes start from the tags themselves.
    fallbacks = [name for name in sources.by_source if name != VoteSource.name]
    for name, evidence in sources.by_source.items():
        is_fallback = (evidence * bank.is_positive[:, None]).flatten(0, 1).any(0) & (name in fallbacks)
        weight = torch.maximum(measure_agreement(bank, evidence, consensus), unexplained * is_fallback)
        scores = add_source(name, saturate_evidence(bank, evidence, consensus), weight)

    located = [weights[name] for name in (USER_SOURCE_NAME, "mil", *fallbacks)]
    located.append(compute_detection_rate(name_bank) * (weights["open_vocabulary"] > 0))
    is_unlocated = torch.stack(located).amax(0) < 0.5
    saliency = sources.saliency if is_unlocated.any() else torch.zeros(())
    return FusedRanking(add_source("saliency", saliency, is_unlocated.float()), weights, mil)


def compress_evidence(bank: CandidateBank, evidence: Tensor, prior: Tensor) -> Tensor:
    """Scale N x K x C MIL `evidence` down until the best candidates with and without a class are `MAX_TAG_GAP` apart.

    Tags that are easy to predict spread it so far that only an image's most typical object would be a seed, and its
    look-alikes would be trained as background. The `prior` keeps its scale: it is what tells objects from their parts.
    """
    best = evidence.gather(1, (prior + evidence).argmax(1, keepdim=True))[:, 0]
    sides = bank.is_positive, bank.is_negative
    positives, negatives = (best.masked_fill(~side, torch.nan).nanmedian(0).values for side in sides)
    return evidence * MAX_TAG_GAP / (positives - negatives).nan_to_num().clamp(min=MAX_TAG_GAP)


def saturate_evidence(bank: CandidateBank, evidence: Tensor, scores: Tensor) -> Tensor:
    """N x K x C: 0 for candidates with as much `evidence` as most of the best by `scores`, and less for others.

    A source that knows only some of the objects, such as those that move, then rules out what is unlike them without
    ranking those few above the rest.
    """
    is_plausible = (scores > scores.amax(1, keepdim=True) - PLAUSIBLE_MARGIN) & bank.is_positive[:, None]
    plausible = evidence.expand_as(scores).masked_fill(~is_plausible, torch.nan).flatten(0, 1)
    return (evidence - plausible.nanquantile(SATURATION_QUANTILE, 0).nan_to_num()).clamp(max=0)


def measure_agreement(bank: CandidateBank, evidence: Tensor, scores: Tensor) -> Tensor:
    """C values in 0..1: the squared rank correlation (2 AUC - 1) of `evidence` with the choices of `scores`.

    Both are N x K x C. In each image with the class, the best candidate by `scores` is compared with all the others.
    """
    chosen = evidence.expand_as(scores).gather(1, scores.argmax(1, keepdim=True))
    margins = ((chosen - evidence).sign() * bank.is_valid[..., None]).sum(1) / bank.is_valid.sum(1, keepdim=True)
    return ((margins * bank.is_positive).sum(0) / bank.is_positive.sum(0).clamp(min=1)).clamp(min=0).square()
