"""The file that describes a YOLO dataset: `data.yaml`, or a plain list of class names."""

import os
import re
from dataclasses import dataclass, field
from pathlib import Path, PureWindowsPath

import yaml
from pydantic import BaseModel, Field, PositiveInt, ValidationError

from track_transfer.datasets.images import IMAGE_SUFFIXES, find_images
from track_transfer.datasets.limits import MAX_YAML_BYTES
from track_transfer.datasets.names import has_suffix
from track_transfer.datasets.text_files import iter_numbered_lines, read_text
from track_transfer.errors import InputProblemsError
from track_transfer.utils.fingerprints import mark_dependencies_incomplete
from track_transfer.utils.skipped_inputs import skip_logger

CLASS_LISTS = ("data.yaml", "data.yml", "dataset.yaml", "obj.names", "classes.txt")
YAML_SUFFIXES = {".yaml", ".yml"}
YAML_NULLS = {"", "~", "null", "None"}
CLASS_KEY = re.compile(rb"^(\xef\xbb\xbf)?(names|nc) *:", re.MULTILINE)
MAX_NUMBERED_CLASSES = 100_000


@dataclass(frozen=True)
class YoloConfig:
    """`splits` has the absolute image paths of each split that exists. `root` is the dataset's directory."""

    classes: dict[int, str]
    root: Path
    splits: dict[str, list[Path]] = field(default_factory=dict)
    keypoint_value_count: int | None = None


class _YamlFile(BaseModel):
    names: list[str] | dict[int, str] | None = None
    nc: PositiveInt | None = Field(default=None, le=MAX_NUMBERED_CLASSES)
    kpt_shape: tuple[PositiveInt, PositiveInt] | None = None
    path: str = "."
    train: str | list[str] = []
    val: str | list[str] = []
    valid: str | list[str] = []
    validation: str | list[str] = []
    test: str | list[str] = []


def find_yolo(directory: Path) -> Path | None:
    """The file of class names that makes a directory a YOLO dataset."""
    files = {path.name.lower(): path for path in sorted(directory.glob("[!.]*")) if path.is_file()}
    if standard := next((files[name] for name in CLASS_LISTS if name in files), None):
        return standard
    others = [path for name, path in files.items() if name.endswith(".names") or _is_dataset_yaml(path)]
    others = others or sorted(directory.glob("labels/classes.txt", case_sensitive=False))
    if len(others) > 1:
        raise InputProblemsError([f"{directory}: holds several class lists. Name one: {', '.join(map(str, others))}"])
    return others[0] if others else None


def read_yolo_config(path: Path) -> YoloConfig:
    mark_dependencies_incomplete()  # Splits and label files are searched for outside the given directories too.
    directory = Path(os.path.normpath(path.absolute())).parent
    if path.suffix.lower() not in YAML_SUFFIXES:
        classes = dict(enumerate(line for _, line in iter_numbered_lines(path)))
        return YoloConfig(classes, directory.parent if directory.name.lower() == "labels" else directory)
    stated = _parse_yaml(path)
    names = stated.names or [f"class_{index}" for index in range(stated.nc or 0)]
    if not names:
        raise InputProblemsError([f"{path}: needs 'names:' with the list of classes, or 'nc:' with their number"])
    classes = dict(enumerate(names)) if isinstance(names, list) else names
    if not all(classes.values()):
        raise InputProblemsError([f"{path}: a class in 'names' has no name"])
    if stated.nc not in (None, len(names)):
        raise InputProblemsError([f"{path}: 'nc' is {stated.nc}, but 'names' has {len(names)} classes"])

    keypoint_value_count = stated.kpt_shape and stated.kpt_shape[0] * stated.kpt_shape[1]
    return YoloConfig(classes, *_find_splits(path, directory, stated), keypoint_value_count)


def _find_splits(path: Path, directory: Path, stated: _YamlFile) -> tuple[Path, dict[str, list[Path]]]:
    """The dataset's root, and the images of each split. `path` is the YAML file, which is in `directory`."""
    entries = {
        split: [value] if isinstance(value, str) else value
        for split, value in stated
        if split in {"train", "val", "valid", "validation", "test"}
    }
    # An absolute `path` is stale, or is the original, once the dataset has been copied with this file in it.
    roots = [root for root in (_locate_path(directory, stated.path), directory) if root]
    if PureWindowsPath(stated.path).anchor:
        roots.reverse()
    all_entries = [entry for split_entries in entries.values() for entry in split_entries]
    root = next((root for root in roots if any(_locate_path(root, entry) for entry in all_entries)), directory)
    splits, missing = dict[str, list[Path]](), []
    for split, split_entries in entries.items():
        for entry in split_entries:
            if source := _locate_path(root, entry):
                splits.setdefault(split, []).extend(_list_images(source, root))
            else:
                missing.append(f"{split}: {entry}")
    if splits and missing:
        skip_logger.warning("%s: skipping the splits that do not exist (%s)", path, ", ".join(missing))
    return root, splits


def _is_dataset_yaml(path: Path) -> bool:
    is_yaml = path.suffix.lower() in YAML_SUFFIXES and path.stat().st_size <= MAX_YAML_BYTES
    return is_yaml and bool(CLASS_KEY.search(path.read_bytes()))


def _parse_yaml(path: Path) -> _YamlFile:
    try:
        # The base loader builds only text, lists and mappings, so classes called `no` or `007` keep their names.
        content = yaml.load(read_text(path, MAX_YAML_BYTES), yaml.BaseLoader)
        items = content.items() if isinstance(content, dict) else ()
        return _YamlFile(**{key: value for key, value in items if not (isinstance(value, str) and value in YAML_NULLS)})
    except yaml.YAMLError as error:
        raise InputProblemsError([f"{path}: not valid YAML: {error}"]) from None
    except ValidationError as error:
        first_error = error.errors()[0]
        raise InputProblemsError([f"{path}: '{first_error['loc'][0]}': {first_error['msg']}"]) from None


def _locate_path(base: Path, entry: str) -> Path | None:
    """The existing path that `entry` means, although it may have been written on another machine or on Windows."""
    typed = PureWindowsPath(entry)  # Accepts both kinds of slash.
    parts = typed.parts[1:] if typed.anchor else typed.parts
    direct = Path(os.path.normpath(base / typed.as_posix()))
    tails = [base.joinpath(*parts[start:]) for start in range(len(parts)) if ".." not in parts[start:]]
    if typed.anchor:  # A copy in `base` takes precedence over the original.
        candidates = [*tails[:-1], direct, *tails[-1:]]
    else:  # Roboflow writes `../train/images` for `train/images`.
        candidates = [direct, *tails[:1]] if ".." in parts else [direct]
    return next((path for path in candidates if path.exists()), None)


def _list_images(source: Path, root: Path) -> list[Path]:
    """The images in a directory, or those that a text file lists and that exist."""
    if source.is_dir() or has_suffix(source.name, IMAGE_SUFFIXES):
        return [source / name for name in find_images(source)] if source.is_dir() else [source]
    lines = [line for _, line in iter_numbered_lines(source)]
    paths = [_locate_path(source.parent, line) or _locate_path(root, line) for line in lines]
    if any(paths) and not all(paths):
        skip_logger.warning("%s: skipping %d listed images that do not exist", source, paths.count(None))
    return [path for path in paths if path]
