"""Telling COCO, VOC and YOLO datasets apart, so that tags and truth can be given in any of them."""

from dataclasses import replace
from pathlib import Path

from track_transfer.datasets.annotations import RawAnnotationSet
from track_transfer.datasets.coco_reader import read_coco_annotations
from track_transfer.datasets.voc import find_voc, read_voc
from track_transfer.datasets.yolo import read_yolo
from track_transfer.datasets.yolo_config import CLASS_LISTS, find_yolo
from track_transfer.errors import InputProblemsError

COCO_FILES = ("instances*.json", "annotations/instances*.json", "*.coco.json")
SPLIT_COCO_FILES = "*/_annotations.coco.json"


def read_dataset(
    path: Path, images: Path | None = None, split: str | None = None, require_boxes: bool = True
) -> RawAnnotationSet | None:
    """The dataset that a file or directory stands for, or None if it is of none of the three kinds.

    YOLO lists no images, so those in `images` are taken. `split` is the list to use if a VOC directory has it.
    Without `require_boxes`, a COCO annotation may be just a tag.
    """
    if not path.exists():
        raise InputProblemsError([f"{path}: no such file or directory"])
    if path.is_dir():
        return _read_directory(path, images, split, require_boxes)
    if path.suffix.lower() == ".json":
        return read_coco_annotations(path, require_boxes)
    if path.suffix.lower() in {".yaml", ".yml", ".names"} or path.name.lower() in CLASS_LISTS:
        return read_yolo(path, images)
    if (lists := path.absolute().parent.parent).name == "ImageSets":
        return read_voc(lists.parent, path)
    return None


def find_coco_files(directory: Path) -> list[Path]:
    return sorted({path for pattern in COCO_FILES for path in directory.glob(pattern)})


def _read_directory(
    directory: Path, images: Path | None, split: str | None, require_boxes: bool
) -> RawAnnotationSet | None:
    if root := find_voc(directory):
        listing = root / "ImageSets" / "Main" / f"{split}.txt"
        return read_voc(root, listing if split and listing.is_file() else None)
    if class_list := find_yolo(directory):
        return read_yolo(class_list, images)
    files = find_coco_files(directory)
    if len(files) > 1:
        raise InputProblemsError([f"{directory}: holds several COCO files. Name one: {', '.join(map(str, files))}"])
    if files:
        return read_coco_annotations(files[0], require_boxes)
    # Roboflow puts a COCO file beside the images of each split.
    parts = {
        path.parent.name: read_coco_annotations(path, require_boxes)
        for path in sorted(directory.glob(SPLIT_COCO_FILES))
    }
    classes = tuple(dict.fromkeys(name for part in parts.values() for name in part.classes))
    listed = [replace(image, name=f"{prefix}/{image.name}") for prefix, part in parts.items() for image in part.images]
    return RawAnnotationSet(classes, listed) if parts else None
