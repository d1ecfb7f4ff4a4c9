"""A directory of images with its tags, its boxes, or both, as one table with one list of classes."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import torch

from track_transfer.datasets.box_files import read_box_classes, read_boxes
from track_transfer.datasets.coco import AnnotationSet
from track_transfer.datasets.formats import read_dataset
from track_transfer.datasets.images import read_image_size
from track_transfer.datasets.names import format_examples, format_suggestion, match_class
from track_transfer.datasets.tag_options import TagOptions
from track_transfer.datasets.tags import TagTable, list_untagged_images, read_tags, select_classes
from track_transfer.errors import InputProblemsError, UnreadableFileError
from track_transfer.structures.boxes import Size


def read_image_tags(
    images: Path,
    tags: Path | None,
    boxes: Path | None,
    options: TagOptions,
    selected_classes: Sequence[str] = (),
    known_classes: Sequence[str] = (),
    excluded_directories: Sequence[Path] = (),
) -> TagTable:
    """`read_tags`, with the unlisted images as untagged ones.

    Where `boxes` or `known_classes` supply the classes, tags are optional and the table may have no classes.
    """
    has_classes = bool(boxes or known_classes)
    if has_classes and not tags:
        table = list_untagged_images(images, excluded_directories)
        if not _has_tags_in_layout(table, boxes, known_classes, options):
            return replace(table, description="none")
    table = read_tags(images, tags, selected_classes, options, not has_classes, excluded_directories)
    # What a dataset does not list is usually its test split.
    unlisted = options.unlisted_images or ("skip" if table.is_dataset else "label")
    return table.with_unlisted_images() if unlisted == "label" else table


def add_boxes(
    table: TagTable, path: Path, is_partial: bool, selected_classes: Sequence[str]
) -> tuple[TagTable, AnnotationSet]:
    """The boxes at `path`, in classes of the table. A table without classes gets its classes and tags from them."""
    boxes = read_boxes(path, _read_sizes(table))
    if table.classes:
        return table, align_classes(boxes, path, table.classes, table.other_classes)
    problems, boxed_classes = list[str](), _list_boxed_classes(boxes)
    kept = select_classes(boxed_classes, selected_classes, problems) if selected_classes else boxed_classes
    if problems or not kept:
        raise InputProblemsError(problems or [f"{path}: holds no boxes, and no image has a tag"])
    classes, other_classes = tuple(sorted(kept)), tuple(name for name in boxed_classes if name not in kept)
    boxes = align_classes(boxes, path, classes, other_classes)
    labels = {
        image.name: frozenset(boxes.classes[index] for index in image.detections.classes.tolist())
        for image in boxes.images
    }
    # Tags also state which classes are absent, which partial boxes do not.
    labels = {name: tags for name, tags in labels.items() if not is_partial or len(tags) == len(classes)}
    images = tuple(replace(image, labels=labels.get(image.name, image.labels)) for image in table.images)
    return replace(table, classes=classes, other_classes=other_classes, images=images), boxes


def align_classes(
    boxes: AnnotationSet, path: Path, classes: Sequence[str], ignored_classes: Sequence[str] = ()
) -> AnnotationSet:
    """Keep the classes of `boxes` that are among `classes`, spelled as there. Only ignored ones may lose boxes."""
    known = [*classes, *ignored_classes]
    if unknown := [name for name in _list_boxed_classes(boxes) if match_class(name, known) is None]:
        hint = format_suggestion(unknown[0], known) or f" The classes are: {format_examples(classes)}."
        raise InputProblemsError(
            [f"{path}: has boxes of {format_examples(unknown)}, but no image is tagged with that class.{hint}"]
        )
    spellings = [match_class(name, known) for name in boxes.classes]
    kept = tuple(name for name in classes if name in spellings)
    indices = torch.tensor([kept.index(name) if name in kept else -1 for name in spellings], dtype=torch.long)
    renumbered = [replace(image.detections, classes=indices[image.detections.classes]) for image in boxes.images]
    images = (
        replace(image, detections=detections[detections.classes >= 0])
        for image, detections in zip(boxes.images, renumbered, strict=True)
    )
    return replace(boxes, classes=kept, images=tuple(images))


def _has_tags_in_layout(table: TagTable, boxes: Path | None, known_classes: Sequence[str], options: TagOptions) -> bool:
    """Directories such as `day 1` are not classes: that takes `class_depth`, or one that is named after a class."""
    holds_boxes = boxes is not None and boxes.is_relative_to(table.root)
    if options.class_depth or (not holds_boxes and read_dataset(table.root, table.root, require_boxes=False)):
        return True
    classes = [*known_classes, *(read_box_classes(boxes) if boxes else ())]
    directories = {part for image in table.images for part in image.name.split("/")[:-1]}
    return any(match_class(directory, classes) for directory in directories)


def _list_boxed_classes(boxes: AnnotationSet) -> list[str]:
    indices = {index for image in boxes.images for index in image.detections.classes.tolist()}
    return [boxes.classes[index] for index in sorted(indices)]


def _read_sizes(table: TagTable) -> dict[str, Size]:
    sizes = {}
    for image in table.images:
        with suppress(UnreadableFileError):  # It is reported when the images are loaded.
            sizes[image.name] = read_image_size(table.get_path(image.name))
    return sizes
