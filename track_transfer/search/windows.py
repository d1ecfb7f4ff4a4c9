"""Every window of one shape in many frames."""

from collections.abc import Sequence
from functools import lru_cache

import torch
import torch.nn.functional as F
from torch import Tensor

NORM_BLOCK = 2**13


class Windows:
    """Every rows x columns window of F frames' pyramids, numbered frame by frame.

    Only the cells are stored; a window's vector is gathered when it is needed. `frames` (N) and `boxes` (N x 4, in
    fractions of the frame) describe the windows, and `counts` and `starts` (F) the frames.
    """

    def __init__(self, pyramids: Sequence[Sequence[Tensor]], shape: tuple[int, int], device: torch.device) -> None:
        usable_pyramids = [_select_usable_levels(pyramid, shape) for pyramid in pyramids]
        layouts, boxes = zip(
            *(_compute_layout(tuple(level.shape[:2] for level in entry), shape) for entry in usable_pyramids),
            strict=True,
        )
        cell_counts = torch.tensor(
            [sum(level.shape[0] * level.shape[1] for level in entry) for entry in usable_pyramids], device=device
        )
        self.cells = torch.cat([level.flatten(0, 1) for entry in usable_pyramids for level in entry]).to(device)
        self.counts = torch.tensor([len(entry) for entry in boxes], device=device)
        self.starts, self.frames = self.counts.cumsum(0) - self.counts, torch.repeat_interleave(self.counts)
        self.boxes, (first_cells, self._widths) = torch.cat(boxes).to(device), torch.cat(layouts, 1).to(device)
        self._first_cells = first_cells + (cell_counts.cumsum(0) - cell_counts)[self.frames]
        # For a level of each width, how far a window's cells lie from its first.
        ys, xs = torch.cartesian_prod(*map(torch.arange, shape)).to(device).T
        self._offsets = torch.arange(int(self._widths.max()) + 1, device=device)[:, None] * ys + xs
        squared_norms = self.cells.norm(dim=1, keepdim=True).float().square()
        blocks = torch.arange(len(self), device=device).split(NORM_BLOCK)
        sums = [F.embedding_bag(self.get_cell_indices(ids), squared_norms, mode="sum") for ids in blocks]
        self.norms = torch.cat(sums)[:, 0].sqrt().clamp(min=1e-6)

    def __len__(self) -> int:
        return len(self.frames)

    def get_frame_windows(self, frames: Tensor) -> Tensor:
        """The indices of B frames' windows: B x M. A frame with fewer than M repeats its last."""
        slots = torch.arange(int(self.counts[frames].max()), device=frames.device)
        return self.starts[frames, None] + slots.minimum(self.counts[frames, None] - 1)

    def get_vectors(self, ids: Tensor) -> Tensor:
        """The unit-length float32 vectors of these windows: ... -> ... x D."""
        return F.embedding(self.get_cell_indices(ids), self.cells).flatten(-2).float().div_(self.norms[ids, None])

    def get_cell_indices(self, ids: Tensor) -> Tensor:
        """The rows of `cells` that make up each window: ... -> ... x (rows * columns)."""
        return F.embedding(self._widths.take(ids), self._offsets).add_(self._first_cells.take(ids)[..., None])


@lru_cache(256)
def _compute_layout(sizes: tuple[torch.Size, ...], shape: tuple[int, int]) -> tuple[Tensor, Tensor]:
    """For a pyramid with levels of these sizes: each window's first cell and level width (2 x M), and box (M x 4)."""
    (rows, columns), layouts, boxes, offset = shape, [], [], 0
    for height, width in sizes:
        ys, xs = torch.cartesian_prod(torch.arange(height - rows + 1), torch.arange(width - columns + 1)).T
        layouts.append(torch.stack([offset + ys * width + xs, torch.full_like(xs, width)]))
        boxes.append(torch.stack([xs, ys, xs + columns, ys + rows], 1) / torch.tensor([width, height] * 2))
        offset += height * width
    return torch.cat(layouts, 1), torch.cat(boxes)


def _select_usable_levels(pyramid: Sequence[Tensor], shape: tuple[int, int]) -> list[Tensor]:
    """A frame too small for the template is stretched, so that every frame has a window."""
    if levels := [level for level in pyramid if level.shape[0] >= shape[0] and level.shape[1] >= shape[1]]:
        return levels
    size = [max(sides) for sides in zip(pyramid[0].shape[:2], shape, strict=True)]
    return [F.interpolate(pyramid[0].permute(2, 0, 1)[None], size, mode="bilinear")[0].permute(1, 2, 0)]
