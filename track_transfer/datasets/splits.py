"""A validation split that keeps near-duplicates, bursts and the frames of one video on one side."""

import logging
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from itertools import pairwise
from pathlib import Path, PurePosixPath

import cv2
import numpy as np
from PIL import ExifTags, Image
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from track_transfer.datasets.images import resize_image
from track_transfer.datasets.names import natural_sort_key
from track_transfer.datasets.video_discovery import VIDEO_SUFFIXES
from track_transfer.utils.files import hash_values

logger = logging.getLogger(__name__)

THUMBNAIL_SIDE, HASH_SIDE = 64, 16
# Hamming distances between 256-bit hashes. Unrelated images differ in about 128 bits.
DUPLICATE_DISTANCE, CONSECUTIVE_DISTANCE = 32, 64
BURST_GAP_SECONDS = 5
SEARCH_BATCH_SIZE = 256
TIMESTAMP = re.compile(r"((?:19|20)\d\d)[-_:]?(\d\d)[-_:]?(\d\d)[-_ T]?(\d\d)[-_:.]?(\d\d)[-_:.]?(\d\d)")
_VIDEO_SUFFIX = "|".join(sorted(suffix[1:] for suffix in VIDEO_SUFFIXES))
# Matches the part of a name that identifies a video: walk.mp4/000012.jpg, walk_mp4-12.jpg, walk/frame_12.jpg.
VIDEO_PREFIX = re.compile(rf".*[._](?:{_VIDEO_SUFFIX})(?=[-_/]+\d)|.*(?<![a-z])frame(?=[-_ ]?\d)", re.IGNORECASE)


@dataclass(frozen=True)
class ImageFingerprint:
    """`perceptual_hash` is 32 uint8. `capture` is the camera and the time. Equal `group` values share a split."""

    name: str
    perceptual_hash: np.ndarray
    capture: tuple[str, datetime] | None = None
    group: str | None = None


def compute_fingerprint(name: str, path: Path, pixels: np.ndarray, group: str | None = None) -> ImageFingerprint:
    """The hash compares the lowest DCT frequencies of the upright H x W x 3 `pixels` with their median."""
    gray = resize_image(cv2.cvtColor(pixels, cv2.COLOR_RGB2GRAY), (THUMBNAIL_SIDE, THUMBNAIL_SIDE))
    frequencies = cv2.dct(gray.astype(np.float32))[:HASH_SIDE, :HASH_SIDE]
    return ImageFingerprint(name, np.packbits(frequencies > np.median(frequencies)), read_capture(name, path), group)


def select_validation_images(images: Sequence[ImageFingerprint], fraction: float, seed: int) -> set[str]:
    """Each group draws its side from its first name, so added images move others only by joining or outgrowing groups.

    Large groups could fill or empty the split, so its size is kept between a quarter and twice the requested one.
    """
    if not fraction or not images:
        return set()
    groups = sorted((int(hash_values(seed, group[0])[:8], 16) / 16**8, group) for group in group_images(images))
    min_count = int(fraction / 4 * len(images))
    max_count = min(2 * fraction, (1 + fraction) / 2) * len(images)
    selected: set[str] = set()
    for draw, group in groups:
        if (draw < fraction or len(selected) < min_count) and len(selected) + len(group) <= max_count:
            selected.update(group)
    if len(selected) < min_count:
        logger.warning(
            "The validation split has only %d of %d images: %d belong to one video, burst, group or set of "
            "near-duplicates, which is not divided. Validate on images of another scene.",
            *(len(selected), len(images), max(len(group) for _, group in groups)),
        )
    return selected


def group_images(images: Sequence[ImageFingerprint]) -> list[list[str]]:
    """The connected components of all links between images, each as names in natural order."""
    images = sorted(images, key=lambda image: natural_sort_key(image.name))
    hashes = np.stack([image.perceptual_hash for image in images])
    links = np.array([*_link_by_key(images), *_link_bursts(images), *_link_consecutive(images)], int).reshape(-1, 2)
    labels = _merge_components(np.arange(len(images)), *links.T)
    # Not FAISS, which can crash beside torch on macOS.
    words = np.ascontiguousarray(hashes.view(np.uint64).T)
    for start in range(0, len(images), SEARCH_BATCH_SIZE):  # In batches, since N duplicates make N * N links.
        stop = start + SEARCH_BATCH_SIZE
        distances = np.bitwise_count(words[:, start:stop, None] ^ words[:, None, :stop]).sum(0, np.uint16)
        queries, neighbors = np.nonzero(distances <= DUPLICATE_DISTANCE)
        labels = _merge_components(labels, start + queries, neighbors)
    groups = defaultdict(list)
    for image, label in zip(images, labels.tolist(), strict=True):
        groups[label].append(image.name)
    return list(groups.values())


def _merge_components(labels: np.ndarray, first: np.ndarray, second: np.ndarray) -> np.ndarray:
    graph = coo_array((np.ones(len(first)), (labels[first], labels[second])), shape=(len(labels), len(labels)))
    return connected_components(graph, directed=False)[1][labels]


def _link_by_key(images: Sequence[ImageFingerprint]) -> Iterator[tuple[int, int]]:
    first_index: dict[tuple[str, str], int] = {}
    for index, image in enumerate(images):
        if image.group:
            yield first_index.setdefault(("group", image.group), index), index
        if video := VIDEO_PREFIX.match(image.name):
            yield first_index.setdefault(("video", video[0]), index), index


def _link_bursts(images: Sequence[ImageFingerprint]) -> Iterator[tuple[int, int]]:
    captures = sorted((*image.capture, index) for index, image in enumerate(images) if image.capture)
    for (camera, time, index), (next_camera, next_time, next_index) in pairwise(captures):
        if camera == next_camera and (next_time - time).total_seconds() <= BURST_GAP_SECONDS:
            yield index, next_index


def _link_consecutive(images: Sequence[ImageFingerprint]) -> Iterator[tuple[int, int]]:
    """Neighbors in a numbered sequence need less similarity than arbitrary pairs."""
    for index, (image, following) in enumerate(pairwise(images)):
        distance = np.bitwise_count(image.perceptual_hash ^ following.perceptual_hash).sum()
        if distance <= CONSECUTIVE_DISTANCE and re.split(r"\d+", image.name) == re.split(r"\d+", following.name):
            yield index, index + 1


def read_capture(name: str, path: Path) -> tuple[str, datetime] | None:
    """The camera and the time, from EXIF or else the name. The directory replaces a missing serial number."""
    tags = ExifTags.Base
    # Cameras without a clock write zeros, and damaged EXIF makes Pillow raise nearly every type of exception.
    with suppress(Exception), Image.open(path) as image:
        exif = Image.Image.getexif(image)  # The PNG reader's override would decode the pixels.
        details = exif.get_ifd(ExifTags.IFD.Exif)
        camera = f"{exif.get(tags.Model)} {details.get(tags.BodySerialNumber) or PurePosixPath(name).parent}"
        if match := TIMESTAMP.search(str(details.get(tags.DateTimeOriginal))):
            return camera, datetime.fromisoformat("{}{}{}T{}{}{}".format(*match.groups()))
    with suppress(ValueError):
        if match := TIMESTAMP.search(name):
            return name[: match.start()], datetime.fromisoformat("{}{}{}T{}{}{}".format(*match.groups()))
    return None
