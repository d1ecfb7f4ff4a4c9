"""What the readers of COCO, VOC and YOLO files return: a dataset as its files state it, images not yet looked up."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from track_transfer.structures.sizes import Size


class FrameOrigin(NamedTuple):
    """The video that an image was sampled from, and its time there in seconds."""

    video: str
    timestamp: float


class Annotation(NamedTuple):
    """Without `has_box` this is only a tag, and `box` is all zeros. Readers return those only on request."""

    class_name: str
    box: tuple[float, float, float, float]
    score: float = 1.0
    difficult: bool = False
    crowd: bool = False
    has_box: bool = True


@dataclass(frozen=True)
class AnnotatedImage:
    """`source` is the place to name in a message about this image. `size` is None where the file gives none."""

    name: str
    source: str
    size: Size | None
    annotations: list[Annotation] = field(default_factory=list)


@dataclass(frozen=True)
class RawAnnotationSet:
    """`directory` holds the images, if the layout tells. `relative` boxes are fractions of the width and height."""

    classes: tuple[str, ...]
    images: list[AnnotatedImage]
    directory: Path | None = None
    relative: bool = False
