"""Saliency: what has no look-alike elsewhere in its image. The last resort for a class that nothing else locates."""

import torch
import torch.nn.functional as F
from torch import Tensor

# Tiled maps are pooled to this long side, in cells.
MAX_GRID_SIDE = 32
# Cells closer than this fraction of the long side may belong to the same object, and are not compared.
MIN_DISTANCE = 0.3
NEIGHBOR_COUNT = 8


def compute_saliency_map(tokens: Tensor) -> Tensor:
    """h x w x C -> h x w: one minus each token's mean cosine with its most similar distant tokens."""
    maps = F.avg_pool2d(tokens.float().permute(2, 0, 1), -(-max(tokens.shape[:2]) // MAX_GRID_SIDE), ceil_mode=True)
    grid, vectors = maps.shape[1:], maps.flatten(1).T
    vectors = F.normalize(vectors - vectors.mean(0), dim=1)
    positions = torch.cartesian_prod(*map(torch.arange, grid)) / max(grid)
    cosines = (vectors @ vectors.T).masked_fill(torch.cdist(positions, positions) < MIN_DISTANCE, -1)
    return 1 - cosines.topk(min(NEIGHBOR_COUNT, len(cosines))).values.mean(1).reshape(grid)
