"""COCO JSON: the form of every set of boxes that this package writes, and of many that users bring."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch

from track_transfer.datasets.annotations import FrameOrigin
from track_transfer.datasets.coco_reader import read_coco_annotations
from track_transfer.errors import InputProblemsError
from track_transfer.structures.boxes import Detections, Size
from track_transfer.utils.files import write_json

GENERATOR_NAME = "track_transfer"
INFO = {"description": f"Made by {GENERATOR_NAME}. The boxes are model-labelled.", "contributor": GENERATOR_NAME}
CHECKED_INFO = INFO | {
    "description": f"Made by {GENERATOR_NAME}. A user checked the boxes of score 1; others are model-labelled."
}


@dataclass(frozen=True)
class ImageDetections:
    """`name` is relative to the images directory; `size` and the boxes are in pixels of the upright image.

    Without an `image_id`, a COCO file numbers the images in order.
    """

    name: str
    size: Size
    detections: Detections
    image_id: int | None = None
    origin: FrameOrigin | None = None


@dataclass(frozen=True)
class AnnotationSet:
    """`checked` says that a user has checked the boxes of score 1."""

    classes: tuple[str, ...]
    images: Sequence[ImageDetections]
    checked: bool = False


def write_coco(path: Path, annotation_set: AnnotationSet) -> None:
    """Ids start at 1 and `segmentation` is left out, because a category 0 or an empty list breaks importers."""
    content = {
        "info": CHECKED_INFO if annotation_set.checked else INFO,
        "licenses": [],
        "categories": [
            {"id": index, "name": name, "supercategory": ""} for index, name in enumerate(annotation_set.classes, 1)
        ],
        "images": (
            {"id": image.image_id or index, "file_name": image.name, "width": image.size[0], "height": image.size[1]}
            | (image.origin._asdict() if image.origin else {})
            for index, image in enumerate(annotation_set.images, 1)
        ),
        "annotations": ({"id": index} | entry for index, entry in enumerate(_iter_annotations(annotation_set), 1)),
    }
    write_json(path, content)


def _iter_annotations(annotation_set: AnnotationSet) -> Iterator[dict[str, object]]:
    for position, image in enumerate(annotation_set.images, 1):
        detections = image.detections
        for box, index, score in zip(
            detections.boxes.tolist(), detections.classes.tolist(), detections.scores.tolist(), strict=True
        ):
            x1, y1, x2, y2 = (round(value, 2) for value in box)
            width, height = round(x2 - x1, 2), round(y2 - y1, 2)
            yield {
                "image_id": image.image_id or position,
                "category_id": index + 1,
                "bbox": [x1, y1, width, height],
                "area": round(width * height, 2),
                "iscrowd": 0,
                "score": round(score, 5),
            }


def read_coco(path: Path) -> AnnotationSet:
    """Boxes that have no score get 1."""
    dataset = read_coco_annotations(path)
    class_index = {name: index for index, name in enumerate(dataset.classes)}
    images = []
    for image in dataset.images:
        if image.size is None:
            raise InputProblemsError([f"{image.source}: '{image.name}' has no width and height"])
        detections = Detections(
            torch.tensor([annotation.box for annotation in image.annotations]).reshape(-1, 4),
            torch.tensor([class_index[annotation.class_name] for annotation in image.annotations], dtype=torch.long),
            torch.tensor([annotation.score for annotation in image.annotations]),
        )
        images.append(ImageDetections(image.name, image.size, detections))
    return AnnotationSet(dataset.classes, tuple(images))
