"""Reading COCO JSON as the file states it."""

import json
from contextlib import suppress
from dataclasses import fields
from pathlib import Path
from typing import Annotated, Any

from pydantic import (
    AliasChoices,
    BaseModel,
    ConfigDict,
    FailFast,
    Field,
    FiniteFloat,
    ValidationError,
)
from pydantic.dataclasses import dataclass as validated_dataclass

from track_transfer.datasets.annotations import AnnotatedImage, Annotation, RawAnnotationSet
from track_transfer.datasets.limits import MAX_JSON_OBJECTS
from track_transfer.datasets.text_files import read_text
from track_transfer.errors import InputProblemsError


def read_coco_annotations(path: Path, require_boxes: bool = True) -> RawAnnotationSet:
    """Without `require_boxes`, an annotation may be just a tag."""
    try:
        content = _CocoFile.model_validate(_load_json(path))
    except ValidationError as error:
        errors = [
            (".".join(map(str, detail["loc"])) or "not a COCO dataset", detail["msg"]) for detail in error.errors()
        ]
        raise InputProblemsError([f"{path}: {location}: {message}" for location, message in errors]) from None

    classes: dict[str, str] = {}
    images: dict[str, AnnotatedImage] = {}
    problems = []
    for index, category in enumerate(content.categories):
        if classes.setdefault(category.id, category.name) != category.name:
            problems.append(f"{path}: categories.{index}: the id {category.id} is used twice")
    for index, image in enumerate(content.images):
        source = f"{path}: images.{index}"
        if image.id in images:
            problems.append(f"{source}: the id {image.id} is used twice")
        size = (image.width, image.height) if image.width and image.height else None
        images[image.id] = AnnotatedImage(image.file_name, source, size)
    for index, entry in enumerate(content.annotations):
        if entry.image_id not in images:
            problems.append(f"{path}: annotations.{index}: no image has the id {entry.image_id}")
        elif entry.category_id not in classes:
            problems.append(f"{path}: annotations.{index}: no category has the id {entry.category_id}")
        elif require_boxes and entry.bbox is None:
            problems.append(f"{path}: annotations.{index}: has no bbox, so the file can serve only as tags")
        else:
            x, y, width, height = entry.bbox or (0, 0, 0, 0)
            box, flags = (x, y, x + width, y + height), (entry.difficult, entry.iscrowd, entry.bbox is not None)
            images[entry.image_id].annotations.append(Annotation(classes[entry.category_id], box, entry.score, *flags))
    if problems:
        raise InputProblemsError(problems)
    return RawAnnotationSet(tuple(dict.fromkeys(classes.values())), list(images.values()))


def read_json_text(path: Path) -> str:
    """The text of a COCO file. Raises if it has more than MAX_JSON_OBJECTS objects, before any is parsed."""
    text = read_text(path)
    if text.count("{") > MAX_JSON_OBJECTS:
        raise InputProblemsError([f"{path}: more than the limit of {MAX_JSON_OBJECTS:,} images and annotations"])
    return text


def _load_json(path: Path) -> object:
    try:
        return json.loads(read_json_text(path), object_hook=_compact_object)
    except (ValueError, RecursionError) as error:
        raise InputProblemsError([f"{path}: not a COCO dataset: invalid JSON ({error})"]) from None


def _compact_object(entry: dict[str, Any]) -> dict[str, Any]:
    """Drops nulls, and the polygons and keypoints that would take most of the memory. Polygons supply a missing box."""
    polygons = entry.get("segmentation")
    if not entry.get("bbox"):
        entry["bbox"] = None
        with suppress(TypeError, ValueError):  # A run-length mask, or no polygon.
            xs, ys = ([float(value) for polygon in polygons or () for value in polygon[axis::2]] for axis in (0, 1))
            entry["bbox"] = [min(xs), min(ys), max(xs) - min(xs), max(ys) - min(ys)]
    return {key: value for key, value in entry.items() if key in _USED_KEYS and value is not None}


# Tools mix numeric and string ids. Slots keep a million annotations within the memory limit.
_ENTRY_CONFIG = ConfigDict(coerce_numbers_to_str=True)


@validated_dataclass(slots=True, config=_ENTRY_CONFIG)
class _CocoCategory:
    id: str
    name: Annotated[str, Field(min_length=1)]


@validated_dataclass(slots=True, config=_ENTRY_CONFIG)
class _CocoImage:
    id: str
    file_name: Annotated[str, Field(validation_alias=AliasChoices("file_name", "coco_url"))]
    width: int | None = None
    height: int | None = None


@validated_dataclass(slots=True, config=_ENTRY_CONFIG)
class _CocoAnnotation:
    image_id: str
    category_id: str
    bbox: tuple[FiniteFloat, FiniteFloat, FiniteFloat, FiniteFloat] | None = None
    score: FiniteFloat = 1.0
    difficult: bool = False
    iscrowd: bool = False


class _CocoFile(BaseModel):
    images: Annotated[list[_CocoImage], FailFast()]
    annotations: Annotated[list[_CocoAnnotation], FailFast()]
    categories: Annotated[list[_CocoCategory], FailFast()]


_USED_KEYS = {
    *("coco_url", *_CocoFile.model_fields),
    *(entry_field.name for entry in (_CocoCategory, _CocoImage, _CocoAnnotation) for entry_field in fields(entry)),
}
