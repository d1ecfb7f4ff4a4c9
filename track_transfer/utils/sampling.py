"""Choosing some of many, repeatably."""

from collections.abc import Sequence

import torch

from track_transfer.utils.files import hash_values


def sample_evenly[T](items: Sequence[T], count: int | None) -> list[T]:
    """At most `count` items, evenly spaced; None takes all."""
    if count is None or len(items) <= count:
        return list(items)
    return [items[(2 * index + 1) * len(items) // (2 * count)] for index in range(count)]


def derive_seed(*parts: object) -> int:
    """A seed of its own for each piece of work, so that results do not depend on which thread comes first."""
    return int(hash_values(*parts)[:15], 16)


def make_generator(*parts: object) -> torch.Generator:
    return torch.Generator().manual_seed(derive_seed(*parts))
