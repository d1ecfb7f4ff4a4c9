"""One model's outputs for image files, cached by the model's key and each image's digest."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from track_transfer.datasets.images import read_image
from track_transfer.features.image_collection import ImageRecord
from track_transfer.parallel import parallel_batches
from track_transfer.utils.cache import Cache, CacheEntry, Tensors


class ImageModel(Protocol):
    """A frozen model. Only `compute_tensors` may load its weights (see `parallel.lazy.Lazy`)."""

    @property
    def image_key(self) -> str:
        """A hash of every weight and setting that the output depends on, the tile count included."""

    @property
    def image_side(self) -> int:
        """The long side, in pixels, at which images are decoded for the model."""

    @property
    def batch_size(self) -> int: ...

    def compute_tensors(self, images: Sequence[np.ndarray]) -> list[Tensors]:
        """The output for each whole uint8 H x W x 3 image. A model that tiles merges its tiles here."""


@dataclass(frozen=True)
class FeatureStore:
    """`kind` is a key of `utils.cache.CACHE_VERSIONS`. Images with the same content share one entry."""

    cache: Cache
    kind: str
    model: ImageModel

    def get_entry(self, digest: str) -> CacheEntry:
        return self.cache.get_entry(self.kind, digest, self.model.image_key)

    def precompute(self, images: Sequence[ImageRecord], description: str) -> None:
        """Compute the missing entries, in batches, on the parallel map."""

        def store_batch(batch: Sequence[ImageRecord]) -> list[None]:
            for image, tensors in zip(batch, self._compute_batch(batch), strict=True):
                self.get_entry(image.digest).write(tensors)
            return [None] * len(batch)

        missing = {image.digest: image for image in images if not self.get_entry(image.digest).exists()}
        parallel_batches(store_batch, list(missing.values()), self.model.batch_size, description)

    def load(self, image: ImageRecord) -> Tensors:
        """The image's entry, which is computed if it is missing or damaged."""
        return self.get_entry(image.digest).get_or_compute(lambda: self._compute_batch([image])[0])

    def _compute_batch(self, images: Sequence[ImageRecord]) -> list[Tensors]:
        return self.model.compute_tensors([read_image(image.path, self.model.image_side).pixels for image in images])
