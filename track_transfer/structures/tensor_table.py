"""Tables whose columns are tensors."""

from collections.abc import Iterator, Sequence
from typing import Self

import torch
from torch import Tensor


class TensorTable:
    """The base of a dataclass in which every field is a tensor with one row for each item."""

    def __len__(self) -> int:
        return len(next(iter(vars(self).values())))

    def __getitem__(self, rows: Tensor | slice) -> Self:
        return type(self)(*(column[rows] for column in vars(self).values()))

    @classmethod
    def join(cls, parts: Sequence[Self]) -> Self:
        """With no parts, the fields take their defaults."""
        return cls(*map(torch.cat, zip(*(vars(part).values() for part in parts), strict=True)))


def group_rows_by_value(values: Tensor) -> Iterator[tuple[int, Tensor]]:
    """Each distinct one of N integers, in rising order, with the rows that hold it."""
    distinct, counts = values.unique(return_counts=True)
    return zip(distinct.tolist(), values.argsort(stable=True).split(counts.tolist()), strict=True)


def empty_indices() -> Tensor:
    return torch.zeros(0, dtype=torch.long)


def empty_boxes() -> Tensor:
    return torch.zeros(0, 4)
