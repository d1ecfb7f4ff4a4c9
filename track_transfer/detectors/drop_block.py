"""Concrete DropBlock (Ren et al.): learns to hide a region's most telling part, so that heads must see the whole."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

MAX_DROPPED = 0.3
BLOCK = 3
TEMPERATURE = 0.01


class ConcreteDropBlock(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.residual = nn.Sequential(
            nn.Conv2d(channels, channels, 3, padding=1, bias=False),
            nn.BatchNorm2d(channels),
            nn.ReLU(),
            nn.Conv2d(channels, 1, 3, padding=1, bias=False),
            nn.BatchNorm2d(1),
        )
        self.shortcut = nn.Conv2d(channels, 1, 1)

    def forward(self, pooled: Tensor) -> Tensor:
        """N x C x s x s -> the same, with blocks zeroed while training."""
        if not self.training:
            return pooled
        logits = (self.residual(pooled.detach()) + self.shortcut(pooled.detach())).float()
        # The same values with the gradient reversed, so one backward pass serves the heads and their adversary.
        logits = 2 * logits.detach() - logits
        chance = (logits.sigmoid() * MAX_DROPPED / BLOCK**2).clamp(min=1e-8)
        dropped = F.gumbel_softmax(torch.cat([chance, 1 - chance], 1).log(), TEMPERATURE, hard=True, dim=1)[:, :1]
        kept = 1 - F.max_pool2d(dropped, BLOCK, stride=1, padding=BLOCK // 2)
        return pooled * (kept / kept.detach().mean().clamp(min=0.1)).to(pooled.dtype)
