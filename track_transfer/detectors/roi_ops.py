"""Pooling regions from a map, and the usual coding of one box against another."""

import torch
from torch import Tensor, nn

from track_transfer.structures.boxes import box_centers, box_sizes

OFFSET_SCALES = (10.0, 10.0, 5.0, 5.0)
MAX_LOG_GROWTH = 4.0


def pool_regions(maps: Tensor, boxes: Tensor, side: int) -> Tensor:
    """B x C x h x w maps and B x R x 4 boxes in cells -> B x R x C x side x side means.

    The mean over a bin is separable, so this is two matrix products. Their gradient is far cheaper on a CPU than
    RoIAlign's, and is deterministic on a GPU.
    """
    column_weights = compute_bin_weights(boxes[..., 0], boxes[..., 2], side, maps.shape[3]).to(maps.dtype)
    row_weights = compute_bin_weights(boxes[..., 1], boxes[..., 3], side, maps.shape[2]).to(maps.dtype)
    columns = column_weights.flatten(1, 2) @ maps.permute(0, 3, 2, 1).flatten(2)
    columns = columns.reshape(*column_weights.shape[:3], maps.shape[2], maps.shape[1]).transpose(2, 3).flatten(3)
    return (row_weights @ columns).unflatten(3, (side, maps.shape[1])).permute(0, 1, 4, 2, 3)


def build_region_layers(first: nn.Linear, second: nn.Linear, dropout: float) -> nn.Module:
    """Two fully connected layers on N x C x s x s pooled regions."""
    activations = [nn.Sequential(nn.ReLU(), nn.Dropout(dropout)) for _ in range(2)]
    return nn.Sequential(nn.Flatten(), first, activations[0], second, activations[1])


def encode_offsets(boxes: Tensor, targets: Tensor) -> Tensor:
    """The centre shifts and log size ratios (... x 4) that take `boxes` to `targets`."""
    size = box_sizes(boxes).clamp(min=1e-3)
    offsets = torch.cat(
        [(box_centers(targets) - box_centers(boxes)) / size, (box_sizes(targets).clamp(min=1e-3) / size).log()], -1
    )
    return offsets * offsets.new_tensor(OFFSET_SCALES)


def apply_offsets(boxes: Tensor, offsets: Tensor) -> Tensor:
    offsets = offsets / offsets.new_tensor(OFFSET_SCALES)
    centers = box_centers(boxes) + offsets[..., :2] * box_sizes(boxes)
    half = box_sizes(boxes) * offsets[..., 2:].clamp(max=MAX_LOG_GROWTH).exp() / 2
    return torch.cat([centers - half, centers + half], -1)


def compute_bin_weights(start: Tensor, stop: Tensor, bins: int, cells: int) -> Tensor:
    """Each cell's share of each bin: ... x bins x cells. Bins are at least a cell wide, which interpolates linearly."""
    step = ((stop - start) / bins)[..., None, None]
    centers = start[..., None, None] + step * (torch.arange(bins, device=start.device)[:, None] + 0.5)
    half, edges = step.clamp(min=1) / 2, torch.arange(cells, device=start.device)
    shares = (torch.minimum(centers + half, edges + 1) - torch.maximum(centers - half, edges)).clamp(min=0)
    return shares / shares.sum(-1, keepdim=True).clamp(min=1e-6)
