"""The mean of a map inside boxes and around them, from a summed-area table: constant time per box."""

import torch
import torch.nn.functional as F
from torch import Tensor

from track_transfer.structures.boxes import box_area, box_centers, box_sizes

SURROUND_SCALE = 1.5
# In cells. A thinner ring would lie in the same cells as a small box.
MIN_SURROUND_WIDTH = 0.75
# In cells. Below this, rounding errors in the table would dominate a box's sum.
MIN_BOX_SIDE = 0.25


def pool_with_surround(values: Tensor, boxes: Tensor) -> tuple[Tensor, Tensor]:
    """The K x C means of an h x w x C map inside K x 4 boxes (in fractions of it), and in a ring around each.

    A box that leaves no room for a ring gets the mean of the map as its surround.
    """
    maps = values.float().permute(2, 0, 1)[None]
    mean = maps.mean((2, 3), keepdim=True)
    # Centered, the table's entries stay small, and so do their rounding errors.
    table = F.pad((maps - mean).cumsum(2).cumsum(3), (1, 0, 1, 0))
    grid = boxes.new_tensor([values.shape[1], values.shape[0]])
    centers, half_sizes = box_centers(boxes), torch.maximum(box_sizes(boxes), MIN_BOX_SIDE / grid) / 2

    def integrate(extents: Tensor) -> tuple[Tensor, Tensor]:
        clipped = torch.cat([centers - extents, centers + extents], 1).clamp(0, 1)
        corners = clipped[:, [0, 1, 2, 1, 0, 3, 2, 3]].reshape(1, -1, 4, 2)
        samples = F.grid_sample(table, 2 * corners - 1, align_corners=True)[0]
        return (samples @ boxes.new_tensor([1, -1, -1, 1])).T, box_area(clipped)[:, None] * grid[0] * grid[1]

    inner_sums, inner_areas = integrate(half_sizes)
    outer_sums, outer_areas = integrate(
        torch.maximum(SURROUND_SCALE * half_sizes, half_sizes + MIN_SURROUND_WIDTH / grid)
    )
    surround = (outer_sums - inner_sums) / (outer_areas - inner_areas).clamp(min=MIN_BOX_SIDE)
    return inner_sums / inner_areas + mean.flatten(), surround + mean.flatten()
