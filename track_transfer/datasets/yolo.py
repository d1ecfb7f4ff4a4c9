"""YOLO datasets: a list of class names, and for each image a text file of boxes in fractions of its size."""

import math
import os
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from track_transfer.datasets.annotations import AnnotatedImage, Annotation, RawAnnotationSet
from track_transfer.datasets.images import find_images
from track_transfer.datasets.names import list_files, natural_sort_key, normalize_name
from track_transfer.datasets.text_files import iter_numbered_lines
from track_transfer.datasets.yolo_config import YoloConfig, read_yolo_config
from track_transfer.errors import InputProblemsError
from track_transfer.utils.skipped_inputs import skip_logger

if TYPE_CHECKING:  # Scoring does not import torch.
    from track_transfer.datasets.coco import ImageDetections


IMAGE_DIRECTORY_NAMES = {"images", "jpegimages"}
LABEL_DIRECTORY_NAMES = {"labels", "obj_train_data", "obj_valid_data"}


def read_yolo(class_list: Path, directory: Path | None = None) -> RawAnnotationSet:
    """The dataset's images in `directory`, by default all of them. One with no label file shows no object."""
    config = read_yolo_config(class_list)
    if directory is None:
        listed = [path for paths in config.splits.values() for path in paths]
        root = Path(os.path.commonpath([config.root, *listed]))
        paths = {*listed, *(config.root / name for name in find_images(config.root))}
    else:
        root = Path(os.path.normpath(directory.absolute()))
        paths = {root / name for name in find_images(directory)}
    locator = _LabelLocator(class_list.absolute().parent, config.root)
    label_files = _select_images({path: locator.find_label_file(path) for path in paths}, root, config)
    named = {path.relative_to(root).as_posix(): label_file for path, label_file in label_files.items()}
    if directory is None and not any(named.values()):
        named = _list_label_files(root) or named
    if named and not any(named.values()):
        raise InputProblemsError(
            [f"{class_list}: no image in {root} has a label file, beside it or in a 'labels' directory"]
        )

    images, problems, polygons = [], [], []
    for name in sorted(named, key=natural_sort_key):
        label_file, annotations = named[name], []
        for number, line in iter_numbered_lines(label_file) if label_file else ():
            try:
                index, *values = _parse_numbers(line)
                annotations.append(_parse_annotation(index, values, config))
                if len(values) > 5 and config.keypoint_value_count is None:
                    polygons.append((len(values), *_compare_with_keypoints(values)))
            except ValueError as error:
                problems.append(f"{label_file}, line {number}: {error}")
        images.append(AnnotatedImage(name, str(label_file or root / name), None, annotations))
    if polygons:
        lengths, points_inside, size_outside = zip(*polygons, strict=True)
        if len(set(lengths)) == 1 and all(points_inside) and any(size_outside):
            problems.append(f"{class_list}: the labels look like boxes with keypoints. Add 'kpt_shape' to data.yaml.")
    if problems:
        raise InputProblemsError(problems)
    return RawAnnotationSet(tuple(dict.fromkeys(config.classes.values())), images, relative=True)


def to_yolo(image: ImageDetections) -> str:
    boxes = image.detections.rescale(image.size, (1, 1)).boxes
    centers, sizes = (boxes[:, :2] + boxes[:, 2:]) / 2, boxes[:, 2:] - boxes[:, :2]
    rows = zip(image.detections.classes.tolist(), centers.tolist(), sizes.tolist(), strict=True)
    return "".join(f"{index} {x:.6f} {y:.6f} {width:.6f} {height:.6f}\n" for index, (x, y), (width, height) in rows)


class _LabelLocator:
    """Finds label files in any letter case, listing each directory once."""

    def __init__(self, class_list_directory: Path, root: Path) -> None:
        self._class_list_directory, self._root = class_list_directory, root
        self._listings: dict[Path, dict[str, Path]] = {}
        self._label_directories: dict[Path, list[Path]] = {}

    def find_label_file(self, image: Path) -> Path | None:
        if image.parent not in self._label_directories:
            self._label_directories[image.parent] = [*filter(None, self._iter_label_directories(image.parent))]
        files = (self._find_path(directory, f"{image.stem}.txt") for directory in self._label_directories[image.parent])
        return next(filter(None, files), None)

    def _iter_label_directories(self, directory: Path) -> Iterator[Path | None]:
        """Best first. The standard is the path in which the last `images` reads `labels`."""
        ancestors = [directory, *directory.parents]
        if images := next((path for path in ancestors if path.name.lower() in IMAGE_DIRECTORY_NAMES), None):
            yield self._find_path(images.parent, "labels", *directory.relative_to(images).parts)
        yield directory
        yield self._find_path(directory, "labels")
        if directory.is_relative_to(self._root):
            parts = directory.relative_to(self._root).parts
            yield self._find_path(self._root, "labels", *parts) if parts else None
            # The image directory has another name, or a tool has put all label files in one directory.
            yield self._find_path(self._root, "labels", *parts[1:]) if parts and not images else None
        else:
            yield self._find_path(self._root, "labels", directory.name) or self._find_path(self._root, "labels")
            yield self._class_list_directory

    def _find_path(self, directory: Path, *parts: str) -> Path | None:
        for part in parts:
            if directory not in self._listings:
                self._listings[directory] = {normalize_name(path.name): path for path in directory.glob("*")}
            if (child := self._listings[directory].get(normalize_name(part))) is None:
                return None
            # On a case-sensitive file system, `a.txt` and `A.txt` can both exist.
            directory = exact if child.name != part and (exact := directory / part).exists() else child
        return directory


def _select_images(label_files: dict[Path, Path | None], root: Path, config: YoloConfig) -> dict[Path, Path | None]:
    """Drops the images that must not become negatives: plots that training left, and splits without labels."""
    paths_by_target = {path.resolve(): path for path in label_files} if config.splits else {}
    listed, unlabeled = set[Path](), set[Path]()
    for split, split_paths in config.splits.items():
        paths = {paths_by_target[target] for path in split_paths if (target := path.resolve()) in paths_by_target}
        if any(label_files[path] for path in paths):
            listed |= paths
        elif paths and any(label_files.values()):
            skip_logger.warning("Skipping the split '%s' of %s, which has no label files", split, config.root)
            unlabeled |= paths
    if not listed:
        in_images = {path for path in label_files if "images" in map(str.lower, path.relative_to(root).parts[:-1])}
        listed = (in_images or set(label_files)) - unlabeled
    return {path: label_file for path, label_file in label_files.items() if label_file or path in listed}


def _list_label_files(root: Path) -> dict[str, Path | None]:
    """For a dataset that was exported without its images: each label file, named without its suffix."""
    label_files: dict[str, Path | None] = {}
    for name in list_files(root, {".txt"}):
        *directories, file_name = name.split("/")
        kept = [directory for directory in directories if directory.lower() not in LABEL_DIRECTORY_NAMES]
        if kept != directories and file_name.lower() != "classes.txt":
            label_files["/".join([*kept, file_name[: -len(".txt")]])] = root / name
    return label_files


def _parse_numbers(line: str) -> list[float]:
    try:
        return [float(value) for value in line.split()]
    except ValueError:
        raise ValueError(f"expected numbers separated by spaces, with decimal points; got '{line[:60]}'") from None


def _parse_annotation(index: float, values: list[float], config: YoloConfig) -> Annotation:
    if index not in config.classes:
        raise ValueError(f"class {index:g} is not among the {len(config.classes)} names, which count from 0")
    if (keypoint_value_count := config.keypoint_value_count) and len(values) != 4:
        if len(values) - 4 - keypoint_value_count not in (0, 1):
            raise ValueError(f"expected a class, a box and the {keypoint_value_count} values of 'kpt_shape'")
        values = values[:4] + values[4 + keypoint_value_count :]
    score = 1.0
    if len(values) in (4, 5):
        x, y, width, height, score = (*values, 1.0)[:5]
        box = (x - width / 2, y - height / 2, x + width / 2, y + height / 2)
        if not 0 <= score <= 1:
            raise ValueError(f"the last value, {score:g}, is not a confidence. Give a rotated box as its four corners.")
    elif len(values) >= 6 and len(values) % 2 == 0:  # A polygon, or the corners of a rotated box.
        box = (min(values[::2]), min(values[1::2]), max(values[::2]), max(values[1::2]))
    else:
        raise ValueError("expected 'class x y width height', or a class and a polygon. Keypoints need 'kpt_shape'.")
    if not all(math.isfinite(value) and -1 <= value < 2 for value in box) or box[0] > box[2] or box[1] > box[3]:
        raise ValueError("coordinates must be fractions of the image's size, from 0 to 1")
    return Annotation(config.classes[int(index)], box, score)


def _compare_with_keypoints(values: list[float]) -> tuple[bool, bool]:
    """Taking the first four `values` as a box: whether the other points lie in it, and (width, height) does not.

    Both hold for most keypoint labels. In a polygon, the second vertex lies among the others.
    """
    x, y, width, height = values[:4]
    points = zip(values[2::2], values[3::2], strict=True)
    inside = [(px, py) == (0, 0) or (abs(px - x) <= 0.6 * width and abs(py - y) <= 0.6 * height) for px, py in points]
    return all(inside[1:]), not inside[0]
