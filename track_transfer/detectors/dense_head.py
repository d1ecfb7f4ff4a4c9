"""The dense head: every cell predicts class scores and a box. Boxes here are in cells."""

import math
from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torchvision.ops import generalized_box_iou_loss

from track_transfer.detectors.targets import TrainingTarget
from track_transfer.structures.boxes import Detections, Size, box_area, box_centers, box_iou, box_sizes
from track_transfer.structures.losses import Losses

PRIOR_SCORE = 0.01
# Cells in this central fraction of a box's width and height answer for it.
CENTER_FRACTION = 0.6
BOX_WEIGHT = 2.0


class DenseHead(nn.Module):
    def __init__(self, width: int, class_count: int) -> None:
        super().__init__()
        self.classify = nn.Conv2d(width, class_count, 1)
        self.regress = nn.Conv2d(width, 4, 3, padding=1)
        for layer, bias in (self.classify, math.log(PRIOR_SCORE)), (self.regress, 0.0):
            assert layer.bias is not None
            nn.init.normal_(layer.weight, std=0.005)
            nn.init.constant_(layer.bias, bias)

    def forward(self, maps: Tensor) -> tuple[Tensor, Tensor]:
        """B x C x h x w -> logits B x hw x classes, and boxes B x hw x 4."""
        logits = self.classify(maps).float().flatten(2).transpose(1, 2)
        # Regressed at a quarter of the gain, since an exponential magnifies every step of the optimiser.
        distances = (self.regress(maps).float().flatten(2).transpose(1, 2) / 4 + 1).clamp(max=6).exp()
        cells = compute_cell_centers(maps)
        return logits, torch.cat([cells - distances[..., :2], cells + distances[..., 2:]], -1)


def compute_cell_centers(maps: Tensor) -> Tensor:
    """The hw x 2 (x, y) of ... x h x w maps."""
    ys, xs = (torch.arange(side, device=maps.device) + 0.5 for side in maps.shape[-2:])
    return torch.stack(torch.meshgrid(xs, ys, indexing="xy"), -1).flatten(0, 1)


def assign_cells(cells: Tensor, boxes: Tensor) -> Tensor:
    """The row of N x 4 `boxes` that each of M x 2 cells answers for, or -1. The smallest box wins a contested cell."""
    if not len(boxes):
        return torch.full((len(cells),), -1, device=cells.device)
    # At least half a cell, so that the smallest box has one too.
    radius = (box_sizes(boxes) * CENTER_FRACTION / 2).clamp(min=0.5)
    central = ((cells[:, None] - box_centers(boxes)).abs() <= radius).all(2)
    return box_area(boxes).where(central, torch.inf).argmin(1).where(central.any(1), -1)


def quality_focal_loss(logits: Tensor, quality: Tensor) -> Tensor:
    """Per element: cross-entropy to a soft target, scaled by the squared error (Li et al., Generalized Focal Loss)."""
    return F.binary_cross_entropy_with_logits(logits, quality, reduction="none") * (logits.sigmoid() - quality).square()


def compute_dense_losses(
    logits: Tensor, boxes: Tensor, cells: Tensor, targets: Sequence[TrainingTarget], grids: Sequence[Size]
) -> Losses:
    """Scores learn their own box's IoU with the label. `grids` gives each image's size within the padded batch."""
    is_counted = (cells < cells.new_tensor(grids)[:, None]).all(2, keepdim=True)
    weights = (is_counted & ~torch.stack([_find_excluded_cells(cells, target) for target in targets])).to(logits.dtype)
    owners = torch.stack([assign_cells(cells, target.labels.boxes) for target in targets])
    at = (owners >= 0).nonzero(as_tuple=True)
    first_rows = owners.new_tensor([0, *accumulate(len(target.labels) for target in targets)])
    labels, rows = Detections.join([target.labels for target in targets]), first_rows[at[0]] + owners[at]
    # Large objects have hundreds of cells; the root keeps them from drowning the small ones.
    cell_counts = torch.zeros_like(labels.classes).index_add(0, rows, torch.ones_like(rows))
    label = replace(labels, scores=labels.scores / cell_counts.sqrt())[rows]
    relative_scores = label.scores / label.scores.mean() if len(label) else label.scores
    quality = torch.zeros_like(logits)
    quality[*at, label.classes] = box_iou(boxes[at].detach(), label.boxes)
    weights[*at, label.classes] = relative_scores
    count = max(len(label), len(targets))
    return {
        "class": (quality_focal_loss(logits, quality) * weights).sum() / count,
        "box": BOX_WEIGHT * (generalized_box_iou_loss(boxes[at], label.boxes) * relative_scores).sum() / count,
    }


def _find_excluded_cells(cells: Tensor, target: TrainingTarget) -> Tensor:
    """M x C bools: where each class is not trained as background."""
    excluded = (target.get_unlocalized_classes() | target.get_partial_classes()).expand(len(cells), -1)
    if not len(target.ignored):
        return excluded
    boxes = target.ignored.boxes
    is_inside = ((cells[:, None] > boxes[:, :2] - 0.5) & (cells[:, None] < boxes[:, 2:] + 0.5)).all(2)
    return excluded.float().index_add(1, target.ignored.classes, is_inside.float()) > 0
