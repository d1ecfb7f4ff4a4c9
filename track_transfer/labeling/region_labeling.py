"""From the label sources to the region classifier: rank the candidates, take the best as seeds, and fit on those."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import batched

import torch
from torch import Tensor

from track_transfer.detectors.region_classifier import RegionClassifier
from track_transfer.features.image_dataset import ImageDataset
from track_transfer.label_sources.candidate_bank import CandidateBank, build_candidate_bank
from track_transfer.label_sources.name_detector import NameDetector
from track_transfer.label_sources.open_vocabulary import CONTROL_NAMES
from track_transfer.labeling.classifier_fitting import fit_bias_shifts, fit_region_classifier
from track_transfer.labeling.corrections import ReviewStatus, correct_labels, list_reviewed_rows
from track_transfer.labeling.seeds import select_seeds
from track_transfer.labeling.source_evidence import (
    BackgroundSubtractionSource,
    CandidateSource,
    SourceEvidence,
    TrackSource,
    VideoSources,
    VoteSource,
)
from track_transfer.labeling.source_fusion import fuse_sources
from track_transfer.labeling.tag_check import find_unsupported_tags
from track_transfer.labeling.user_source import fit_user_source, mark_boxed_images, weigh_images
from track_transfer.proposals.generator import CandidateGenerator
from track_transfer.settings import CandidateSettings
from track_transfer.structures.image_labels import PRESENT, ImageLabels
from track_transfer.utils.sampling import sample_evenly

# These bound the memory of a candidate bank.
CLASSES_PER_BANK, IMAGES_PER_BANK = 12, 1200


@dataclass(frozen=True)
class ClassDiagnostics:
    """`source_weights` says how much each source counted. `tag_auc` is MIL's on held-out images, if it could run."""

    source_weights: dict[str, float]
    tag_auc: float | None


@dataclass(frozen=True)
class RegionModel:
    classifier: RegionClassifier
    diagnostics: list[ClassDiagnostics]


@dataclass(frozen=True)
class BankInputs:
    """A bank with its presence filled in, and for each of its images what the user has stated and decided."""

    bank: CandidateBank
    evidence: SourceEvidence
    stated: list[ImageLabels]
    statuses: list[ReviewStatus]


class RegionLearner:
    """Fits region classifiers for one dataset. It keeps the last bank, so a refit after a new decision is quick."""

    def __init__(
        self,
        dataset: ImageDataset,
        generator: CandidateGenerator,
        videos: VideoSources,
        settings: CandidateSettings,
        custom_sources: Sequence[CandidateSource] = (),
    ) -> None:
        self.dataset, self.generator, self.settings = dataset, generator, settings
        self.sources: list[CandidateSource] = [
            BackgroundSubtractionSource(),
            TrackSource(videos.track_models),
            VoteSource(videos.modes),
            *custom_sources,
        ]
        self.size_priors = videos.size_priors
        self.name_detector = NameDetector(settings.name_model, dataset) if settings.name_model else None
        self._evidence: SourceEvidence | None = None

    def fit(self, review_statuses: Sequence[ReviewStatus], held_out: Sequence[int] = ()) -> RegionModel:
        """`review_statuses` holds the user's decisions on each image. Those on the `held_out` images are not used."""
        models = [self._fit_on_bank(inputs) for inputs in self.iter_banks(review_statuses, held_out)]
        classifier = RegionClassifier.join([model.classifier for model in models])
        return RegionModel(classifier, [row for model in models for row in model.diagnostics])

    def iter_banks(self, review_statuses: Sequence[ReviewStatus], held_out: Sequence[int] = ()) -> Iterator[BankInputs]:
        """One bank for each group of classes, on a sample of the images. The arguments are those of `fit`."""
        class_count = len(self.dataset.classes)
        image_count = max(1, IMAGES_PER_BANK // self.dataset.extractor.tiles**2)
        presence = torch.stack([labels.presence for labels in self.list_stated_labels(review_statuses)])
        hidden = set(held_out)
        statuses = [ReviewStatus() if row in hidden else status for row, status in enumerate(review_statuses)]
        stated = self.list_stated_labels(statuses)
        for group in map(list, batched(range(class_count), CLASSES_PER_BANK, strict=False)):
            rows = _sample_images(presence[:, group], review_statuses, image_count)
            labels = [stated[row] for row in rows]
            evidence = self._load_evidence(rows, group)
            bank = replace(evidence.bank, presence=torch.stack([image.presence[group] for image in labels]))
            yield BankInputs(bank, evidence, labels, [statuses[row] for row in rows])

    def list_stated_labels(self, review_statuses: Sequence[ReviewStatus]) -> list[ImageLabels]:
        """What the user has said about each image: its tags and boxes."""
        return [
            correct_labels(ImageLabels.from_tags(image.size, image.classes, len(self.dataset.classes)), status)
            for image, status in zip(self.dataset.images, review_statuses, strict=True)
        ]

    def _load_evidence(self, rows: list[int], group: list[int]) -> SourceEvidence:
        last = self._evidence
        if last is None or (last.bank.image_indices, last.bank.class_indices) != (rows, group):
            names = self.dataset.classes
            embeddings = self.generator.embed_names([*names, *CONTROL_NAMES], self.dataset.extractor.cache)
            bank = build_candidate_bank(
                self.dataset, self.generator, rows, group, embeddings[group], embeddings[len(names) :]
            )
            name_bank = self.name_detector.rescore_bank(bank) if self.name_detector else bank
            self._evidence = last = SourceEvidence(self.dataset, bank, name_bank, self.sources, self.size_priors)
        return last

    def _fit_on_bank(self, inputs: BankInputs) -> RegionModel:
        bank, evidence, stated, statuses = inputs.bank, inputs.evidence, inputs.stated, inputs.statuses
        is_boxed = mark_boxed_images(bank, statuses)
        user = fit_user_source(bank, stated, is_boxed)
        ranking = fuse_sources(bank, evidence, user, self.settings.sources)
        # An image whose tag seems wrong would only contribute a wrong seed.
        is_seeded = bank.is_positive & ~find_unsupported_tags(ranking.mil.held_out, bank.presence)
        seeds = [
            correct_labels(
                select_seeds(ranking.scores[row], user.boxes[row], is_seeded[row], stated[row], bank.class_indices),
                status,
            )
            for row, status in enumerate(statuses)
        ]
        uses_name = ranking.weights["open_vocabulary"] > 0
        classifier, logits, boxes = fit_region_classifier(bank, seeds, weigh_images(is_boxed), uses_name)
        classifier.biases -= fit_bias_shifts(bank, logits, boxes, seeds, is_boxed)
        diagnostics = [
            ClassDiagnostics(
                {name: round(float(weights[column]), 2) for name, weights in ranking.weights.items()},
                None if auc.isnan() else round(float(auc), 3),
            )
            for column, auc in enumerate(ranking.mil.auc)
        ]
        return RegionModel(classifier, diagnostics)


def _sample_images(presence: Tensor, review_statuses: Sequence[ReviewStatus], count: int) -> list[int]:
    """About `count` rows of N x C `presence`: the reviewed images, an equal share for each class, and others."""
    rows = set(sample_evenly(list_reviewed_rows(review_statuses), count))
    for column in presence.T:
        rows.update(sample_evenly((column == PRESENT).nonzero()[:, 0].tolist(), count // (presence.shape[1] + 1) + 1))
    others = [row for row in range(len(presence)) if row not in rows]
    return sorted(rows.union(sample_evenly(others, max(count - len(rows), count // 4))))
