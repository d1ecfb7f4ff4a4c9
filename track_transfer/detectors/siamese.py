"""The Siamese loss between images and their motion images (the motion paper, section 2.1)."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

DIMENSIONS = 128
REGION_GRID = (3, 4)
TEMPERATURE, MIN_TEMPERATURE = 0.1, 0.01


class SiameseLoss(nn.Module):
    def __init__(self, width: int, per_region: bool) -> None:
        super().__init__()
        self.grid = REGION_GRID if per_region else (1, 1)
        self.project = nn.Linear(width, DIMENSIONS)
        self.log_temperature = nn.Parameter(torch.tensor(math.log(TEMPERATURE)))

    def forward(self, images: Tensor, motions: Tensor) -> Tensor:
        """Both are B x C x h x w maps from the same layers."""
        first, second = (
            self.project(F.adaptive_avg_pool2d(maps, self.grid).flatten(2).transpose(1, 2))
            for maps in (images, motions)
        )
        # A region is contrasted with the same place in other images, so that its position gives nothing away.
        return info_nce_loss(
            first.transpose(0, 1), second.transpose(0, 1), self.log_temperature.exp().clamp(min=MIN_TEMPERATURE)
        )


def info_nce_loss(first: Tensor, second: Tensor, temperature: Tensor) -> Tensor:
    """Eq. 5 to 7, for ... x B x D vectors of which equal rows belong together."""
    with torch.autocast(first.device.type, enabled=False):
        similarities = F.normalize(first.float(), dim=-1) @ F.normalize(second.float(), dim=-1).mT / temperature
    both_ways = similarities.log_softmax(-1) + similarities.log_softmax(-2)
    return -both_ways.diagonal(dim1=-2, dim2=-1).mean() / 2
