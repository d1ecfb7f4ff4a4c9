"""The label sources that score a bank's candidates, independently of the tags and the user's boxes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Protocol

import torch
from torch import Tensor

from track_transfer.features.image_dataset import ImageDataset
from track_transfer.features.ridge_classifier import RidgeClassifier
from track_transfer.label_sources.background_subtraction import compute_change_maps
from track_transfer.label_sources.candidate_bank import CandidateBank
from track_transfer.label_sources.saliency import compute_saliency_map
from track_transfer.label_sources.size_prior import SizePriors
from track_transfer.label_sources.window_transfer.modes import ClassModes
from track_transfer.label_sources.window_transfer.voting import compute_vote_agreement
from track_transfer.parallel import parallel_map
from track_transfer.structures.boxes import rescale_boxes

# A source divides a candidate's odds by at most the inverse of this, so that it cannot veto an object that it missed.
MIN_SUPPORT = 0.1


class CandidateSource(Protocol):
    """A label source that scores candidate boxes. Fusion weights it per class, and reports the weight by `name`."""

    @property
    def name(self) -> str: ...

    def score_candidates(self, dataset: ImageDataset, bank: CandidateBank) -> Tensor:
        """N x K x C, or N x K x 1 for all classes alike: the support for each candidate, in 0..1.

        It is 1 throughout an image or a class on which the source has no information.
        """


class BackgroundSubtractionSource:
    """Has no information on images without a fixed camera."""

    name = "background_subtraction"

    def score_candidates(self, dataset: ImageDataset, bank: CandidateBank) -> Tensor:
        support = torch.ones(*bank.objectness.shape, 1)
        for row, change in enumerate(compute_change_maps(dataset, bank.image_indices)):
            if change is not None:
                support[row] = bank.pool_map(row, change[..., None])[0]
        return support


@dataclass(frozen=True)
class TrackSource:
    """`models` holds a token classifier for each class with an accepted video."""

    models: Mapping[int, RidgeClassifier]
    name = "tracks"

    def score_candidates(self, dataset: ImageDataset, bank: CandidateBank) -> Tensor:
        support, models = torch.ones_like(bank.name_logits), self.models
        columns = {column: models[index] for column, index in enumerate(bank.class_indices) if index in models}

        def score_image(row: int) -> Tensor:
            tokens = dataset.load_features(bank.image_indices[row]).tokens
            maps = torch.stack([model.compute_normalized_scores(tokens) for model in columns.values()], 2)
            return bank.pool_map(row, maps)[0]

        if columns:
            support[..., list(columns)] = torch.stack(parallel_map(score_image, range(len(support)), "Track models"))
        return support


@dataclass(frozen=True)
class VoteSource:
    """Has no information on images without a vote."""

    modes: ClassModes
    name = "votes"

    def score_candidates(self, dataset: ImageDataset, bank: CandidateBank) -> Tensor:
        support = torch.ones_like(bank.name_logits)
        for row, index in enumerate(bank.image_indices):
            boxes = rescale_boxes(bank.boxes[row], (1, 1), dataset.images[index].size)
            for column, class_index in enumerate(bank.class_indices):
                if modes := self.modes[class_index].get(index):
                    support[row, :, column] = compute_vote_agreement(boxes, modes)
        return support


@dataclass(frozen=True)
class VideoSources:
    """By class index: token classifiers fitted on the tracks, the modes of the window votes, and the sizes."""

    track_models: Mapping[int, RidgeClassifier]
    modes: ClassModes
    size_priors: SizePriors = field(default_factory=SizePriors)


@dataclass(frozen=True)
class SourceEvidence:
    """Each property is computed on first use, and adds to the candidates' log odds.

    `name_bank` is `bank`, with the name logits of the model that the settings choose for the names.
    """

    dataset: ImageDataset
    bank: CandidateBank
    name_bank: CandidateBank
    sources: Sequence[CandidateSource]
    size_priors: SizePriors

    @cached_property
    def by_source(self) -> dict[str, Tensor]:
        """N x K x C or N x K x 1 for each of `sources`, and 0 where it has no information."""
        return {
            source.name: source.score_candidates(self.dataset, self.bank).clamp(MIN_SUPPORT, 1).log()
            for source in self.sources
        }

    @cached_property
    def size(self) -> Tensor:
        """N x K x C, and 0 for a class without a size prior."""
        evidence = torch.zeros_like(self.bank.name_logits)
        for column, class_index in enumerate(self.bank.class_indices):
            if prior := self.size_priors.get(class_index):
                evidence[..., column] = prior.compute_log_density(self.bank.boxes)
        return evidence

    @cached_property
    def saliency(self) -> Tensor:
        """N x K x 1: saliency inside against around each candidate, in standard deviations."""

        def score_image(row: int) -> Tensor:
            tokens = self.dataset.load_features(self.bank.image_indices[row]).tokens
            return torch.sub(*self.bank.pool_map(row, compute_saliency_map(tokens)[..., None]))

        contrasts = torch.stack(parallel_map(score_image, range(len(self.bank.boxes)), "Saliency"))
        return contrasts / contrasts[self.bank.is_valid].std().clamp(min=1e-6)
