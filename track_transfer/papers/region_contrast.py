"""Region features that show a box's extent, for a backbone whose tokens do not.

Every token of a transformer knows its object's class, so the mean inside a box is no lower for a part than for the
whole. The difference is outside: a part is surrounded by more of the same.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from track_transfer.detectors.roi_ops import compute_bin_weights, pool_regions
from track_transfer.structures.boxes import box_area, box_sizes, clip_boxes, scale_boxes

# The surround extends the box by this fraction of its size on each side, and by at least one cell.
SURROUND_MARGIN = 0.25
# The mean of a few cells stands out by chance, so contrast is weighted by this power of the box's area.
AREA_EXPONENT = 0.35
# The layout's bins per side. The outer ones lie outside the box.
LAYOUT_SIDE = 6
# These bring the parts of the descriptor to a similar magnitude, for maps of unit variance.
CONTRAST_GAIN, LAYOUT_GAIN = 2.0, 3.0
SHAPE_DIMENSIONS = LAYOUT_SIDE**2 + 2


def describe_regions(maps: Tensor, boxes: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The mean inside, the contrast and the shape of B x R x 4 boxes, in cells of B x C x h x w maps.

    The first two are B x R x C. The shape, B x R x SHAPE_DIMENSIONS, is independent of the class: where in and around
    the box the cells resemble its mean, and the box's log size.
    """
    mean = maps.mean((2, 3), keepdim=True)
    # Centered, whatever the whole image shows cancels, and so does all that lies beyond its border.
    centered, grid = maps - mean, (maps.shape[3], maps.shape[2])
    margins = (SURROUND_MARGIN * box_sizes(boxes)).clamp(min=1)
    outer = boxes + torch.cat([-margins, margins], -1)
    visible_outer = clip_boxes(outer, grid)
    inside, outer_mean = pool_regions(centered, torch.cat([boxes, visible_outer], 1), 1).flatten(2).chunk(2, 1)
    area, outer_area, visible_area = (box_area(regions)[..., None] for regions in (boxes, outer, visible_outer))
    surround = (outer_mean * visible_area - inside * area) / (outer_area - area)
    contrast = CONTRAST_GAIN * (inside - surround) * (area / (grid[0] * grid[1])) ** AREA_EXPONENT
    layout = _compute_layout(centered.detach(), boxes, inside.detach())
    # In units of half the map's short side, so that a typical object has a log size of about 0.
    log_sizes = (2 * box_sizes(boxes).clamp(min=0.5) / min(grid)).log()
    return inside + mean.flatten(1)[:, None], contrast, torch.cat([LAYOUT_GAIN * layout, log_sizes], -1)


def _compute_layout(maps: Tensor, boxes: Tensor, inside: Tensor) -> Tensor:
    """B x R x LAYOUT_SIDE²: the cells' cosine similarity to B x R x C `inside`, in a grid on each enlarged box."""
    similarities = torch.einsum("brc,bchw->brhw", F.normalize(inside, dim=2), F.normalize(maps, dim=1))
    x1, y1, x2, y2 = scale_boxes(boxes, LAYOUT_SIDE / (LAYOUT_SIDE - 2)).unbind(-1)
    row_weights = compute_bin_weights(y1, y2, LAYOUT_SIDE, maps.shape[2])
    return (row_weights @ similarities @ compute_bin_weights(x1, x2, LAYOUT_SIDE, maps.shape[3]).mT).flatten(2)
