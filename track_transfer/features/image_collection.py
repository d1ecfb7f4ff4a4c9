"""The images of a run and their tags, independent of any model."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from track_transfer.datasets.coco import AnnotationSet, ImageDetections
from track_transfer.datasets.images import read_image, read_image_size
from track_transfer.datasets.names import natural_sort_key
from track_transfer.datasets.tags import TagTable
from track_transfer.errors import TrackTransferError, UnreadableFileError
from track_transfer.parallel import parallel_map
from track_transfer.structures.boxes import Detections, Size
from track_transfer.utils.cache import Cache
from track_transfer.utils.files import hash_file, hash_values
from track_transfer.utils.skipped_inputs import skip_logger


@dataclass(frozen=True)
class ImageRecord:
    """`digest`, the hash of the file, is the image's stable ID: cache entries and corrections refer to it.

    `classes` holds indices into the run's class names. It is empty for a negative, and None for an untagged image.
    Images of one `group`, such as a patient or a source video, stay on one side of a split.
    """

    name: str
    path: Path
    digest: str
    size: Size
    classes: frozenset[int] | None
    group: str = ""

    @property
    def tags(self) -> list[int]:
        return sorted(self.classes or ())

    @property
    def is_negative(self) -> bool:
        return self.classes == frozenset()

    @property
    def is_untagged(self) -> bool:
        return self.classes is None


@dataclass(frozen=True)
class ImageCollection:
    """`images` are tagged. `reserve_negatives` are extra negatives, which only training needs.

    `untagged` may show any class, so steps that need tags exclude them. `skipped` names the unreadable images.
    """

    classes: tuple[str, ...]
    images: tuple[ImageRecord, ...]
    reserve_negatives: tuple[ImageRecord, ...]
    untagged: tuple[ImageRecord, ...]
    skipped: tuple[str, ...]

    @cached_property
    def content_key(self) -> str:
        """Changes with any image's name, content or tags."""
        groups = self.images, self.reserve_negatives, self.untagged
        rows = [[(image.name, image.digest, image.tags) for image in group] for group in groups]
        return hash_values(self.classes, rows, self.skipped)

    @property
    def all_images(self) -> tuple[ImageRecord, ...]:
        """Every readable image, in index order."""
        return self.images + self.untagged + self.reserve_negatives

    @property
    def has_positives(self) -> bool:
        """False if the classes are known only from boxes that give no image its tags."""
        return any(self._positives_by_class)

    def get_positives(self, class_index: int) -> list[int]:
        return self._positives_by_class[class_index]

    @cached_property
    def _positives_by_class(self) -> list[list[int]]:
        lists: list[list[int]] = [[] for _ in self.classes]
        for index, image in enumerate(self.images):
            for tag in image.tags:
                lists[tag].append(index)
        return lists

    def to_annotation_set(self, labels: Sequence[Detections]) -> AnnotationSet:
        """Every readable image, with these boxes on `images`."""
        boxes = dict(zip(self.images, labels, strict=True))
        ordered = sorted(self.all_images, key=lambda image: natural_sort_key(image.name))
        return AnnotationSet(
            self.classes,
            tuple(ImageDetections(image.name, image.size, boxes.get(image, Detections())) for image in ordered),
        )


def read_image_records(tags: TagTable) -> list[ImageRecord]:
    """Hash the images, and skip those whose header cannot be read."""
    class_indices = {name: index for index, name in enumerate(tags.classes)}
    images = []
    for image in tags.images:
        path = tags.get_path(image.name)
        classes = None if image.labels is None else frozenset(class_indices[label] for label in image.labels)
        try:
            size = read_image_size(path)
        except UnreadableFileError as error:
            skip_logger.warning("Skipping %s", error)
        else:
            images.append(ImageRecord(image.name, path, hash_file(path), size, classes, image.group))
    return images


def load_image_collection(tags: TagTable, cache: Cache, negative_count: int | None = None) -> ImageCollection:
    """Hash and check the images. Unreadable ones are skipped, and negatives beyond `negative_count` are reserved."""
    images = _filter_decodable(read_image_records(tags), cache)
    tagged = [image for image in images if not image.is_untagged]
    if not images or (any(image.labels for image in tags.images) and not any(image.classes for image in tagged)):
        raise TrackTransferError(f"{tags.root}: none of the tagged images can be read.")
    reserve = _select_reserve_negatives(tagged, negative_count)
    untagged = [image for image in images if image.is_untagged]
    readable_names = {image.name for image in images}
    return ImageCollection(
        tags.classes,
        tuple(image for image in tagged if image not in reserve),
        tuple(image for image in tagged if image in reserve),
        tuple(untagged),
        tuple(image.name for image in tags.images if image.name not in readable_names),
    )


def _select_reserve_negatives(images: Sequence[ImageRecord], count: int | None) -> set[ImageRecord]:
    """The negatives beyond `count` or the largest class's size, whichever is greater: mining needs that many."""
    if count is None:
        return set()
    class_sizes = Counter(tag for image in images for tag in image.tags)
    # Sampled by content, so that adding an image changes the sample by at most one.
    negatives = sorted((image for image in images if image.is_negative), key=lambda image: image.digest)
    return set(negatives[max([count, *class_sizes.values()]) :])


def _filter_decodable(images: Sequence[ImageRecord], cache: Cache) -> list[ImageRecord]:
    """Only decoding detects a truncated file. An empty cache entry records that a file decodes."""

    def try_decode(image: ImageRecord) -> bool:
        try:
            read_image(image.path, 1)
        except UnreadableFileError as error:
            skip_logger.warning("Skipping %s", error)
            return False
        cache.get_entry("readable", image.digest).write({})
        return True

    unchecked = [image for image in images if not cache.get_entry("readable", image.digest).exists()]
    is_decodable = dict(zip(unchecked, parallel_map(try_decode, unchecked, "Checking images"), strict=True))
    return [image for image in images if is_decodable.get(image, True)]
