"""The annotation files of each export format."""

import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

import cv2
import numpy as np
import yaml

from track_transfer.datasets.coco import AnnotationSet, ImageDetections, write_coco
from track_transfer.datasets.voc import to_voc
from track_transfer.datasets.yolo import to_yolo
from track_transfer.utils.files import write_json, write_text

Splits = dict[str, AnnotationSet]
# By image name and then by box: its polygons, each K x 2 in pixels. A box whose mask is unknown has none.
Polygons = Mapping[str, Sequence[Sequence[np.ndarray]]]

CONTOUR_SIDE = 192


def trace_polygons(mask: np.ndarray, box_xyxy: np.ndarray) -> list[np.ndarray]:
    """The outer contours (each K x 2, in image pixels) of a boolean h x w `mask` that spans the box."""
    # Contours run through pixel centers, so a coarse mask is enlarged first.
    enlarged = cv2.resize(mask.astype(np.uint8) * 255, (CONTOUR_SIDE, CONTOUR_SIDE)) > 127
    contours, _ = cv2.findContours(enlarged.astype(np.uint8), cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)
    simplified = (cv2.approxPolyDP(contour, 1, closed=True).reshape(-1, 2) for contour in contours)
    scale = (box_xyxy[2:] - box_xyxy[:2]) / (CONTOUR_SIDE - 1)
    return [box_xyxy[:2] + points * scale for points in simplified if len(points) >= 3]


def _write_lines(path: Path, lines: Iterable[str]) -> None:
    write_text(path, "".join(f"{line}\n" for line in lines))


def _get_stem(image: ImageDetections) -> str:
    return PurePosixPath(image.name).stem


def _write_coco(directory: Path, splits: Splits, polygons: Polygons) -> None:
    for split, annotation_set in splits.items():
        write_coco(path := directory / "annotations" / f"instances_{split}.json", annotation_set)
        if polygons:
            _add_segmentation(path, [parts for image in annotation_set.images for parts in polygons[image.name]])


def _add_segmentation(path: Path, polygons_of_box: Sequence[Sequence[np.ndarray]]) -> None:
    content = json.loads(path.read_bytes())
    for annotation, parts in zip(content["annotations"], polygons_of_box, strict=True):
        if parts:
            annotation["segmentation"] = [points.round(2).ravel().tolist() for points in parts]
            annotation["area"] = round(sum(cv2.contourArea(points.astype(np.float32)) for points in parts), 2)
    write_json(path, content)


def _write_yolo(directory: Path, splits: Splits, polygons: Polygons) -> None:
    for split, annotation_set in splits.items():
        for image in annotation_set.images:
            labels = _format_yolo_outlines(image, polygons[image.name]) if polygons else to_yolo(image)
            write_text(directory / "labels" / split / f"{_get_stem(image)}.txt", labels)
        _write_lines(directory / f"{split}.txt", (f"./images/{split}/{image.name}" for image in annotation_set.images))
    # Trainers insist on a validation set. With no `path`, they look beside this file, so the directory can be moved.
    validation = "val.txt" if "val" in splits else "train.txt"
    description = {"train": "train.txt", "val": validation, "names": dict(enumerate(splits["train"].classes))}
    write_text(directory / "data.yaml", yaml.safe_dump(description, sort_keys=False))


def _format_yolo_outlines(image: ImageDetections, polygons_of_box: Sequence[Sequence[np.ndarray]]) -> str:
    """YOLO takes one polygon per object and cannot mix boxes with polygons, so a box with no mask is a rectangle."""
    lines, detections = [], image.detections
    rows = zip(detections.classes.tolist(), detections.boxes.tolist(), polygons_of_box, strict=True)
    for class_index, (x1, y1, x2, y2), parts in rows:
        outline, *others = parts or [np.array([[x1, y1], [x2, y1], [x2, y2], [x1, y2]])]
        for points in others:  # Joined by a line that is traversed both ways, and so has no area.
            outline = np.concatenate([outline, outline[:1], points, points[:1]])
        lines.append(" ".join([str(class_index), *(f"{value:.6f}" for value in (outline / image.size).ravel())]))
    return "".join(f"{line}\n" for line in lines)


def _write_voc(directory: Path, splits: Splits, _: Polygons) -> None:
    classes = splits["train"].classes
    for split, annotation_set in splits.items():
        for image in annotation_set.images:
            write_text(directory / "Annotations" / f"{_get_stem(image)}.xml", to_voc(image, classes))
        _write_lines(directory / "ImageSets" / "Main" / f"{split}.txt", map(_get_stem, annotation_set.images))
    # Without this list, CVAT expects the twenty classes of the VOC challenge.
    _write_lines(directory / "labelmap.txt", (f"{name}:::" for name in classes))


@dataclass(frozen=True)
class ExportLayout:
    """`loader` is the Python expression that loads the training split, from within the export."""

    write: Callable[[Path, Splits, Polygons], None]
    image_directory: str
    index_files: tuple[str, ...]
    loader: str
    suffixes: tuple[str, ...] = (".jpg", ".png")
    supports_masks: bool = True


LAYOUTS = {
    "coco": ExportLayout(
        _write_coco,
        "images/{split}",
        ("annotations/instances_val.json", "annotations/instances_train.json"),
        'DetectionDataset.from_coco("images/train", "annotations/instances_train.json")',
    ),
    "yolo": ExportLayout(
        _write_yolo,
        "images/{split}",
        ("val.txt", "train.txt", "data.yaml"),
        'DetectionDataset.from_yolo("images/train", "labels/train", "data.yaml")',
    ),
    "voc": ExportLayout(
        _write_voc,
        "JPEGImages",
        ("ImageSets/Main/val.txt", "ImageSets/Main/train.txt"),
        'DetectionDataset.from_pascal_voc("JPEGImages", "Annotations")  # Both splits; ImageSets/Main lists each.',
        suffixes=(".jpg",),
        supports_masks=False,
    ),
}
