"""Ground truth and results as flat arrays, so that hundreds of thousands of boxes load in seconds."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain
from operator import itemgetter
from pathlib import Path
from typing import Annotated, Literal, NotRequired, Self, TypedDict

import numpy as np
from pydantic import FailFast, FiniteFloat, TypeAdapter, ValidationError

from track_transfer.datasets.annotations import AnnotatedImage
from track_transfer.datasets.coco_reader import read_json_text
from track_transfer.datasets.formats import read_dataset
from track_transfer.errors import InputProblemsError
from track_transfer.structures.sizes import Size

type CocoId = int | str


@dataclass(frozen=True)
class BoxTable:
    """N boxes of any images. `boxes_xywh` is N x 4 float64, as in pycocotools. Crowds also count as difficult."""

    image_indices: np.ndarray
    class_indices: np.ndarray
    boxes_xywh: np.ndarray
    scores: np.ndarray
    is_difficult: np.ndarray
    is_crowd: np.ndarray

    def __len__(self) -> int:
        return len(self.scores)

    def __getitem__(self, rows: np.ndarray) -> Self:
        return type(self)(*(column[rows] for column in vars(self).values()))

    @classmethod
    def from_columns(cls, images: object, classes: object, boxes_xywh: object, scores: object) -> Self:
        boxes = np.array(boxes_xywh, float).reshape(-1, 4)
        flags = np.zeros((2, len(boxes)), bool)
        return cls(np.array(images, int), np.array(classes, int), boxes, np.array(scores, float), *flags)


@dataclass(frozen=True)
class BoxCollection:
    """Boxes with the names that their indices refer to. `is_relative` boxes are fractions of the image's size.

    `image_ids` and `category_ids` map a COCO file's ids to indices. `lists_images` is false for a results list.
    """

    path: Path
    classes: Sequence[str]
    image_names: Sequence[str]
    image_sizes: Sequence[Size | None]
    table: BoxTable
    is_relative: bool = False
    image_ids: dict[CocoId, int] | None = None
    category_ids: dict[CocoId, int] | None = None
    lists_images: bool = True


class _Annotation(TypedDict):
    image_id: CocoId
    category_id: CocoId
    bbox: tuple[FiniteFloat, FiniteFloat, FiniteFloat, FiniteFloat]
    score: NotRequired[FiniteFloat]


type _Annotations = Annotated[list[_Annotation], FailFast()]


class _Image(TypedDict):
    id: CocoId
    file_name: str
    width: NotRequired[int | None]
    height: NotRequired[int | None]


class _Category(TypedDict):
    id: CocoId
    name: str | int


class _CocoFile(TypedDict):
    images: list[_Image]
    categories: list[_Category]
    annotations: _Annotations


class _Identified(TypedDict):
    id: CocoId


class _CocoIndex(TypedDict):
    images: list[_Identified]
    categories: list[_Category]


def read_truth(path: Path) -> BoxCollection:
    """A COCO, VOC or YOLO dataset."""
    if (dataset := read_dataset(path)) is None:
        raise InputProblemsError([f"{path}: not a COCO JSON file, or a VOC or YOLO dataset"])
    images, class_indices = dataset.images, {name: index for index, name in enumerate(dataset.classes)}
    image_ids = category_ids = None
    if path.is_file() and path.suffix.lower() == ".json":
        index = _validate_json(TypeAdapter(_CocoIndex), read_json_text(path), path)
        by_id: dict[CocoId, AnnotatedImage] = {
            entry["id"]: image for entry, image in zip(index["images"], images, strict=True)
        }
        # pycocotools breaks ties in score by image id.
        ordered_ids = sorted(by_id, key=lambda image_id: (isinstance(image_id, str), image_id))
        images = [by_id[image_id] for image_id in ordered_ids]
        image_ids = {image_id: position for position, image_id in enumerate(ordered_ids)}
        category_ids = {entry["id"]: class_indices[_get_name(entry)] for entry in index["categories"]}
    annotations = [annotation for image in images for annotation in image.annotations]
    table = BoxTable(
        np.repeat(np.arange(len(images)), [len(image.annotations) for image in images]),
        np.array([class_indices[annotation.class_name] for annotation in annotations], int),
        convert_to_xywh(np.array([annotation.box for annotation in annotations], float).reshape(-1, 4)),
        np.ones(len(annotations)),
        np.array([annotation.difficult or annotation.crowd for annotation in annotations], bool),
        np.array([annotation.crowd for annotation in annotations], bool),
    )
    names, sizes = [image.name for image in images], [image.size for image in images]
    return BoxCollection(path, dataset.classes, names, sizes, table, dataset.relative, image_ids, category_ids)


def read_result(path: Path, truth: BoxCollection) -> BoxCollection:
    """A COCO dataset, or a COCO results list that uses the ids of `truth`. A box with no score gets 1."""
    text = read_json_text(path)
    if text.lstrip().startswith("["):
        if truth.image_ids is None or truth.category_ids is None:
            raise InputProblemsError([f"{path}: a results list has only ids, so the truth must be its COCO JSON file."])
        annotations = _validate_json(TypeAdapter[_Annotations](_Annotations), text, path)
        table = _build_table(annotations, truth.image_ids, truth.category_ids, path, truth.path)
        return BoxCollection(path, truth.classes, truth.image_names, truth.image_sizes, table, lists_images=False)
    content = _validate_json(TypeAdapter(_CocoFile), text, path)
    images, categories = content["images"], content["categories"]
    image_ids = {image["id"]: index for index, image in enumerate(images)}
    if len(image_ids) < len(images):
        raise InputProblemsError([f"{path}: several images have the same id"])
    category_ids = {category["id"]: index for index, category in enumerate(categories)}
    sizes = [
        (width, height) if (width := image.get("width")) and (height := image.get("height")) else None
        for image in images
    ]
    table = _build_table(content["annotations"], image_ids, category_ids, path, path)
    classes, names = [*map(_get_name, categories)], [image["file_name"] for image in images]
    return BoxCollection(path, classes, names, sizes, table)


def convert_to_xywh(boxes_xyxy: np.ndarray) -> np.ndarray:
    # Rounding restores the width that the file stated, which decides an IoU that equals a threshold.
    return np.hstack([boxes_xyxy[:, :2], (boxes_xyxy[:, 2:] - boxes_xyxy[:, :2]).round(9)])


def _get_name(category: _Category) -> str:
    return str(category["name"]).strip()


def _validate_json[T](adapter: TypeAdapter[T], text: str, path: Path) -> T:
    try:
        return adapter.validate_json(text)
    except ValidationError as error:
        raise InputProblemsError(
            [
                f"{path}: {'.'.join(map(str, detail['loc'])) or 'not COCO JSON'}: {detail['msg']}"
                for detail in error.errors()
            ]
        ) from None


def _build_table(
    annotations: list[_Annotation],
    image_ids: dict[CocoId, int],
    category_ids: dict[CocoId, int],
    path: Path,
    index_path: Path,
) -> BoxTable:
    def look_up_ids(key: Literal["image_id", "category_id"], indices: dict[CocoId, int]) -> list[int]:
        index_of_text = {str(coco_id): index for coco_id, index in indices.items()}  # Tools mix 7 and "7".
        coco_ids = [annotation[key] for annotation in annotations]
        try:
            index_of_id = {coco_id: index_of_text[str(coco_id)] for coco_id in dict.fromkeys(coco_ids)}
        except KeyError as error:
            raise InputProblemsError([f"{path}: the {key} {error.args[0]} is not defined in {index_path}"]) from None
        return [index_of_id[coco_id] for coco_id in coco_ids]

    return BoxTable.from_columns(
        look_up_ids("image_id", image_ids),
        look_up_ids("category_id", category_ids),
        np.fromiter(chain.from_iterable(map(itemgetter("bbox"), annotations)), float, 4 * len(annotations)),
        [annotation.get("score", 1.0) for annotation in annotations],
    )
