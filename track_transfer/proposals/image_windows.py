"""The crops on which the box model runs: the whole image, and overlapping tiles of a large one."""

import math
from collections.abc import Sequence
from dataclasses import replace
from itertools import product

import numpy as np
import torch
from torch import Tensor

from track_transfer.proposals.candidates import Candidates
from track_transfer.structures.boxes import Size, box_sizes, full_image_box, rescale_boxes

# Images are decoded at this long side per tile, which is the default model's input size.
TILE_SIDE = 768
TILE_OVERLAP = 0.15
# A box within this fraction of a tile's inner edge is cut off there.
EDGE_MARGIN = 0.005


class ImageWindows:
    """The windows of an image of `size`, with up to `tiles` tiles along its long side."""

    def __init__(self, size: Size, tiles: int) -> None:
        self.boxes = _compute_window_boxes(size, tiles)
        # Python integers, which an ONNX graph takes as constants.
        self._pixel_boxes: list[list[int]] = rescale_boxes(self.boxes, (1, 1), size).round().int().tolist()

    def __len__(self) -> int:
        return len(self._pixel_boxes)

    def crop_image[Pixels: (np.ndarray, Tensor)](self, image: Pixels) -> list[Pixels]:
        return [image[y1:y2, x1:x2] for x1, y1, x2, y2 in self._pixel_boxes]

    def join_candidates(self, outputs: Sequence[Candidates]) -> Candidates:
        """The candidates of each crop as those of the image."""
        whole, *tiles = outputs
        return Candidates.join([whole, *(_map_to_image(self.boxes[row], tile) for row, tile in enumerate(tiles, 1))])


def _compute_window_boxes(size: Size, tiles: int) -> Tensor:
    """W x 4, in fractions of the image: all of it, then overlapping tiles, which enlarge it at most twofold."""
    tiles = min(tiles, 2 * max(size) // TILE_SIDE)
    if tiles <= 1:
        return full_image_box((1, 1))
    counts = [math.ceil(tiles * side / max(size) - TILE_OVERLAP) or 1 for side in size]
    width, height = (1 / (count - (count - 1) * TILE_OVERLAP) for count in counts)
    corners = product(torch.linspace(0, 1 - width, counts[0]), torch.linspace(0, 1 - height, counts[1]))
    return torch.tensor([[0, 0, 1, 1], *([x, y, x + width, y + height] for x, y in corners)])


def _map_to_image(window: Tensor, candidates: Candidates) -> Candidates:
    """Drops the boxes that the window cuts off: an overlapping tile, or the whole image, shows those objects."""
    image_edges = torch.tensor([0.0, 0, 1, 1])
    is_inner_edge = (window - image_edges).abs() > EDGE_MARGIN
    candidates = candidates[~(((candidates.boxes - image_edges).abs() < EDGE_MARGIN) & is_inner_edge).any(1)]
    return replace(candidates, boxes=candidates.boxes * box_sizes(window).repeat(2) + window[:2].repeat(2))
