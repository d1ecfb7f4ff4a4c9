"""What a student learns from: the run's images with their labels, and frames and images that the teacher labels."""

import hashlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import takewhile
from pathlib import Path

import numpy as np
import torch

from track_transfer.datasets.frame_sampling import read_extent
from track_transfer.datasets.images import read_image
from track_transfer.datasets.splits import (
    THUMBNAIL_SIDE,
    ImageFingerprint,
    compute_fingerprint,
    group_images,
    select_validation_images,
)
from track_transfer.datasets.videos import Video, read_frames
from track_transfer.detectors.detector import Detector
from track_transfer.errors import UnreadableFileError
from track_transfer.labeling.corrections import SAME_OBJECT_IOU, ReviewStatus, correct_labels
from track_transfer.labeling.predicted_labels import select_labels
from track_transfer.labeling.thresholds import OperatingPoints
from track_transfer.parallel import parallel_map
from track_transfer.pipeline.image_catalog import read_catalog
from track_transfer.pipeline.results import RunResults
from track_transfer.pipeline.run_directory import RunDirectory
from track_transfer.pipeline.transfer_stage import read_transferred_labels
from track_transfer.structures.boxes import Detections, Size, get_size, pairwise_class_iou
from track_transfer.structures.image_labels import ImageLabels, Instances, LabelSource
from track_transfer.structures.sizes import limit_long_side
from track_transfer.training.distillation_crops import LabeledImage
from track_transfer.utils.cache import Cache
from track_transfer.utils.sampling import sample_evenly
from track_transfer.utils.skipped_inputs import skip_logger

# The teacher takes seconds an image on a CPU, so it sees few. Frames count among the unlabeled images.
MAX_FRAMES, MAX_UNLABELED_IMAGES = 32, 96
# The smaller of the two is requested. Large groups can double it.
HELD_OUT_FRACTION, HELD_OUT_COUNT = 0.08, 32
# Of the transfer stage.
FIRST_VERSION_WITH_LABELS = 2


@dataclass(frozen=True)
class SourceImage:
    """An image or a frame. `labels` are the run's, before the user's corrections, or None if it has none."""

    name: str
    path: Path
    digest: str
    size: Size
    read_pixels: Callable[[int], np.ndarray]
    group: str | None = None
    labels: ImageLabels | None = None
    review_status: ReviewStatus = field(default_factory=ReviewStatus)


@dataclass(frozen=True)
class Teacher:
    """`key` identifies the detector in the keys of `cache`."""

    detector: Detector
    key: str
    cache: Cache

    def label_images(self, images: Sequence[SourceImage]) -> list[ImageLabels]:
        """Boxes that reach their class's threshold are labels, and those that come close are ignore regions."""
        thresholds = torch.tensor(self.detector.score_thresholds)
        points = OperatingPoints(thresholds, torch.ones_like(thresholds))
        detections = [
            points.calibrate(predicted) for predicted in parallel_map(self._detect, images, "Running the teacher")
        ]
        tags = [ImageLabels.from_tags(image.size, None, len(thresholds)) for image in images]
        return select_labels(tags, detections, LabelSource.DETECTOR) if images else []

    def _detect(self, image: SourceImage) -> Detections:
        def compute() -> dict[str, torch.Tensor]:
            pixels = image.read_pixels(self.detector.image_side)
            predicted = self.detector([pixels])[0].rescale(get_size(pixels), image.size)
            return {"boxes": predicted.boxes, "classes": predicted.classes, "scores": predicted.scores}

        stored = self.cache.get_entry("teacher detections", self.key, image.digest).get_or_compute(compute)
        return Detections(stored["boxes"], stored["classes"], stored["scores"])


def list_run_images(run: RunDirectory, results: RunResults) -> list[SourceImage]:
    """Without those that changed since the run. A doubtful object that got no label is an ignore region."""
    groups, doubtful_boxes = read_catalog(run).get_groups(), _read_doubtful_boxes(run, results)
    classes, detections = results.boxes.classes, {image.name: image.detections for image in results.boxes.images}
    statuses, images = results.corrections.resolve_review_statuses(results.images, classes), []
    for record in (record for record in results.images if record.name not in results.changed):
        boxes, status = detections.get(record.name, Detections()), statuses.get(record.name, ReviewStatus())
        labels = None
        # As in an export, an untagged image in which the model found nothing is too uncertain to be a negative.
        if not record.is_untagged or len(boxes) or len(status.settled) == len(classes):
            labels = ImageLabels.from_tags(record.size, {*record.tags, *boxes.classes.tolist()}, len(classes))
            instances = Instances.from_detections(boxes, LabelSource.DETECTOR)
            labels = labels.with_instances(replace(instances, weights=boxes.scores))
            doubtful = doubtful_boxes.get(record.name, Detections())
            is_labeled = pairwise_class_iou(doubtful, boxes) > SAME_OBJECT_IOU
            labels = replace(labels, ignore_regions=doubtful[~is_labeled.any(1)])
        identity, read_pixels = (record.name, record.path, record.digest), partial(_read_file_pixels, record.path)
        images.append(SourceImage(*identity, record.size, read_pixels, groups.get(record.name), labels, status))
    return images


def sample_video_frames(videos: Sequence[Video], long_side: int) -> Iterator[SourceImage]:
    """At most `MAX_FRAMES`, spread over the videos, and reduced to `long_side`."""
    videos = sample_evenly(videos, MAX_FRAMES)
    for video in videos:
        try:
            yield from _sample_frames(video, MAX_FRAMES // len(videos), long_side)
        except UnreadableFileError as error:
            skip_logger.warning("Skipping %s", error)


def split_images(images: Sequence[SourceImage], seed: int) -> tuple[list[SourceImage], list[SourceImage]]:
    """Those to train on, and those held out. Near-duplicates, bursts and the frames of a video stay on one side."""

    def fingerprint(image: SourceImage) -> ImageFingerprint:
        return compute_fingerprint(image.name, image.path, image.read_pixels(THUMBNAIL_SIDE), image.group)

    fingerprints = parallel_map(fingerprint, images, "Reading images")
    boxed = {image.name for image in images if len(image.review_status.checked)}
    if 0 < len(boxed) < len(images) / 2:  # While the user's boxes are few, all are trained on.
        reserved = {name for group in group_images(fingerprints) if not boxed.isdisjoint(group) for name in group}
        fingerprints = [row for row in fingerprints if row.name not in reserved]
    names = select_validation_images(fingerprints, min(HELD_OUT_FRACTION, HELD_OUT_COUNT / len(images)), seed)
    return [row for row in images if row.name not in names], [row for row in images if row.name in names]


def label_training_images(images: Sequence[SourceImage], teacher: Teacher) -> list[LabeledImage]:
    """With the user's corrections. The teacher labels all corrected images without labels, and a sample of the rest."""
    unlabeled = [image for image in images if image.labels is None and not len(image.review_status.checked)]
    unlabeled = sample_evenly(unlabeled, MAX_UNLABELED_IMAGES)
    unlabeled += [image for image in images if image.labels is None and len(image.review_status.checked)]
    pairs = [(image, image.labels) for image in images if image.labels is not None]
    pairs += zip(unlabeled, teacher.label_images(unlabeled), strict=True)
    return [
        LabeledImage(source.digest, correct_labels(labels, source.review_status), source.read_pixels)
        for source, labels in pairs
    ]


def label_held_out_images(images: Sequence[SourceImage], teacher: Teacher) -> list[LabeledImage]:
    """With the teacher's own detections, whatever the tags and the corrections say."""
    pairs = zip(images, teacher.label_images(images), strict=True)
    return [LabeledImage(image.digest, labels, image.read_pixels) for image, labels in pairs]


def _read_doubtful_boxes(run: RunDirectory, results: RunResults) -> dict[str, Detections]:
    """The transfer stage's boxes and ignore regions, by image name. Tags alone and format 1 store none."""
    if not run.is_current("transfer") or run.record.stages["transfer"].version < FIRST_VERSION_WITH_LABELS:
        return {}
    return {
        image.name: Detections.join([labels.instances.to_detections(), labels.ignore_regions])
        for image, labels in zip(results.images, read_transferred_labels(run), strict=False)
    }


def _read_file_pixels(path: Path, long_side: int) -> np.ndarray:
    return read_image(path, long_side).pixels


def _sample_frames(video: Video, count: int, long_side: int) -> Iterator[SourceImage]:
    frame_count = extent[0] if (extent := read_extent(video)) else sum(1 for _ in read_frames(video))
    indices = sample_evenly(range(frame_count), count)
    for frame in takewhile(lambda frame: frame.index <= indices[-1], read_frames(video)):
        if frame.index in indices:
            pixels = frame.read_pixels(limit_long_side(frame.size, long_side))
            name, digest = f"{video.name}/{frame.index:06}", hashlib.sha256(pixels.tobytes()).hexdigest()
            yield SourceImage(name, video.path, digest, frame.size, partial(_get_held_pixels, pixels), video.name)


def _get_held_pixels(pixels: np.ndarray, long_side: int) -> np.ndarray:
    return pixels
