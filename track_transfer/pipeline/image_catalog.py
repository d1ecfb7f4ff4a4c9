"""image_catalog.json: each image's permanent ID, its group, and the video and time that it came from."""

from collections.abc import Sequence
from dataclasses import replace

from pydantic import BaseModel

from track_transfer.datasets.annotations import FrameOrigin
from track_transfer.datasets.coco import AnnotationSet
from track_transfer.datasets.names import natural_sort_key
from track_transfer.datasets.tags import TagTable
from track_transfer.features.image_collection import ImageRecord
from track_transfer.pipeline.image_list import read_image_list
from track_transfer.pipeline.run_directory import CATALOG_FILE, IMAGE_LIST_FILE, RunDirectory
from track_transfer.utils.files import write_text
from track_transfer.utils.versioned_json import read_versioned_json


class CatalogEntry(BaseModel):
    id: int
    digest: str
    group: str = ""
    origin: FrameOrigin | None = None


class ImageCatalog(BaseModel):
    """By image name. Entries of removed images stay, so that no ID is used twice."""

    format: int = 1
    images: dict[str, CatalogEntry] = {}

    def annotate(self, boxes: AnnotationSet) -> AnnotationSet:
        """With each image's ID and origin, unless the catalog lacks an image, as that of a format 1 run does."""
        if not all(image.name in self.images for image in boxes.images):
            return boxes
        entries = (self.images[image.name] for image in boxes.images)
        images = (
            replace(image, image_id=entry.id, origin=entry.origin)
            for image, entry in zip(boxes.images, entries, strict=True)
        )
        return replace(boxes, images=tuple(images))

    def get_groups(self) -> dict[str, str]:
        return {name: entry.group for name, entry in self.images.items() if entry.group}

    def add_images(self, images: Sequence[ImageRecord]) -> None:
        """An image keeps its ID if it is edited or renamed."""
        names, next_id = (
            {image.name for image in images},
            max((entry.id for entry in self.images.values()), default=0) + 1,
        )
        former_names = {entry.digest: name for name, entry in self.images.items() if name not in names}
        for image in sorted(images, key=lambda image: natural_sort_key(image.name)):
            if image.name in self.images:
                self.images[image.name].digest = image.digest
            elif image.digest in former_names:
                self.images[image.name] = self.images.pop(former_names.pop(image.digest))
            else:
                self.images[image.name], next_id = CatalogEntry(id=next_id, digest=image.digest), next_id + 1


def read_catalog(run: RunDirectory) -> ImageCatalog:
    return read_versioned_json(run / CATALOG_FILE, ImageCatalog) if (run / CATALOG_FILE).is_file() else ImageCatalog()


def update_catalog(run: RunDirectory, images: Sequence[ImageRecord], table: TagTable) -> None:
    """`images` are all the run's, under their current names."""
    catalog = read_catalog(run)
    stored = catalog.model_dump_json()
    if not catalog.images and run.is_current("mine") and (run / IMAGE_LIST_FILE).is_file():
        catalog.add_images(read_image_list(run.directory, table.root))  # As format 1 numbered them.
    catalog.add_images(images)
    for image in table.images:
        if entry := catalog.images.get(image.name):
            entry.group, entry.origin = image.group, image.origin
    if (content := catalog.model_dump_json()) != stored:
        write_text(run / CATALOG_FILE, content)
