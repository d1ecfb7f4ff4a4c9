"""The commands that make and apply detectors."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from track_transfer.config import Overrides
from track_transfer.datasets.coco import AnnotationSet, ImageDetections
from track_transfer.datasets.images import DecodedImage, read_image
from track_transfer.detectors.detector import Detector
from track_transfer.errors import TrackTransferError, UnreadableFileError
from track_transfer.parallel import parallel_batches
from track_transfer.parallel.distributed import run_on_rank
from track_transfer.pipeline.custom_sources import CustomSource
from track_transfer.pipeline.detector_files import read_detector
from track_transfer.pipeline.image_list import get_tag_names, read_image_list
from track_transfer.pipeline.input_sources import read_run_images
from track_transfer.pipeline.loaded_detector import LoadedDetector
from track_transfer.pipeline.run_directory import DETECTOR_DIRECTORY, RunDirectory
from track_transfer.pipeline.run_inputs import CustomInputs
from track_transfer.pipeline.run_record import RECORD_FILE, read_run_record
from track_transfer.pipeline.train_stage import run_train_stage
from track_transfer.pipeline.workspace import AnyPath, Recipe, resume_run
from track_transfer.structures.boxes import get_size
from track_transfer.structures.summary import Summary
from track_transfer.utils.skipped_inputs import skip_logger

logger = logging.getLogger(__name__)


def train(
    run: AnyPath,
    videos: AnyPath | None = None,
    *,
    boxes: AnyPath | None = None,
    partial_boxes: bool | None = None,
    tracks: AnyPath | None = None,
    proposals: AnyPath | None = None,
    sources: Sequence[CustomSource] | None = None,
    config: Recipe | None = None,
    settings: Overrides = (),
    device: str | None = None,
    cache: AnyPath | None = None,
    cluster: str | None = None,
) -> Summary:
    """Train a detector, after any earlier stage that is not up to date: writes `detector/` and `refined_gt.json`."""
    custom = CustomInputs(tracks, proposals, sources)

    def run_stages() -> Summary:
        with resume_run(
            run, videos, config, settings, device, cache, cluster, boxes, partial_boxes, custom
        ) as workspace:
            return run_train_stage(workspace)

    return run_on_rank(run_stages, device)


def detect_in_images(model: Detector, root: Path, names: Sequence[str], min_score: float) -> AnnotationSet:
    """Unreadable images are logged and skipped."""

    def detect_batch(batch: Sequence[str]) -> list[ImageDetections | None]:
        images = {}
        for name in batch:
            try:
                images[name] = read_image(root / name, model.image_side)
            except UnreadableFileError as error:
                skip_logger.warning("Skipping %s", error)
        results = {image.name: image for image in _detect_batch(model, images, min_score)}
        return [results.get(name) for name in batch]

    detected_images = parallel_batches(detect_batch, names, model.batch_size, "Detecting")
    return AnnotationSet(model.classes, tuple(filter(None, detected_images)))


def _detect_batch(model: Detector, images: Mapping[str, DecodedImage], min_score: float) -> Iterator[ImageDetections]:
    results = model([image.pixels for image in images.values()], min_score)
    for (name, image), detections in zip(images.items(), results, strict=True):
        yield ImageDetections(name, image.size, detections.rescale(get_size(image.pixels), image.size))


def load_detector(directory: AnyPath, device: str | None = None) -> LoadedDetector:
    """The detector of a run or a detector directory. Call it on a path, a PIL image or an RGB array, or on many."""
    return LoadedDetector(open_detector(directory, device))


def open_detector(directory: AnyPath, device: str | None = None) -> Detector:
    """Of a run or a detector directory. Warns if a run's detector is outdated."""
    directory = Path(directory)
    if not (directory / RECORD_FILE).is_file():
        return read_detector(directory, device)
    detector = read_detector(directory / DETECTOR_DIRECTORY, device)
    try:
        if newer := _find_newer_input(RunDirectory(directory, read_run_record(directory)), detector.classes):
            logger.warning("The detector in %s is older than the run's %s. `tt train` updates it.", directory, newer)
    except (TrackTransferError, OSError) as error:  # The detector itself needs neither the record nor the inputs.
        logger.warning("Cannot check whether the detector is up to date: %s", str(error).splitlines()[0])
    return detector


def _find_newer_input(run: RunDirectory, classes: Sequence[str]) -> str | None:
    """The name of an input that has changed since the detector, with these `classes`, was trained."""
    if not run.is_current("train"):
        return "labels"
    record = run.record.stages["train"]
    if record.corrections_key not in (None, run.corrections.key):
        return "corrections"
    images = read_image_list(run.directory, run.record.images)
    skipped = set(record.summary.get("skipped", ()))
    current = {image.name: image.labels for image in read_run_images(run.record)[0].images if image.name not in skipped}
    trained = {image.name: get_tag_names(image, classes) for image in images}
    is_changed = any(current.get(name) != trained.get(name) for name in current.keys() | trained.keys())
    return "tags" if is_changed else None
