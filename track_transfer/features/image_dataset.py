"""A run's images together with the backbone's feature store."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

from track_transfer.datasets.tags import TagTable
from track_transfer.features.extractor import FeatureExtractor, FeatureMap
from track_transfer.features.image_collection import ImageCollection, load_image_collection
from track_transfer.features.image_collection import ImageRecord as ImageRecord
from track_transfer.utils.cache import CacheEntry
from track_transfer.utils.files import hash_values


@dataclass(frozen=True)
class ImageDataset(ImageCollection):
    """Any other model reads the same images through a separate `FeatureStore`."""

    extractor: FeatureExtractor

    @classmethod
    def from_collection(cls, collection: ImageCollection, extractor: FeatureExtractor) -> Self:
        groups = collection.images, collection.reserve_negatives, collection.untagged
        return cls(collection.classes, *groups, collection.skipped, extractor)

    @cached_property
    def key(self) -> str:
        """Changes with any image's name, content or tags, and with the backbone. It computes no features."""
        return hash_values(self.content_key, self.extractor.image_key)

    def precompute_features(self) -> Self:
        self.extractor.store.precompute(self.images, "Image features")
        return self

    def with_untagged(self) -> Self:
        """The untagged images are appended to `images`, whose indices stay the same. It computes no features."""
        return replace(self, images=self.images + self.untagged, untagged=())

    def with_reserve_negatives(self) -> Self:
        """The reserve negatives get their features and are appended to `images`, whose indices stay the same."""
        return replace(self, images=self.images + self.reserve_negatives, reserve_negatives=()).precompute_features()

    def load_features(self, index: int) -> FeatureMap:
        return FeatureMap.from_tensors(self.extractor.store.load(self.images[index]))


def load_image_dataset(tags: TagTable, extractor: FeatureExtractor, negatives: int | None = None) -> ImageDataset:
    """The readable images, with a sample of `negatives`, and with their features in the cache."""
    collection = load_image_collection(tags, extractor.cache, negatives)
    return ImageDataset.from_collection(collection, extractor).precompute_features()


def get_features_entry(digest: str, extractor: FeatureExtractor) -> CacheEntry:
    return extractor.store.get_entry(digest)
