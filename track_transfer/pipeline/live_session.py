"""A run in live review: its decisions, its learner, and box suggestions. None of it needs the run's lock."""

import unicodedata
from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache
from threading import Lock

import torch
from torch import Tensor

from track_transfer.datasets.class_list import is_class_list, read_class_list, write_class_list
from track_transfer.datasets.limits import MAX_CLASSES
from track_transfer.datasets.names import match_class
from track_transfer.errors import TrackTransferError
from track_transfer.features.image_collection import ImageRecord
from track_transfer.features.image_dataset import ImageDataset
from track_transfer.labeling.box_suggestions import find_similar_boxes, rank_extents
from track_transfer.labeling.corrections import ReviewStatus
from track_transfer.labeling.decisions import Corrections, ImageDecision, VideoDecision
from track_transfer.pipeline.active_learning import compute_priority
from track_transfer.pipeline.decision_store import DecisionEntry, DecisionStore
from track_transfer.pipeline.live_learner import LiveLearner, Prediction
from track_transfer.pipeline.results import RunResults
from track_transfer.pipeline.workspace import Workspace
from track_transfer.proposals.candidates import Candidates
from track_transfer.structures.boxes import Detections, rescale_boxes
from track_transfer.utils.change_log import ChangeLog

CACHED_IMAGE_COUNT = 4

Box = tuple[float, float, float, float]


class LiveSession:
    """Its methods may be called from any thread. Boxes and points are in pixels. `log` holds every change."""

    def __init__(self, workspace: Workspace, results: RunResults) -> None:
        run = workspace.run
        images = tuple(image for image in results.images if image.name not in results.changed)
        self.dataset = ImageDataset(results.boxes.classes, images, (), (), (), workspace.extractor)
        self.log, self._rows = ChangeLog(), {image.name: row for row, image in enumerate(images)}
        self._generator = workspace.candidate_generator
        is_untagged = all(image.is_untagged for image in images)
        self._class_list = run.record.tags if is_class_list(run.record.tags) and is_untagged else None
        self._store = DecisionStore(run.directory, images, workspace.video_digests, self.dataset.classes, self.log)
        self._statuses: dict[int, tuple[object, ReviewStatus]] = {}
        self._lock, self._load_image = Lock(), lru_cache(CACHED_IMAGE_COUNT)(self._load_uncached_image)

        detections = {image.name: image.detections for image in results.boxes.images}
        stored = [
            Prediction(row, detections[image.name], compute_priority(image, detections[image.name]))
            for row, image in enumerate(images)
        ]
        is_current = results.stage != "mine" and run.record.stages[results.stage].corrections_key == run.corrections.key
        self.learner = LiveLearner(self._read_inputs, self._generator, workspace.config, stored, is_current, self.log)

    @property
    def can_add_classes(self) -> bool:
        """Only a run without tags can, since existing tags would not state whether a new class is present."""
        return self._class_list is not None

    def save_decisions(
        self, changes: Sequence[tuple[DecisionEntry, int | None]]
    ) -> list[ImageDecision | VideoDecision | None]:
        """See `DecisionStore.save`."""
        conflicts = self._store.save(changes)
        self.learner.notify_new_inputs()
        return conflicts

    def read_changes(self, since: int, upcoming_names: Sequence[str]) -> tuple[int, list[object]]:
        """See `ChangeLog.read_since`. The images in `upcoming_names` get new boxes first."""
        self.learner.set_upcoming([self._rows[name] for name in upcoming_names if name in self._rows])
        if self._store.reload():
            self.learner.notify_new_inputs()
        return self.log.read_since(since)

    def add_class(self, name: str) -> str:
        """Returns the class's name as the run spells it. Finished images are reopened for a new class."""
        name = " ".join(name.split())
        if self._class_list is None:
            raise TrackTransferError("This run's classes come from its tags or boxes. Add the class there.")
        if not name or any(unicodedata.category(character) in ("Cc", "Cs") for character in name):
            raise TrackTransferError(f"A class name must be printable text; got {name!r}.")
        with self._lock:
            classes = tuple(dict.fromkeys([*self.dataset.classes, *read_class_list(self._class_list)]))
            if not (existing_name := match_class(name, classes)):
                if len(classes) >= MAX_CLASSES:
                    raise TrackTransferError(f"A run has at most {MAX_CLASSES} classes.")
                self._store.reopen_images(classes)
                classes = (*classes, name)
                write_class_list(self._class_list, classes)
            self.dataset = replace(self.dataset, classes=classes)
        self.log.publish({"classes": classes})
        self.learner.notify_new_inputs()
        return existing_name or name

    def suggest_extents(self, name: str, label: str, point: tuple[float, float], existing: Sequence[Box]) -> Tensor:
        """N x 4 boxes of the object at `point`, the likeliest first. Without a model of the class, by objectness."""
        image, tokens, candidates = self._get_image(name)
        class_index = self._get_class_index(label)
        boxes, logits = candidates.boxes, candidates.objectness
        if classifier := self.learner.get_classifier(class_index):
            scores, class_boxes = classifier(tokens, candidates)
            boxes, logits = class_boxes[:, class_index], scores[:, class_index].logit(1e-6)
        fractions = torch.tensor(point) / torch.tensor(image.size)
        return rescale_boxes(rank_extents(boxes, logits, fractions, _normalize(existing, image)), (1, 1), image.size)

    def find_similar(self, name: str, label: str, example: Box, existing: Sequence[Box]) -> Detections:
        image, tokens, candidates = self._get_image(name)
        class_index, example_box = self._get_class_index(label), _normalize([example], image)[0]
        classifier = self.learner.get_classifier(class_index)
        class_scores = classifier(tokens, candidates)[0][:, class_index] if classifier else None
        similar = find_similar_boxes(tokens, candidates, example_box, _normalize(existing, image), class_scores)
        return replace(similar, classes=similar.classes + class_index).rescale((1, 1), image.size)

    def _get_class_index(self, label: str) -> int:
        if label not in self.dataset.classes:
            raise TrackTransferError(f"The run has no class {label!r}.")
        return self.dataset.classes.index(label)

    def _get_image(self, name: str) -> tuple[ImageRecord, Tensor, Candidates]:
        if name not in self._rows:
            raise TrackTransferError(f"The run has no image {name!r}.")
        with self._lock:  # Requests for an image that is not in the cache yet must not each run the models.
            return self._load_image(self._rows[name])

    def _load_uncached_image(self, row: int) -> tuple[ImageRecord, Tensor, Candidates]:
        dataset = self.dataset
        return dataset.images[row], dataset.load_features(row).tokens, self._generator.load(dataset, row)

    def _read_inputs(self) -> tuple[ImageDataset, list[ReviewStatus]]:
        """Only the decisions that have changed are resolved again."""
        dataset, undecided, statuses = self.dataset, ReviewStatus(), []
        for row, image in enumerate(dataset.images):
            if decision := self._store.get_decision(image):
                key = decision.time, dataset.classes
                if row not in self._statuses or self._statuses[row][0] != key:
                    resolved = Corrections(photos={image.name: decision}).resolve_review_statuses(
                        [image], dataset.classes
                    )
                    self._statuses[row] = key, resolved.get(image.name, undecided)
            statuses.append(self._statuses[row][1] if decision else undecided)
        return dataset, statuses


def _normalize(boxes: Sequence[Box], image: ImageRecord) -> Tensor:
    return rescale_boxes(torch.tensor(boxes, dtype=torch.float32).reshape(-1, 4), image.size, (1, 1))
