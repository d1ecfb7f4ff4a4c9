"""Writing boxes and their images as a dataset that other tools can train on or review."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from track_transfer.datasets.coco import AnnotationSet, ImageDetections
from track_transfer.datasets.export_layouts import LAYOUTS, trace_polygons
from track_transfer.datasets.export_readme import format_readme
from track_transfer.datasets.image_writer import can_copy_losslessly, copy_without_metadata, write_jpeg
from track_transfer.datasets.images import read_image
from track_transfer.datasets.names import make_unique_stems
from track_transfer.datasets.output_directory import replace_directory_contents
from track_transfer.datasets.splits import ImageFingerprint, compute_fingerprint, select_validation_images
from track_transfer.errors import InputProblemsError, TrackTransferError, UnreadableFileError
from track_transfer.structures.boxes import Detections, box_area, clip_boxes
from track_transfer.utils.files import write_text
from track_transfer.utils.skipped_inputs import skip_logger

logger = logging.getLogger(__name__)

# By image name and then by box: a boolean mask of any resolution that spans the box, or None if it is unknown.
Masks = Mapping[str, Sequence[np.ndarray | None]]

PREVIEW_SIDE = 128
JPEG_QUALITY = 95


@dataclass(frozen=True)
class ExportSummary:
    """How many images, boxes and masks were written, and which images were not: too uncertain, or unreadable."""

    train: int
    val: int
    boxes: int
    left_out: tuple[str, ...]
    masks: int = 0


@dataclass(frozen=True)
class Provenance:
    """Where the boxes come from: `settings` and per-class `ratings` for the README, and `input_files` to protect."""

    settings: Mapping[str, object] = field(default_factory=dict)
    ratings: Mapping[str, str] = field(default_factory=dict)
    input_files: Sequence[Path] = ()


@dataclass(frozen=True)
class _StagedImage:
    """`image` has the exported file name, and `fingerprint` the source's. `polygons` has an entry for each box."""

    image: ImageDetections
    polygons: list[list[np.ndarray]]
    fingerprint: ImageFingerprint


def export_boxes(
    annotation_set: AnnotationSet,
    images_root: Path,
    out: Path,
    format: str,
    min_score: float = 0.0,
    val_fraction: float = 0.0,
    seed: int = 0,
    *,
    masks: Masks | None = None,
    groups: Mapping[str, str] | None = None,
    provenance: Provenance | None = None,
) -> ExportSummary:
    """Write a self-contained dataset to `out`, which must be new, empty or an earlier export.

    `groups` maps image names to a key, such as a patient or a site. Images with one key share a split.
    """
    _validate_arguments(annotation_set, format, min_score, val_fraction, masks is not None)
    layout, provenance = LAYOUTS[format], provenance or Provenance()
    names = [image.name for image in annotation_set.images]
    stems, inputs = make_unique_stems(names), [*(images_root / name for name in names), *provenance.input_files]
    settings = {"format": format, "min_score": min_score, "val_fraction": val_fraction, "seed": seed}

    def stage_image(image: ImageDetections, directory: Path) -> _StagedImage | None:
        clipped = image.detections.with_boxes(clip_boxes(image.detections.boxes, image.size))
        is_kept = (clipped.scores >= min_score) & (box_area(clipped.boxes) > 0)
        if set(clipped.classes[is_kept].tolist()) != set(clipped.classes.tolist()):
            return None  # The image would train the objects of the dropped class as background.
        source = images_root / image.name
        try:
            name, pixels = _copy_upright(source, image, directory / stems[image.name], layout.suffixes)
        except UnreadableFileError as error:
            skip_logger.warning("Skipping %s", error)
            return None
        polygons = _trace_masks(image, (masks or {}).get(image.name))
        return _StagedImage(
            replace(image, name=name, detections=clipped[is_kept]),
            [polygons[index] for index in is_kept.nonzero()[:, 0].tolist()],
            compute_fingerprint(image.name, source, pixels, (groups or {}).get(image.name)),
        )

    try:
        with replace_directory_contents(out, layout.index_files, False, command="export", inputs=inputs) as staging:
            directories = {split: staging / layout.image_directory.format(split=split) for split in ("train", "val")}
            for directory in directories.values():
                directory.mkdir(parents=True, exist_ok=True)
            candidates = (stage_image(image, directories["train"]) for image in annotation_set.images)
            staged = {entry.fingerprint.name: entry for entry in candidates if entry}
            validation = select_validation_images([entry.fingerprint for entry in staged.values()], val_fraction, seed)
            train = tuple(entry.image for name, entry in staged.items() if name not in validation)
            val = tuple(entry.image for name, entry in staged.items() if name in validation)
            if not any(len(image.detections) for image in train):
                raise TrackTransferError(
                    f"No image is left to train on: {len(val)} went to the validation split, and "
                    f"{len(names) - len(staged)} were unreadable or had no box scoring {min_score} for one of their "
                    "classes."
                )
            for image in val:
                (directories["train"] / image.name).rename(directories["val"] / image.name)
            splits = {"train": replace(annotation_set, images=train)}
            splits |= {"val": replace(annotation_set, images=val)} if val else {}
            mask_count = sum(bool(parts) for entry in staged.values() for parts in entry.polygons)
            polygons = {entry.image.name: entry.polygons for entry in staged.values()} if mask_count else {}
            layout.write(staging, splits, polygons)
            readme = format_readme(splits, layout, {**settings, **provenance.settings}, provenance.ratings, mask_count)
            write_text(staging / "README.md", readme)
    except OSError as error:
        raise TrackTransferError(f"{out}: cannot write the export ({error.strerror})") from error
    exported = Detections.join([image.detections for image in (*train, *val)])
    _warn_about_missing_classes(annotation_set, exported)
    if masks is not None and mask_count < len(exported):
        fallback = "are rectangular outlines" if format == "yolo" and mask_count else "are written as boxes only"
        logger.warning(
            "%d of %d boxes have no known mask, and %s.", len(exported) - mask_count, len(exported), fallback
        )
    left_out = tuple(name for name in names if name not in staged)
    return ExportSummary(len(train), len(val), len(exported), left_out, mask_count)


def _validate_arguments(
    annotation_set: AnnotationSet, format: str, min_score: float, val_fraction: float, has_masks: bool
) -> None:
    problems = [
        f"'{image.name}' lies outside the images directory"
        for image in annotation_set.images
        if Path(image.name).anchor or ".." in Path(image.name).parts
    ]
    if format not in LAYOUTS:
        problems.append(f"Unknown format '{format}'. Choose from: {', '.join(LAYOUTS)}.")
    elif has_masks and not LAYOUTS[format].supports_masks:
        problems.append(f"The {format} format cannot hold masks. Choose coco or yolo.")
    if not 0 <= min_score <= 1:
        problems.append(f"min_score must be from 0 to 1; got {min_score}.")
    if not 0 <= val_fraction < 1:
        problems.append(f"val_fraction must be at least 0 and less than 1; got {val_fraction}.")
    if problems:
        raise InputProblemsError(problems)


def _warn_about_missing_classes(annotation_set: AnnotationSet, exported: Detections) -> None:
    all_detections = Detections.join([image.detections for image in annotation_set.images])
    if missing := sorted({*all_detections.classes.tolist()} - {*exported.classes.tolist()}):
        logger.warning(
            "No box of these classes is exported: %s", ", ".join(annotation_set.classes[index] for index in missing)
        )


def _trace_masks(image: ImageDetections, masks: Sequence[np.ndarray | None] | None) -> list[list[np.ndarray]]:
    boxes = image.detections.boxes.double().numpy()
    return [
        [] if mask is None else [points.clip(0, image.size) for points in trace_polygons(mask, box)]
        for mask, box in zip([None] * len(boxes) if masks is None else masks, boxes, strict=True)
    ]


def _copy_upright(
    source: Path, image: ImageDetections, target: Path, suffixes: Sequence[str]
) -> tuple[str, np.ndarray]:
    """Copy the file if all decoders give the same pixels, or else encode a JPEG. Returns its name and pixels."""
    suffix = source.suffix.lower().replace(".jpeg", ".jpg")
    is_lossless = suffix in suffixes and can_copy_losslessly(source)
    decoded = read_image(source, long_side=PREVIEW_SIDE if is_lossless else None)
    if decoded.size != image.size:
        raise UnreadableFileError(f"{source}: its size has changed since its boxes were found")
    target = target.with_suffix(suffix if is_lossless else ".jpg")
    if is_lossless:
        copy_without_metadata(source, target)
    else:
        write_jpeg(target, decoded.pixels, source, JPEG_QUALITY)
    return target.name, decoded.pixels
