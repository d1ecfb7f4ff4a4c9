"""The trainable layers that the heads and the Siamese loss share."""

from torch import Tensor, nn

# Wide enough to see a whole object from its middle.
DILATIONS = (1, 2, 4, 8, 1)


class ChannelNorm(nn.LayerNorm):
    """Per cell, so that padding and the rest of the batch cannot change a result."""

    def forward(self, maps: Tensor) -> Tensor:
        return super().forward(maps.permute(0, 2, 3, 1)).permute(0, 3, 1, 2)


class Neck(nn.Module):
    def __init__(self, channels: int, width: int) -> None:
        super().__init__()
        self.reduce = nn.Conv2d(channels, width, 1)
        self.blocks = nn.ModuleList(
            nn.Sequential(
                ChannelNorm(width), nn.Conv2d(width, width, 3, padding=dilation, dilation=dilation), nn.GELU()
            )
            for dilation in DILATIONS
        )
        self.norm = ChannelNorm(width)

    def forward(self, maps: Tensor) -> Tensor:
        """B x C x h x w -> B x width x h x w."""
        maps = self.reduce(maps)
        for block in self.blocks:
            maps = maps + block(maps)
        return self.norm(maps)
