"""The learning loop of the live review: refit after a decision, then predict again, the upcoming images first."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from heapq import nsmallest
from itertools import batched
from threading import Event, Thread
from typing import Any

import torch

from track_transfer.config import Config
from track_transfer.detectors.region_classifier import RegionClassifier
from track_transfer.features.image_dataset import ImageDataset
from track_transfer.labeling.assessment import assess_classes
from track_transfer.labeling.boxed_learner import BoxedImageLearner, list_boxed_classes
from track_transfer.labeling.corrections import ReviewStatus
from track_transfer.labeling.predicted_labels import predict_regions, select_labels
from track_transfer.labeling.region_labeling import RegionModel
from track_transfer.pipeline.active_learning import (
    compute_priority,
    list_training_rows,
    select_live_classes,
    select_working_set,
)
from track_transfer.proposals.generator import CandidateGenerator
from track_transfer.structures.boxes import Detections
from track_transfer.structures.image_labels import ImageLabels, LabelSource
from track_transfer.structures.summary import ClassQuality
from track_transfer.utils.change_log import ChangeLog
from track_transfer.utils.files import hash_values

logger = logging.getLogger(__name__)

# The loop looks for new decisions after each batch of images.
BATCH_SIZE = 8
# A rating takes three more fits, so it is renewed when the finished images have grown by this factor.
RATING_GROWTH = 1.2


@dataclass(frozen=True)
class Prediction:
    """`detections` are in pixels. `fit_count` identifies the model, and is 0 for the boxes that the run had stored."""

    row: int
    detections: Detections
    priority: float
    fit_count: int = 0


@dataclass(frozen=True)
class LearnerStatus:
    """`activity` is empty when there is no work. `finished_count` is the number of finished images at the last fit."""

    activity: str = "preparing"
    fit_count: int = 0
    finished_count: int = 0
    ratings: dict[str, ClassQuality] = field(default_factory=dict)


@dataclass(frozen=True)
class _Fit:
    """`statuses` are those of all images of `dataset`, and `key` identifies both. `model` detects `boxed_classes`."""

    dataset: ImageDataset
    statuses: list[ReviewStatus]
    boxed_classes: list[int]
    live_classes: list[int]
    model: RegionModel
    key: str


class LiveLearner:
    """Runs in a separate thread, and publishes each `Prediction` and `LearnerStatus`.

    A class keeps the run's stored boxes until `select_live_classes` lists it.
    """

    def __init__(
        self,
        read_inputs: Callable[[], tuple[ImageDataset, list[ReviewStatus]]],
        generator: CandidateGenerator,
        config: Config,
        stored: Sequence[Prediction],
        is_stored_current: bool,
        log: ChangeLog,
    ) -> None:
        """`is_stored_current` means that the `stored` boxes were computed from all the current decisions."""
        self._read_inputs, self._generator, self._config, self._log = read_inputs, generator, config, log
        self._stored, self._predictions = stored, list(stored)
        self._stored_classes = {index for prediction in stored for index in prediction.detections.classes.tolist()}
        self._predicted_key = _hash_inputs(*read_inputs()) if is_stored_current else None
        self._learner: BoxedImageLearner | None = None
        self._fit: _Fit | None = None
        self._working_rows, self._covered_rows = list[int](), set[int]()
        self._upcoming_rows, self._stale_rows = list[int](), set[int]()
        # By row: the detections of the last model that saw it, before the tags and the threshold are applied.
        self._raw_detections: dict[int, Detections] = {}
        self._status, self._rated_count = LearnerStatus(), 0
        self._has_new_inputs, self._is_stopped = Event(), Event()
        self._thread = Thread(target=self._run_loop, daemon=True)

    def start(self) -> None:
        self._has_new_inputs.set()
        self._log.publish({LearnerStatus: self._status})
        self._thread.start()

    def stop(self) -> None:
        """Returns when the running batch or fit has ended."""
        self._is_stopped.set()
        self._has_new_inputs.set()
        self._thread.join()

    def notify_new_inputs(self) -> None:
        self._has_new_inputs.set()

    def set_upcoming(self, rows: Sequence[int]) -> None:
        self._upcoming_rows = list(rows)

    def get_classifier(self, class_index: int) -> RegionClassifier | None:
        """The latest classifier, if it was fitted on boxes of this class."""
        fit = self._fit
        return fit.model.classifier if fit and class_index in fit.boxed_classes else None

    def _run_loop(self) -> None:
        while self._has_new_inputs.wait() and not self._is_stopped.is_set():
            self._has_new_inputs.clear()
            try:
                self._refit()
                # One batch follows each fit in any case, so that a fast user still gets new boxes.
                self._predict_batch()
                self._update_ratings()
                while self._stale_rows and not self._has_new_inputs.is_set():
                    self._predict_batch()
                if not self._has_new_inputs.is_set():
                    self._update_ratings()
                    self._set_status(activity="")
            except Exception as error:
                logger.exception("Learning failed, but decisions are still saved: %s", error)
                self._set_status(activity=f"failed: {error}")

    def _refit(self) -> None:
        dataset, statuses = self._read_inputs()
        key = _hash_inputs(dataset, statuses)
        if (self._fit and self._fit.key == key) or not (learner := self._prepare_learner(dataset, statuses)):
            return
        self._set_status(activity="learning")
        working_statuses = [statuses[row] for row in self._working_rows]
        live_classes = select_live_classes(working_statuses, self._stored_classes)
        self._fit = _Fit(
            dataset, statuses, list_boxed_classes(working_statuses), live_classes, learner.fit(working_statuses), key
        )
        finished_count = sum(bool(status.settled) for status in statuses)
        if key != self._predicted_key and (live_classes or self._raw_detections):
            self._predicted_key, self._stale_rows = key, set(range(len(statuses)))
        self._set_status(fit_count=self._status.fit_count + 1, finished_count=finished_count)

    def _prepare_learner(self, dataset: ImageDataset, statuses: Sequence[ReviewStatus]) -> BoxedImageLearner | None:
        """The last learner, unless its bank lacks a class or a newly reviewed image. None if there is no class yet."""
        reviewed_rows, learner = list_training_rows(statuses), self._learner
        if learner and learner.dataset.classes == dataset.classes and self._covered_rows.issuperset(reviewed_rows):
            return learner
        rows = select_working_set(len(statuses), reviewed_rows, self._upcoming_rows)
        for index, batch in enumerate(batched(rows, BATCH_SIZE, strict=False)):
            if self._is_stopped.is_set():
                return None
            self._set_status(activity=f"preparing image {index * BATCH_SIZE + 1} of {len(rows)}")
            self._generator.precompute(_select_images(dataset, batch).precompute_features())
        if not dataset.classes:
            return None
        self._working_rows, self._covered_rows = rows, {*rows, *reviewed_rows}
        self._learner = BoxedImageLearner(_select_images(dataset, rows), self._generator, self._config.candidates)
        return self._learner

    def _predict_batch(self) -> None:
        """The upcoming images come first, and the finished ones, which the user may reopen, last."""
        if not (fit := self._fit) or not self._stale_rows:
            return
        self._set_status(activity="predicting")
        rows = [row for row in self._upcoming_rows if row in self._stale_rows] or nsmallest(
            BATCH_SIZE,
            self._stale_rows,
            key=lambda row: (bool(fit.statuses[row].settled), -self._predictions[row].priority),
        )
        self._stale_rows.difference_update(rows)
        batch_detections = predict_regions(
            fit.dataset, rows, self._generator, fit.model.classifier, self._config.detector.nms
        )
        for row, detections in zip(rows, batch_detections, strict=True):
            self._raw_detections[row] = detections.rescale((1, 1), fit.dataset.images[row].size)
            self._predictions[row] = self._build_prediction(fit, row)
        self._log.publish({(Prediction, row): self._predictions[row] for row in rows})

    def _build_prediction(self, fit: _Fit, row: int) -> Prediction:
        image, live_classes = fit.dataset.images[row], torch.tensor(fit.live_classes, dtype=torch.long)
        tags = ImageLabels.from_tags(image.size, image.classes, len(fit.dataset.classes))
        [labels] = select_labels([tags], [self._raw_detections[row]], LabelSource.REGION_CLASSIFIER)
        stored, learned = self._stored[row].detections, labels.instances.to_detections()
        detections = Detections.join(
            [stored[~torch.isin(stored.classes, live_classes)], learned[torch.isin(learned.classes, live_classes)]]
        )
        # The working set goes first, since finishing an image outside it rebuilds the candidate bank.
        priority = compute_priority(image, Detections.join([detections, labels.ignore_regions]))
        return Prediction(row, detections, priority + (row in self._covered_rows), self._status.fit_count)

    def _update_ratings(self) -> None:
        """Does nothing until each image of the working set has detections, which may be from an earlier model."""
        count, fit, rows = self._status.finished_count, self._fit, self._working_rows
        is_due = count >= max(1, self._rated_count * RATING_GROWTH) or count < self._rated_count
        if not (fit and self._learner and is_due and all(row in self._raw_detections for row in rows)):
            return
        self._set_status(activity="rating")
        statuses, detections = [fit.statuses[row] for row in rows], [self._raw_detections[row] for row in rows]
        ratings = assess_classes(self._learner, fit.model, statuses, detections, self._config.detector.nms)
        self._rated_count = count
        self._set_status(ratings={fit.dataset.classes[index]: ratings[index] for index in fit.live_classes})

    def _set_status(self, **fields: Any) -> None:
        if (status := replace(self._status, **fields)) != self._status:
            self._status = status
            self._log.publish({LearnerStatus: status})


def _select_images(dataset: ImageDataset, rows: Sequence[int]) -> ImageDataset:
    return replace(dataset, images=tuple(dataset.images[row] for row in rows))


def _hash_inputs(dataset: ImageDataset, statuses: Sequence[ReviewStatus]) -> str:
    training_statuses = {row: statuses[row] for row in list_training_rows(statuses)}
    boxes = [(status.checked.classes.tolist(), status.checked.boxes.tolist()) for status in training_statuses.values()]
    return hash_values(
        dataset.classes, [(row, sorted(status.settled)) for row, status in training_statuses.items()], boxes
    )
