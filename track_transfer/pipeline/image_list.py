"""photos.json: the images that a run's results refer to, and where they are now."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from pydantic import BaseModel

from track_transfer.datasets.tags import resolve_image_path
from track_transfer.features.image_collection import ImageRecord
from track_transfer.pipeline.run_directory import IMAGE_LIST_FILE, RunDirectory
from track_transfer.structures.boxes import Size
from track_transfer.utils.files import hash_file, write_text
from track_transfer.utils.versioned_json import read_versioned_json


class _ImageList(BaseModel):
    """Each image's name, digest, size and tags, in index order."""

    format: int = 1
    photos: list[tuple[str, str, Size, list[int] | None]]


def write_image_list(run: RunDirectory, images: Sequence[ImageRecord]) -> None:
    rows = [(image.name, image.digest, image.size, None if image.is_untagged else image.tags) for image in images]
    with run.replace_output(IMAGE_LIST_FILE) as path:
        write_text(path, _ImageList(photos=rows).model_dump_json())


def read_image_list(directory: Path, root: Path, mounts: Mapping[str, Path] | None = None) -> list[ImageRecord]:
    """The images of the run in `directory`, with their paths below `root` or `mounts`."""
    return [
        ImageRecord(
            name,
            resolve_image_path(name, root, mounts or {}),
            digest,
            size,
            None if classes is None else frozenset(classes),
        )
        for name, digest, size, classes in read_versioned_json(directory / IMAGE_LIST_FILE, _ImageList).photos
    ]


def locate_images(images: Sequence[ImageRecord], paths: Mapping[str, Path]) -> list[ImageRecord | None]:
    """Each image under its current name among the keys of `paths`, or None if none has its content."""
    digests = {name: hash_file(path) for name, path in paths.items() if path.is_file()}
    unmoved = {image.name for image in images if digests.get(image.name) == image.digest}
    other_names: dict[str, list[str]] = {}
    for name, digest in digests.items():
        if name not in unmoved:
            other_names.setdefault(digest, []).append(name)

    def locate_image(image: ImageRecord) -> ImageRecord | None:
        candidates = [image.name] if image.name in unmoved else other_names.get(image.digest)
        return replace(image, name=candidates[0], path=paths[candidates.pop(0)]) if candidates else None

    return [locate_image(image) for image in images]


def get_tag_names(image: ImageRecord, classes: Sequence[str]) -> frozenset[str] | None:
    return None if image.is_untagged else frozenset(classes[index] for index in image.tags)
