"""Covering a large grid with overlapping windows."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import batched, pairwise, product

import numpy as np
import torch
from torch import Tensor

from track_transfer.structures.sizes import Size

OVERLAP = 4  # In cells.


@dataclass(frozen=True)
class TileSpan:
    """Along one axis: a window covers cells `start` to `stop`, and supplies `core_start` to `core_stop`."""

    start: int
    stop: int
    core_start: int
    core_stop: int

    @property
    def core(self) -> slice:
        """The cells that the window supplies to the joined map, relative to `start`."""
        return slice(self.core_start - self.start, self.core_stop - self.start)


def compute_tile_spans(cell_count: int, window: int) -> list[TileSpan]:
    """The fewest evenly spaced windows that cover `cell_count` cells. Cores meet in the middle of each overlap."""
    if cell_count <= window:
        return [TileSpan(0, cell_count, 0, cell_count)]
    overlap = min(OVERLAP, window // 2)
    count = math.ceil((cell_count - overlap) / (window - overlap))
    starts = [index * (cell_count - window) // (count - 1) for index in range(count)]
    boundaries = [0, *((left + window + right) // 2 for left, right in pairwise(starts)), cell_count]
    return [TileSpan(start, start + window, *core) for start, core in zip(starts, pairwise(boundaries), strict=True)]


class TileGrid:
    """Equally sized tiles of about `tile_side` pixels, over an image whose sides are multiples of `stride`."""

    def __init__(self, size: Size, tile_side: int, stride: int) -> None:
        columns, rows = (compute_tile_spans(side // stride, round(tile_side / stride)) for side in size)
        self.stride, self.column_count, self.spans = stride, len(columns), list(product(rows, columns))

    def split_image[Pixels: (np.ndarray, Tensor)](self, image: Pixels) -> list[Pixels]:
        """The tiles of an H x W x 3 image, in row-major order."""
        stride = self.stride
        return [image[y.start * stride : y.stop * stride, x.start * stride : x.stop * stride] for y, x in self.spans]

    def join_maps(self, maps: Sequence[Tensor] | Tensor) -> Tensor:
        """The tiles' h x w x C maps as one map of the image."""
        cores = [maps[index][y.core, x.core] for index, (y, x) in enumerate(self.spans)]
        return torch.cat([torch.cat(row, 1) for row in batched(cores, self.column_count, strict=True)])
