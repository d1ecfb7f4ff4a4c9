"""Images' proposals with their descriptors: what mining searches."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from track_transfer.config import Config
from track_transfer.features.image_dataset import ImageDataset
from track_transfer.features.projection import Projection
from track_transfer.features.pyramid import pool_boxes
from track_transfer.parallel import parallel_map
from track_transfer.proposals.propose import Proposer, load_proposals
from track_transfer.utils.cache import CacheEntry, Tensors

PCA_IMAGES = 300
PCA_TOKEN_STEP = 7


@dataclass(frozen=True)
class RegionBank:
    """The regions of P images, whose indices are `images`.

    `boxes` is P x R x 4, in fractions of each image, and `descriptors` is P x R x D. An image's first `counts` regions
    are distinct; the rest are padding that repeats them.
    """

    images: Tensor
    boxes: Tensor
    descriptors: Tensor
    counts: Tensor


@dataclass(frozen=True)
class RegionEncoder:
    """Computes and caches the descriptors of a run's regions. `key` identifies their projection and settings."""

    dataset: ImageDataset
    config: Config
    proposer: Proposer
    key: str
    projection: Projection

    @staticmethod
    def fit(dataset: ImageDataset, config: Config, proposer: Proposer) -> RegionEncoder:
        sample, mining = sample_pca_images(dataset), config.mining

        def compute() -> Tensors:
            tokens = [dataset.load_features(index).tokens.flatten(0, 1)[::PCA_TOKEN_STEP].clone() for index in sample]
            projection = Projection.fit(torch.cat(tokens), mining.dimensions)
            return {"mean": projection.mean, "basis": projection.basis}

        settings = [proposer.key, mining.proposals, mining.dimensions, mining.grid]
        digests = [dataset.images[index].digest for index in sample]
        entry = dataset.extractor.cache.get_entry("projections", digests, dataset.extractor.image_key, settings)
        stored = entry.get_or_compute(compute)
        return RegionEncoder(dataset, config, proposer, entry.key, Projection(stored["mean"], stored["basis"]))

    def extract_features(self, tokens: Tensor, boxes: Tensor) -> Tensor:
        """Descriptors, comparable with a bank's, of N x 4 boxes on any h x w x C map."""
        return pool_boxes([self.projection(tokens)], boxes, (self.config.mining.grid, self.config.mining.grid))

    def extract_image_features(self, index: int, boxes: Tensor) -> Tensor:
        """Descriptors of N x 4 boxes in an image of the dataset."""
        return self.extract_features(self.dataset.load_features(index).tokens, boxes)

    def load_proposals(self, index: int) -> Tensor:
        return load_proposals(self.dataset, index, self.proposer)[: self.config.mining.proposals]

    def precompute(self, indices: Sequence[int]) -> None:
        """Fill the cache for these images, on every core."""
        missing = [index for index in indices if not self._get_entry(index).exists()]
        parallel_map(lambda index: self._get_entry(index).write(self._compute_regions(index)), missing, "Regions")

    def load_bank(self, indices: Sequence[int]) -> RegionBank:
        stored = [self._get_entry(index).get_or_compute(partial(self._compute_regions, index)) for index in indices]
        counts = torch.tensor([len(tensors["boxes"]) for tensors in stored])
        slots = torch.arange(int(counts.max()))
        boxes = torch.stack([tensors["boxes"][slots % len(tensors["boxes"])] for tensors in stored])
        first = stored[0]["descriptors"]
        descriptors = first.new_empty(len(stored), len(slots), first.shape[1])
        for row, tensors in enumerate(stored):
            descriptors[row] = tensors.pop("descriptors")[slots % counts[row]]
        return RegionBank(torch.tensor(indices), boxes, descriptors, counts)

    def _get_entry(self, index: int) -> CacheEntry:
        return self.dataset.extractor.cache.get_entry("regions", self.dataset.images[index].digest, self.key)

    def _compute_regions(self, index: int) -> Tensors:
        boxes = self.load_proposals(index)
        return {
            "boxes": boxes,
            "descriptors": self.extract_image_features(index, boxes).to(self.dataset.extractor.dtype),
        }


def sample_pca_images(dataset: ImageDataset) -> list[int]:
    """Sampled by digest, so that adding an image to a large set seldom changes the PCA and invalidates the cache."""
    return sorted(range(len(dataset.images)), key=lambda index: dataset.images[index].digest)[:PCA_IMAGES]
