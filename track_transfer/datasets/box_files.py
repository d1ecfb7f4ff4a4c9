"""The user's own boxes, from a COCO, YOLO or VOC dataset, matched to the images of a run."""

from collections.abc import Mapping
from pathlib import Path, PurePosixPath

import torch

from track_transfer.datasets.annotations import AnnotatedImage, RawAnnotationSet
from track_transfer.datasets.coco import AnnotationSet, ImageDetections
from track_transfer.datasets.coco_reader import read_coco_annotations
from track_transfer.datasets.formats import find_coco_files, read_dataset
from track_transfer.datasets.images import IMAGE_SUFFIXES
from track_transfer.datasets.names import NameIndex, has_suffix, make_unique_stems, match_listed_names, normalize_name
from track_transfer.errors import InputProblemsError
from track_transfer.structures.boxes import Detections, Size, box_area, clip_boxes, rescale_boxes
from track_transfer.structures.sizes import has_same_aspect_ratio
from track_transfer.utils.skipped_inputs import skip_logger


def read_boxes(path: Path, image_names_and_sizes: Mapping[str, Size]) -> AnnotationSet:
    """The given images that the dataset at `path` lists, in the given order, with boxes in their own pixels.

    A listed image without boxes is kept: it shows no object. Listed images that are not given are skipped.
    """
    datasets = _read_datasets(path)
    classes = tuple(dict.fromkeys(name for dataset in datasets for name in dataset.classes))
    matcher, problems, detections = _ImageMatcher(list(image_names_and_sizes)), list[str](), {}
    entries = (
        (image.source, image.name, (image, raw_set.relative)) for raw_set in datasets for image in raw_set.images
    )
    matched = match_listed_names(path, entries, matcher.find_images, "images", problems)
    for name, (image, is_relative) in matched.items():
        try:
            detections[name] = _convert_boxes(image, image_names_and_sizes[name], classes, is_relative)
        except ValueError as error:
            problems.append(f"{image.source}: '{image.name}' {error}")
    if problems:
        raise InputProblemsError(problems)
    images = (
        ImageDetections(name, size, detections[name])
        for name, size in image_names_and_sizes.items()
        if name in detections
    )
    return AnnotationSet(classes, tuple(images), checked=True)


def read_box_classes(path: Path) -> list[str]:
    """The classes that the dataset at `path` declares."""
    return list(dict.fromkeys(name for dataset in _read_datasets(path) for name in dataset.classes))


def _read_datasets(path: Path) -> list[RawAnnotationSet]:
    """An export in COCO format has a file for each split."""
    if len(coco_files := find_coco_files(path)) > 1:
        return [read_coco_annotations(file) for file in coco_files]
    if (dataset := read_dataset(path)) is None:
        raise InputProblemsError([f"{path}: not a COCO JSON file, or a VOC or YOLO dataset"])
    return [dataset]


class _ImageMatcher:
    """Matches a listed name with the images' own names, and with the names that an export gives them."""

    def __init__(self, names: list[str]) -> None:
        self._index = NameIndex(names)
        self._names_by_stem = {stem: name for name, stem in make_unique_stems(names).items()}
        self._stem_index = NameIndex(f"{stem}.jpg" for stem in self._names_by_stem)

    def find_images(self, listed_name: str) -> list[str]:
        """Empty if `listed_name` is unknown, and several names if it is ambiguous."""
        direct = self._index.resolve_path(listed_name)
        stem = _remove_image_suffix(listed_name.replace("\\", "/"))
        # An export may also have changed the suffix.
        exported = self._stem_index.resolve_path(stem) or self._stem_index.resolve_path(f"{stem}.jpg")
        flattened = [self._names_by_stem[PurePosixPath(name).stem] for name in exported]
        for names in (direct, flattened):  # A match of an image's whole path outranks one of its file name alone.
            whole_paths = [f"/{normalize_name(_remove_image_suffix(name))}" for name in names]
            if len(names) == 1 and f"/{normalize_name(stem)}".endswith(whole_paths[0]):
                return names
        return list(dict.fromkeys(direct + flattened))


def _remove_image_suffix(name: str) -> str:
    return name.rpartition(".")[0] if has_suffix(name, IMAGE_SUFFIXES) else name


def _convert_boxes(image: AnnotatedImage, size: Size, classes: tuple[str, ...], is_relative: bool) -> Detections:
    """The boxes in pixels of an image of `size`. Raises ValueError if they cannot belong to such an image."""
    if image.size and not has_same_aspect_ratio(image.size, size):
        raise ValueError(
            f"is {image.size[0]} x {image.size[1]} in the annotations, but the upright image is {size[0]} x {size[1]}. "
            "Was it cropped, stretched, or annotated without its EXIF rotation?"
        )
    # A crowd's box is not one object.
    annotations = [entry for entry in image.annotations if not entry.crowd]
    boxes = torch.tensor([entry.box for entry in annotations], dtype=torch.float32).reshape(-1, 4)
    if not is_relative and len(boxes) and boxes.max() <= 1:
        raise ValueError("has boxes that look like fractions of its size; they must be in pixels")
    clipped = clip_boxes(rescale_boxes(boxes, (1, 1) if is_relative else image.size or size, size), size)
    is_kept = box_area(clipped) > 0
    if not (is_kept | (boxes[:, 2:] == boxes[:, :2]).any(1)).all():  # A stray click leaves a box of no area.
        raise ValueError(f"has a box that is inverted or lies outside its {size[0]} x {size[1]} pixels")
    if skipped_count := len(image.annotations) - int(is_kept.sum()):
        skip_logger.warning("%s: skipping %d boxes that mark a crowd or have no area", image.source, skipped_count)
    class_indices = torch.tensor([classes.index(entry.class_name) for entry in annotations], dtype=torch.long)
    return Detections(clipped, class_indices, torch.tensor([entry.score for entry in annotations]))[is_kept]
