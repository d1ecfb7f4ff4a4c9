"""Multiple-instance learning (MIL): the candidates whose features set the tagged images apart from the others."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from track_transfer.label_sources.candidate_bank import CandidateBank
from track_transfer.label_sources.logistic import fit_logistic, normalize_columns
from track_transfer.label_sources.scenery import find_scenery
from track_transfer.structures.image_labels import ABSENT, PRESENT

L2 = 0.004
FOLD_COUNT = 3
# In log odds.
SCENERY_PENALTY = 10.0
# From this fraction of images with several tags on, a box that dominates every image is not the tagged object.
MULTI_TAG_FRACTION = 0.1
# Of images with the class, and of images without it.
MIN_IMAGES = FOLD_COUNT


@dataclass(frozen=True)
class MilResult:
    """`evidence` (N x K x C) adds to the log prior. `held_out` (N x C) is each image's logit from a model that was not
    fitted on it, and `auc` (C, or NaN) says how well those predict the tags.
    """

    evidence: Tensor
    held_out: Tensor
    auc: Tensor


def run_mil(bank: CandidateBank, log_prior: Tensor) -> MilResult:
    """Where scenery dominates, MIL also runs without it, and the version that predicts held-out tags better is kept.

    That version sees each candidate relative to its image's mean, which hides the scene's own look. A box around a
    product that is always photographed in one position stays, since nothing inside it predicts the tags better.
    """
    if (is_scenery := find_scenery(bank)) is None:
        return _fit_mil(bank, bank.descriptors, log_prior)
    is_valid, penalties = bank.is_valid[..., None], -SCENERY_PENALTY * is_scenery[..., None]
    means = (bank.descriptors * is_valid).sum(1, keepdim=True) / is_valid.sum(1, keepdim=True)
    inner = _fit_mil(bank, bank.descriptors - means, log_prior + penalties)
    inner = replace(inner, evidence=inner.evidence + penalties)
    # One box cannot be two objects. The scene can still predict the tags as well as they do, so AUCs would tie.
    if (bank.is_positive.sum(1) > 1).float().mean() >= MULTI_TAG_FRACTION:
        return inner
    # If the prior peaks elsewhere, then the user's boxes or the names have already ruled the scenery out.
    if is_scenery.gather(1, log_prior.argmax(1))[bank.is_positive].float().mean() < 0.5:
        return inner
    plain = _fit_mil(bank, bank.descriptors, log_prior)
    return inner if inner.auc.nanmean() > plain.auc.nanmean() else plain


def _fit_mil(bank: CandidateBank, features: Tensor, log_prior: Tensor) -> MilResult:
    """An image's logit is the log-sum-exp over its candidates of a linear score plus `log_prior` (N x K x C).

    With the prior inside the sum, the tags are explained by whole objects, and not by their most distinctive parts.
    """
    positives, negatives = bank.is_positive, bank.is_negative
    has_contrast = has_tag_contrast(bank.presence)
    if not has_contrast.any():
        return MilResult(
            torch.zeros_like(log_prior), torch.zeros(positives.shape), torch.full(has_contrast.shape, torch.nan)
        )
    # Each class's positives and negatives are dealt to the folds in turn. The last model is fitted on all images.
    folds = torch.where(positives, positives.cumsum(0), negatives.cumsum(0)) % FOLD_COUNT
    is_fitted = (folds[:, None] != torch.arange(FOLD_COUNT + 1)[:, None]) & has_contrast
    sides = [normalize_columns((is_fitted & side[:, None]).flatten(1).float()) for side in (positives, negatives)]
    offsets = (log_prior - log_prior.logsumexp(1).mean(0)).repeat(1, 1, FOLD_COUNT + 1)

    def compute_logits(directions: Tensor, biases: Tensor) -> Tensor:
        return (features @ directions + offsets).logsumexp(1) + biases

    shapes = (features.shape[2], offsets.shape[2]), (offsets.shape[2],)
    targets = positives.float().repeat(1, FOLD_COUNT + 1)
    directions, biases = fit_logistic(compute_logits, shapes, targets, (sides[0] + sides[1]) / 2, L2)
    held_out = compute_logits(directions, biases).unflatten(1, (FOLD_COUNT + 1, -1)).gather(1, folds[:, None])[:, 0]
    return MilResult(features @ directions[:, -len(has_contrast) :], held_out, compute_tag_auc(bank.presence, held_out))


def compute_tag_auc(presence: Tensor, scores: Tensor) -> Tensor:
    """The chance that an image with the class has a higher one of N x C `scores` than one without: C, or NaN."""
    aucs = [
        ((column[tags == PRESENT, None] - column[tags == ABSENT]).sign().mean() + 1) / 2
        for column, tags in zip(scores.T, presence.T, strict=True)
    ]
    return torch.stack(aucs).where(has_tag_contrast(presence), torch.nan)


def has_tag_contrast(presence: Tensor) -> Tensor:
    """C bools: whether enough images have the class, and enough lack it."""
    return torch.minimum((presence == PRESENT).sum(0), (presence == ABSENT).sum(0)) >= MIN_IMAGES
