"""PASCAL VOC datasets. Their corners count from 1 and are inclusive, so only xmin and ymin differ from ours."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING
from xml.etree import ElementTree
from xml.etree.ElementTree import Element, SubElement

from track_transfer.datasets.annotations import AnnotatedImage, Annotation, RawAnnotationSet
from track_transfer.datasets.limits import MAX_LABEL_FILE_BYTES
from track_transfer.datasets.names import is_output_directory, list_files
from track_transfer.datasets.text_files import iter_numbered_lines, read_text
from track_transfer.errors import InputProblemsError
from track_transfer.utils.fingerprints import add_dependency

if TYPE_CHECKING:  # Scoring does not import torch.
    from track_transfer.datasets.coco import ImageDetections

CORNERS = ("xmin", "ymin", "xmax", "ymax")


def find_voc(directory: Path) -> Path | None:
    """The one dataset in a directory, which may be a whole `VOCdevkit`; or a directory of XML files."""
    if (annotations := _find_annotation_directory(directory)) and any(annotations.rglob("*.xml", case_sensitive=False)):
        return directory
    inner = (path.parent for path in directory.glob("*/JPEGImages"))
    years = sorted(path for path in inner if (path / "Annotations").is_dir() and not is_output_directory(path))
    if len(years) > 1:
        raise InputProblemsError([f"{directory}: holds several VOC datasets. Name one: {', '.join(map(str, years))}"])
    if years:
        return years[0]
    return (
        directory
        if any(not path.name.startswith(".") for path in directory.glob("*.xml", case_sensitive=False))
        else None
    )


def read_voc(root: Path, split: Path | None = None) -> RawAnnotationSet:
    """The images that the `split` file lists, or all. Each is named after its XML file: `<filename>` goes stale."""
    add_dependency(root)
    directory = _find_annotation_directory(root) or root
    files = {name[: -len(".xml")]: directory / name for name in list_files(directory, {".xml"})}
    images, problems = [], []
    if split:
        lines = iter_numbered_lines(split)
        problems = [
            f"{split}, line {number}: no '{name}.xml' in {directory}" for number, name in lines if name not in files
        ]
        files = {name: files[name] for _, name in lines if name in files}
    for name, path in files.items():
        try:
            images.append(_read_xml(name, path))
        except InputProblemsError as error:
            problems += error.problems
        except (ElementTree.ParseError, ValueError) as error:
            problems.append(f"{path}: not a VOC annotation ({error})")
    if problems:
        raise InputProblemsError(problems)
    classes = sorted({annotation.class_name for image in images for annotation in image.annotations})
    return RawAnnotationSet(tuple(classes), images, root / "JPEGImages" if (root / "JPEGImages").is_dir() else None)


def to_voc(image: ImageDetections, classes: Sequence[str]) -> str:
    """The XML of one image, with whole numbers, since many readers accept nothing else."""
    root = Element("annotation")
    _add_fields(root, folder="JPEGImages", filename=image.name)
    _add_fields(SubElement(root, "size"), width=image.size[0], height=image.size[1], depth=3)
    _add_fields(root, segmented=0)
    for (x1, y1, x2, y2), index in zip(image.detections.boxes.tolist(), image.detections.classes.tolist(), strict=True):
        element = SubElement(root, "object")
        _add_fields(element, name=classes[index], pose="Unspecified", truncated=0, difficult=0)
        right, bottom = max(1, round(x2)), max(1, round(y2))
        left, top = min(round(x1) + 1, right), min(round(y1) + 1, bottom)
        _add_fields(SubElement(element, "bndbox"), xmin=left, ymin=top, xmax=right, ymax=bottom)
    ElementTree.indent(root)
    return ElementTree.tostring(root, encoding="unicode") + "\n"


def _find_annotation_directory(root: Path) -> Path | None:
    return min(root.glob("annotations/", case_sensitive=False), default=None)


def _add_fields(parent: Element, **fields: object) -> None:
    for tag, value in fields.items():
        SubElement(parent, tag).text = str(value)


def _read_xml(name: str, path: Path) -> AnnotatedImage:
    root = ElementTree.fromstring(read_text(path, MAX_LABEL_FILE_BYTES).lstrip())
    if root.tag != "annotation":
        raise ValueError(f"it starts with <{root.tag}>, not <annotation>")
    annotations = []
    for element in root.findall("object"):  # Not `iter`: the parts of a person have names and boxes too.
        if not (class_name := element.findtext("name", "").strip()):
            raise ValueError("an object has no <name>")
        x1, y1, x2, y2 = (_parse_number(element, f"bndbox/{corner}") for corner in CORNERS)
        difficult = element.findtext("difficult", "").strip().lower() in {"1", "true"}
        annotations.append(Annotation(class_name, (x1 - 1, y1 - 1, x2, y2), difficult=difficult))
    width, height = (round(_parse_number(root, f"size/{side}", default="0")) for side in ("width", "height"))
    return AnnotatedImage(name, str(path), (width, height) if width and height else None, annotations)


def _parse_number(parent: Element, tag: str, default: str = "") -> float:
    text = parent.findtext(tag) or default
    if not text or not math.isfinite(value := float(text)):
        raise ValueError(f"<{tag}> holds no number")
    return value
