"""The content of corrections.json. Decisions refer to files by content, so they outlive reruns and renames."""

import logging
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Self

import torch
from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt, model_validator

from track_transfer.datasets.coco import AnnotationSet
from track_transfer.datasets.names import match_class
from track_transfer.datasets.videos import Video
from track_transfer.errors import TrackTransferError, UnreadableFileError
from track_transfer.features.image_collection import ImageRecord
from track_transfer.labeling.corrections import ReviewStatus, ReviewStatuses
from track_transfer.structures.boxes import Detections, box_area, clip_boxes
from track_transfer.utils.files import hash_values
from track_transfer.utils.versioned_json import read_versioned_json

logger = logging.getLogger(__name__)

CORRECTIONS_FORMAT = 1


class _StrictModel(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)


class LabeledBox(_StrictModel):
    label: str
    box: tuple[float, float, float, float]

    @model_validator(mode="after")
    def _check_corners(self) -> Self:
        if self.box[0] > self.box[2] or self.box[1] > self.box[3]:
            raise ValueError("a box is [x1, y1, x2, y2], with x1 < x2 and y1 < y2")
        return self


class Decision(_StrictModel):
    """`digest` is the hash of the file that the user saw. `time` is in milliseconds since 1970."""

    digest: str
    time: NonNegativeInt


class ImageDecision(Decision):
    """`tags` are those that the image had at the time. `complete` says that it has no objects but the checked ones.

    `complete_classes` says that of some classes only, as a box file does that lacks some of the run's classes.
    """

    tags: list[str] = []
    checked: list[LabeledBox] = []
    rejected: list[LabeledBox] = []
    complete: bool = False
    complete_classes: list[str] = Field(default=[], exclude_if=lambda names: not names)


class VideoDecision(Decision):
    rejected: bool


class Corrections(_StrictModel):
    """A withdrawn decision stays as an empty one, so that a merge cannot revive it."""

    format: int = CORRECTIONS_FORMAT
    photos: dict[str, ImageDecision] = {}
    clips: dict[str, VideoDecision] = {}

    @classmethod
    def read(cls, path: Path) -> Self:
        """No file means no corrections. A damaged one stops the command, since it stands for someone's work."""
        if not path.exists():
            return cls()
        try:
            return read_versioned_json(path, cls)
        except TrackTransferError as error:
            raise TrackTransferError(f"{error}\nRepair it, or move it away and save it again from the page.") from None

    @classmethod
    def from_boxes(
        cls, boxes: AnnotationSet, images: Sequence[ImageRecord], classes: Sequence[str], is_partial: bool, time: int
    ) -> Self:
        """A decision for each of `images` that `boxes` lists. `classes` are the run's, and include those of `boxes`."""
        records, decisions = {image.name: image for image in images}, {}
        is_complete = not is_partial and set(classes) <= set(boxes.classes)
        for image in boxes.images:
            if record := records.get(image.name):
                rows = zip(image.detections.classes.tolist(), image.detections.boxes.tolist(), strict=True)
                decisions[image.name] = ImageDecision(
                    digest=record.digest,
                    time=time,
                    tags=[classes[index] for index in record.tags],
                    checked=[
                        LabeledBox(label=boxes.classes[index], box=tuple(round(value, 2) for value in box))
                        for index, box in rows
                    ],
                    complete=is_complete,
                    complete_classes=[] if is_partial or is_complete else list(boxes.classes),
                )
        return cls(photos=decisions)

    def merge(self, other: Self) -> Self:
        """The later decision on each image and video. Files of one name and different content keep one each."""
        return type(self)(photos=_merge_latest(self.photos, other.photos), clips=_merge_latest(self.clips, other.clips))

    def match_images(self, images: Sequence[ImageRecord]) -> Self:
        """With each image's decision under its current name."""
        digests = {image.name: image.digest for image in images}
        return self.model_copy(update={"photos": _match_by_content(self.photos, digests)})

    def match_videos(self, digests: Mapping[str, str]) -> Self:
        """With each video's decision under its current name. `digests` is the result of `hash_videos`."""
        return self.model_copy(update={"clips": _match_by_content(self.clips, digests)})

    def with_class_names(self, classes: Sequence[str]) -> Self:
        """With the classes as the tags spell them now."""

        def respell(name: str) -> str:
            return match_class(name, classes) or name

        content = self.model_dump(mode="json")
        for decision in content["photos"].values():
            for key in decision.keys() & {"tags", "complete_classes"}:
                decision[key] = [respell(name) for name in decision[key]]
            for box in decision["checked"] + decision["rejected"]:
                box["label"] = respell(box["label"])
        return self.model_validate(content)

    @property
    def key(self) -> str:
        untimed = {"__all__": {"time"}}
        return hash_values(self.model_dump(exclude={"photos": untimed, "clips": untimed}))

    def is_video_rejected(self, video: Video) -> bool:
        """Looks the video up by name: call `match_videos` first."""
        decision = self.clips.get(video.name)
        return decision is not None and decision.rejected and decision.digest == video.digest()

    def resolve_review_statuses(self, images: Sequence[ImageRecord], classes: Sequence[str]) -> ReviewStatuses:
        """By image name, in pixels. Decisions that no longer apply are named in a warning, and stay in the file."""
        known, review_statuses, unused = {image.name: image for image in images}, {}, []
        indices = {name: index for index, name in enumerate(classes)}
        digests = {image.digest for image in images}
        for name, decision in self.match_images(images).with_class_names(classes).photos.items():
            if not (decision.checked or decision.rejected or decision.complete or decision.complete_classes):
                continue
            if name in known and known[name].digest == decision.digest:
                review_statuses[name] = _resolve_review_status(decision, known[name], indices)
                if len(review_statuses[name].checked) < len(decision.checked):
                    unused.append(f"{name} (a box's class or tag is gone)")
            elif decision.digest not in digests:
                file_name = _get_file_name(name, decision)
                unused.append(f"{file_name} ({'the image has changed' if file_name in known else 'not in the run'})")
        if unused:
            listed = ", ".join(unused[:5]) + ", ..." * (len(unused) > 5)
            logger.warning("Corrections to %d images no longer apply in full: %s", len(unused), listed)
        return review_statuses


def hash_videos(videos: Sequence[Video]) -> dict[str, str]:
    """The digest of each readable video, by name."""
    digests = {}
    for video in videos:
        with suppress(UnreadableFileError):  # It is reported when it is decoded.
            digests[video.name] = video.digest()
    return digests


def _resolve_review_status(decision: ImageDecision, image: ImageRecord, indices: Mapping[str, int]) -> ReviewStatus:
    """A tag that was added or removed after the decision is the later word on its class."""
    then = {indices[name] for name in decision.tags if name in indices}
    now = then if image.classes is None else image.classes

    def to_detections(boxes: Sequence[LabeledBox]) -> Detections:
        boxes = [box for box in boxes if box.label in indices and indices[box.label] not in then - now]
        corners = clip_boxes(torch.tensor([box.box for box in boxes]).reshape(-1, 4), image.size)
        classes = torch.tensor([indices[box.label] for box in boxes], dtype=torch.long)
        return Detections(corners, classes, torch.ones(len(boxes)))[box_area(corners) > 0]

    checked = to_detections(decision.checked)
    reopened = {*now} - then - {*checked.classes.tolist()}
    complete_classes = indices if decision.complete else decision.complete_classes
    settled = frozenset(indices[name] for name in complete_classes if name in indices) - reopened
    return ReviewStatus(checked, to_detections(decision.rejected), settled)


def _get_file_name(key: str, decision: Decision) -> str:
    """A decision's key is its file's name, or `<name>#<digest>` if another file's decision has that name."""
    return key.removesuffix(f"#{decision.digest}")


def _merge_latest[D: Decision](first: Mapping[str, D], second: Mapping[str, D]) -> dict[str, D]:
    merged: dict[str, D] = {}
    for key, decision in (*first.items(), *second.items()):
        name = _get_file_name(key, decision)
        if name in merged and merged[name].digest != decision.digest:
            name = f"{name}#{decision.digest}"
        if name not in merged or decision.time > merged[name].time:
            merged[name] = decision
    return merged


def _match_by_content[D: Decision](decisions: Mapping[str, D], digests: Mapping[str, str]) -> dict[str, D]:
    """Each file in `digests` gets the latest decision on its content, but none made on a duplicate in `digests`."""
    by_digest = defaultdict(list)
    for key, decision in decisions.items():
        by_digest[decision.digest].append((_get_file_name(key, decision), decision))
    matched = {}
    for name, digest in digests.items():
        if candidates := [entry for other, entry in by_digest[digest] if other == name or digests.get(other) != digest]:
            matched[name] = max(candidates, key=lambda decision: decision.time)
    return _merge_latest(matched, decisions)
