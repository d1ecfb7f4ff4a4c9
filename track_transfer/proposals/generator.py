"""The interface of the two kinds of candidate generator."""

from collections.abc import Sequence
from typing import Protocol

import numpy as np
from torch import Tensor

from track_transfer.features.image_dataset import ImageDataset
from track_transfer.proposals.candidates import Candidates
from track_transfer.utils.cache import Cache


class CandidateGenerator(Protocol):
    @property
    def image_side(self) -> int:
        """The maximum input resolution along an image's long side, in pixels."""

    def precompute(self, dataset: ImageDataset) -> None:
        """Fill the cache for `dataset.images`."""

    def load(self, dataset: ImageDataset, index: int) -> Candidates: ...

    def embed_names(self, names: Sequence[str], cache: Cache) -> Tensor:
        """Q x E text embeddings, in the space of `Candidates.embeddings`."""

    def generate(self, images: Sequence[np.ndarray], tokens: Sequence[Tensor]) -> list[Candidates]:
        """For uint8 H x W x 3 images and their h x w x C tokens, without the cache."""
