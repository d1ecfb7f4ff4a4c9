"""Images to train on, whose pixels and tokens are fetched when needed, so that a large set fits in memory."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, partial

import numpy as np
from torch import Tensor

from track_transfer.datasets.images import read_image, resize_image
from track_transfer.features.extractor import FeatureExtractor
from track_transfer.features.image_dataset import ImageDataset
from track_transfer.parallel import parallel_batches
from track_transfer.structures.boxes import Size, get_size
from track_transfer.utils.cache import CacheEntry

Render = Callable[[], np.ndarray]


@dataclass(frozen=True)
class ImageView:
    """`pixels` gives the uint8 H x W x 3 image at the backbone's input `size`; `tokens` its frozen h x w x C map."""

    size: Size
    pixels: Render
    tokens: Callable[[], Tensor]


def make_image_view(dataset: ImageDataset, index: int) -> ImageView:
    image = dataset.images[index]
    size = dataset.extractor.get_image_size(image.size)
    return ImageView(
        size,
        lambda: resize_image(read_image(image.path, max(size)).pixels, size),
        lambda: dataset.load_features(index).tokens,
    )


def make_array_view(image: np.ndarray, extractor: FeatureExtractor) -> ImageView:
    """A view of a uint8 H x W x 3 image, which keeps its size. Its tokens are computed once, on first use."""
    return ImageView(get_size(image), lambda: image, cache(lambda: extractor.extract_image_features([image])[0].tokens))


def make_rendered_views(
    renders: Sequence[Render], extractor: FeatureExtractor, description: str, precompute: bool = True
) -> list[ImageView]:
    """Views of images that are rendered at an input size. Their tokens are cached by the content of the pixels."""

    def load_tokens(render: Render, entry: CacheEntry) -> Tensor:
        return entry.get_or_compute(lambda: {"tokens": _extract_tokens([render()], extractor)[0]})["tokens"]

    def prepare_batch(batch: Sequence[int]) -> list[tuple[Size, CacheEntry]]:
        images = [renders[index]() for index in batch]
        entries = [extractor.get_entry(image) for image in images]
        if uncached_rows := [row for row, entry in enumerate(entries) if precompute and not entry.exists()]:
            for row, grid in zip(
                uncached_rows, _extract_tokens([images[row] for row in uncached_rows], extractor), strict=True
            ):
                entries[row].write({"tokens": grid})
        return [(get_size(image), entry) for image, entry in zip(images, entries, strict=True)]

    # The items are indices, so that a cluster receives the renders once and not with each task.
    prepared = parallel_batches(prepare_batch, range(len(renders)), extractor.batch_size, description)
    return [
        ImageView(size, render, partial(load_tokens, render, entry))
        for render, (size, entry) in zip(renders, prepared, strict=True)
    ]


def stack_padded(grids: Sequence[Tensor]) -> Tensor:
    """Stacks h x w x C grids, with zeros to their right and below."""
    batch = grids[0].new_zeros(len(grids), *(max(grid.shape[axis] for grid in grids) for axis in range(3)))
    for padded, grid in zip(batch, grids, strict=True):
        padded[: grid.shape[0], : grid.shape[1]] = grid
    return batch


def _extract_tokens(images: Sequence[np.ndarray], extractor: FeatureExtractor) -> list[Tensor]:
    return [features.tokens for features in extractor.extract_features(images, max(images[0].shape[:2]))]
