"""A region classifier from the user's boxed images alone, which fits in a fraction of a second."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

import torch
from torch import Tensor

from track_transfer.detectors.region_classifier import STORED_KEYS, RegionClassifier
from track_transfer.features.image_dataset import ImageDataset
from track_transfer.label_sources.candidate_bank import CandidateBank, build_candidate_bank
from track_transfer.labeling.classifier_fitting import fit_bias_shifts, fit_region_classifier
from track_transfer.labeling.corrections import ReviewStatus, correct_labels, list_reviewed_rows
from track_transfer.labeling.region_labeling import ClassDiagnostics, RegionLearner, RegionModel
from track_transfer.labeling.source_evidence import VideoSources
from track_transfer.proposals.generator import CandidateGenerator
from track_transfer.settings import CandidateSettings
from track_transfer.structures.image_labels import ImageLabels

# The bias of a class without boxes, with which it detects nothing.
UNTRAINED_BIAS = -20.0


class BoxedImageLearner(RegionLearner):
    """Unlike its base class it takes no seeds from the other label sources, so its cost grows only with the boxes."""

    def __init__(self, dataset: ImageDataset, generator: CandidateGenerator, settings: CandidateSettings) -> None:
        super().__init__(dataset, generator, VideoSources({}, []), settings)

    @cached_property
    def bank(self) -> CandidateBank:
        dataset = self.dataset
        queries = self.generator.embed_names(dataset.classes, dataset.extractor.cache)
        rows, columns = range(len(dataset.images)), range(len(dataset.classes))
        return build_candidate_bank(dataset, self.generator, rows, columns, queries, queries)

    def fit(self, review_statuses: Sequence[ReviewStatus], held_out: Sequence[int] = ()) -> RegionModel:
        rows = [row for row in list_reviewed_rows(review_statuses) if row not in held_out]
        statuses, classifier = [review_statuses[row] for row in rows], self._create_untrained_classifier()
        if columns := list_boxed_classes(statuses):
            images, class_count = [self.dataset.images[row] for row in rows], len(self.dataset.classes)
            stated = [
                correct_labels(ImageLabels.from_tags(image.size, image.classes, class_count), status)
                for image, status in zip(images, statuses, strict=True)
            ]
            # Until a class has a finished image, a partly boxed one is all that there is to learn its background from.
            is_unfinished = torch.ones(class_count, dtype=torch.bool)
            is_unfinished[list_finished_classes(statuses)] = False
            labels = [
                replace(
                    image_labels,
                    exhaustive=image_labels.exhaustive | (is_unfinished & _mark_boxed_classes(image_labels)),
                )
                for image_labels in stated
            ]
            bank = _select_from_bank(self.bank, rows, columns)
            weights, uses_name = torch.ones(len(rows), len(columns)), torch.ones(len(columns), dtype=torch.bool)
            fitted, logits, boxes = fit_region_classifier(bank, labels, weights, uses_name)
            is_finished = torch.stack([image_labels.exhaustive[columns] for image_labels in stated])
            fitted.biases -= fit_bias_shifts(bank, logits, boxes, stated, is_finished) * ~is_unfinished[columns]
            for key in STORED_KEYS:
                classifier.get_buffer(key)[columns] = fitted.get_buffer(key)
        return RegionModel(classifier, [ClassDiagnostics({"boxes": 1.0}, None) for _ in self.dataset.classes])

    def _create_untrained_classifier(self) -> RegionClassifier:
        class_count, feature_count = len(self.dataset.classes), len(self.bank.mean)
        return RegionClassifier(
            torch.zeros(class_count, feature_count),
            torch.full((class_count,), UNTRAINED_BIAS),
            torch.zeros(class_count),
            self.bank.name_queries.clone(),
            torch.zeros(class_count, 4, feature_count + 1),
        )


def list_boxed_classes(statuses: Sequence[ReviewStatus]) -> list[int]:
    return sorted({index for status in statuses for index in status.checked.classes.tolist()})


def list_finished_classes(statuses: Sequence[ReviewStatus]) -> list[int]:
    """Those with a box in an image that has no other objects of the class."""
    return sorted({index for status in statuses for index in status.settled & {*status.checked.classes.tolist()}})


def _mark_boxed_classes(labels: ImageLabels) -> Tensor:
    return labels.instances.classes.bincount(minlength=len(labels.presence)) > 0


def _select_from_bank(bank: CandidateBank, rows: list[int], columns: list[int]) -> CandidateBank:
    per_image = ("boxes", "objectness", "is_valid", "control_logits", "features")
    return replace(
        bank,
        image_indices=rows,
        class_indices=columns,
        presence=bank.presence[rows][:, columns],
        name_queries=bank.name_queries[columns],
        name_logits=bank.name_logits[rows][..., columns],
        **{name: getattr(bank, name)[rows] for name in per_image},
    )
