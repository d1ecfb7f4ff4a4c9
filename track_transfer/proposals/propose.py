"""Proposals by the recipe's method: N x 4 boxes as fractions of the image."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

import numpy as np
from torch import Tensor

from track_transfer.datasets.images import read_image
from track_transfer.features.image_dataset import ImageDataset
from track_transfer.proposals.grouping import group_tokens
from track_transfer.settings import ProposalSettings


class Proposer(Protocol):
    @property
    def key(self) -> object:
        """The settings that it reads."""

    @property
    def uses_tokens(self) -> bool: ...

    @property
    def settings(self) -> ProposalSettings: ...

    def __call__(self, pixels: Callable[[], np.ndarray], tokens: Callable[[], Tensor]) -> Tensor:
        """Calls only the one of `pixels` and `tokens` that it needs."""


@dataclass(frozen=True)
class TokenGrouping:
    settings: ProposalSettings
    uses_tokens = True

    @property
    def key(self) -> object:
        return self.settings.model_dump(exclude={"long_side"})

    def __call__(self, pixels: Callable[[], np.ndarray], tokens: Callable[[], Tensor]) -> Tensor:
        return group_tokens(tokens(), self.settings.count)


def load_proposals(dataset: ImageDataset, index: int, proposer: Proposer) -> Tensor:
    """An image's proposals, from the cache if they are there."""
    image = dataset.images[index]

    def compute() -> Tensor:
        return proposer(
            lambda: read_image(image.path, proposer.settings.long_side).pixels,
            lambda: dataset.load_features(index).tokens,
        )

    features = dataset.extractor.image_key if proposer.uses_tokens else None
    entry = dataset.extractor.cache.get_entry("proposals", image.digest, proposer.key, features)
    return entry.get_or_compute(lambda: {"boxes": compute()})["boxes"]
