"""The classes of a run that has only images. The user names them on the review page, and they stand for the tags."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from pydantic import BaseModel

from track_transfer.datasets.tags import TagTable, list_untagged_images
from track_transfer.utils.files import write_text
from track_transfer.utils.versioned_json import read_versioned_json

CLASS_LIST_FILE = "named_classes.json"


class _ClassList(BaseModel):
    format: int = 1
    classes: tuple[str, ...]


def is_class_list(tags: Path | None) -> bool:
    return tags is not None and tags.name == CLASS_LIST_FILE


def read_class_list(path: Path) -> tuple[str, ...]:
    return read_versioned_json(path, _ClassList).classes


def write_class_list(path: Path, classes: Sequence[str]) -> None:
    write_text(path, _ClassList(classes=tuple(classes)).model_dump_json(indent=1))


def read_untagged_table(images: Path, class_list: Path, excluded_directories: Sequence[Path]) -> TagTable:
    """Every image below `images` as an untagged one, with the classes of `class_list`."""
    description = "none; the classes are named on the review page"
    table = list_untagged_images(images, excluded_directories)
    return replace(table, classes=read_class_list(class_list), description=description)
