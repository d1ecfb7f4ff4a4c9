"""The commands that use finished boxes and detectors."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

import torch

from track_transfer.datasets.coco import AnnotationSet, ImageDetections
from track_transfer.datasets.export import ExportSummary, export_boxes
from track_transfer.datasets.export_layouts import LAYOUTS
from track_transfer.detectors.detector import MIN_SCORE
from track_transfer.errors import TrackTransferError
from track_transfer.labeling.corrections import ReviewStatus, apply_corrections
from track_transfer.pipeline.detector_export import OnnxSummary, export_detector, list_input_paths
from track_transfer.pipeline.export_inputs import read_masks, read_provenance
from track_transfer.pipeline.image_catalog import read_catalog
from track_transfer.pipeline.ratings import warn_of_poor_ratings
from track_transfer.pipeline.results import RunResults, read_results
from track_transfer.pipeline.run_directory import open_run
from track_transfer.pipeline.run_inputs import reject_inputs_in_output, to_absolute_path
from track_transfer.pipeline.workspace import AnyPath
from track_transfer.structures.boxes import Size

logger = logging.getLogger(__name__)

# Below about this score, a transferred box is more often wrong than right.
MIN_LABEL_SCORE = 0.15


def export(
    run: AnyPath,
    format: str = "coco",
    *,
    out: AnyPath,
    min_score: float | None = None,
    val_fraction: float = 0.2,
    seed: int = 0,
    aspect: Size | None = None,
    masks: bool = False,
    int8: bool = False,
    images: AnyPath | None = None,
) -> ExportSummary | OnnxSummary:
    """Write the run's newest boxes, with its corrections, as a `coco`, `yolo` or `voc` dataset in the directory `out`.

    `masks` adds COCO segmentation or YOLO outlines.
    `onnx` writes the detector instead, in float32 or `int8`. It is fitted to the size of the typical `images`, which
    default to the run's, or to the ratio `aspect` of width and height.
    """
    if format == "onnx":
        floor = MIN_SCORE if min_score is None else min_score
        return export_detector(Path(run), Path(out), aspect, floor, int8, to_absolute_path(images))
    if format not in LAYOUTS:
        raise TrackTransferError(f"Unknown format '{format}'. Choose from: {', '.join(LAYOUTS)}, onnx.")
    if int8 or images:
        raise TrackTransferError(f"--int8 and --images apply only to --format onnx; got --format {format}.")
    with open_run(Path(run)) as run_directory:
        results = read_results(run_directory)
        catalog = read_catalog(run_directory)
        boxes, incomplete = _select_fully_annotated(results)
        known_masks, provenance = (
            read_masks(run_directory, results, boxes) if masks else None,
            read_provenance(run_directory, results),
        )
    reject_inputs_in_output(
        Path(out), [*list_input_paths(run_directory.record), *(image.path for image in results.images)]
    )
    logger.info("Exporting the %s boxes.", "refined" if results.stage == "train" else "transferred")
    _warn_of_rejected_videos(results)
    warn_of_poor_ratings(results.summary)
    floor = MIN_LABEL_SCORE if min_score is None else min_score
    boxes = catalog.annotate(_restore_class_ids(boxes, run_directory.record.class_names))
    with _link_images(results, has_batches=bool(run_directory.record.mounts)) as root:
        summary = export_boxes(
            boxes,
            root,
            Path(out),
            format,
            floor,
            val_fraction,
            seed,
            masks=known_masks,
            groups=catalog.get_groups(),
            provenance=provenance,
        )
    return replace(summary, left_out=(*incomplete, *summary.left_out))


def _restore_class_ids(boxes: AnnotationSet, class_names: Sequence[str]) -> AnnotationSet:
    """A class that the run no longer has stays in the list, with no boxes, so that the later ones keep their IDs."""
    classes = tuple(dict.fromkeys([*class_names, *boxes.classes]))
    indices = torch.tensor([classes.index(name) for name in boxes.classes])
    images = (
        replace(image, detections=replace(image.detections, classes=indices[image.detections.classes]))
        for image in boxes.images
    )
    return replace(boxes, classes=classes, images=tuple(images))


@contextmanager
def _link_images(results: RunResults, has_batches: bool) -> Iterator[Path]:
    """One directory in which every image lies under its name. Added batches need a temporary one, of links."""
    if not has_batches:
        yield results.root
        return
    with TemporaryDirectory() as directory:
        for image in results.images:
            (link := Path(directory, image.name)).parent.mkdir(parents=True, exist_ok=True)
            link.symlink_to(image.path)
        yield Path(directory)


def _select_fully_annotated(results: RunResults) -> tuple[AnnotationSet, list[str]]:
    """The images that can be trained on, and the names of the rest. A trainer takes all without a box as background."""
    review_statuses = results.corrections.resolve_review_statuses(results.images, results.boxes.classes)
    boxes, records = apply_corrections(results.boxes, review_statuses), {row.name: row for row in results.images}
    model_labeled = {image.name for image in results.boxes.images if len(image.detections)}

    def is_fully_annotated(image: ImageDetections) -> bool:
        record, status = records[image.name], review_statuses.get(image.name, ReviewStatus())
        # An untagged image in which the model found nothing is too uncertain to serve as a negative.
        is_labeled = image.name in model_labeled and len(image.detections) > 0
        if record.is_untagged and not is_labeled and len(status.settled) < len(boxes.classes):
            return False
        has_every_tag = set(status.tags(record.tags)) <= set(image.detections.classes.tolist())
        return has_every_tag and image.name not in results.changed

    kept = {image.name: image for image in boxes.images if is_fully_annotated(image)}
    left_out = [image.name for image in boxes.images if image.name not in kept]
    return replace(boxes, images=tuple(kept.values())), left_out


def _warn_of_rejected_videos(results: RunResults) -> None:
    used = {name for row in results.summary.classes for name in row.clips_used}
    if pending := [
        video.name for video in results.videos if video.name in used and results.corrections.is_video_rejected(video)
    ]:
        logger.warning(
            "These boxes still draw on videos that were rejected since (%s). `tt %s` renews them.",
            *(", ".join(pending), results.stage),
        )
