"""The student's network: a MobileNetV4, a top-down neck to stride 8, and the dense head."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from track_transfer.detectors.dense_head import DenseHead
from track_transfer.errors import TrackTransferError
from track_transfer.features.backbone import IMAGENET_MEAN, IMAGENET_STD

STUDENT_BACKBONE = "mobilenetv4_conv_small.e2400_r224_in1k"
# Of the backbone's maps at strides 8, 16 and 32.
STAGE_CHANNELS = (64, 96, 128)
WIDTH = 64
# Pixels per cell of the head. An input's sides must be multiples of the coarsest stride.
STRIDE, COARSEST_STRIDE = 8, 32


class StudentNetwork(nn.Module):
    """Freezing the stem's weights, up to stride 8, saves training time. Attribute names are keys of saved weights."""

    gain: Tensor
    offset: Tensor

    def __init__(self, class_count: int, pretrained: bool = False) -> None:
        super().__init__()
        backbone = load_student_backbone(pretrained)
        self.stem = nn.Sequential(backbone.conv_stem, backbone.bn1, *backbone.blocks[:2]).requires_grad_(False)
        self.stages = nn.ModuleList(backbone.blocks[2:4])  # The last block only widens the map, for classification.
        self.neck = TopDownNeck()
        self.head = DenseHead(WIDTH, class_count)
        mean, std = (torch.tensor(values)[:, None, None] for values in (IMAGENET_MEAN, IMAGENET_STD))
        self.register_buffer("gain", 1 / (255 * std), persistent=False)
        self.register_buffer("offset", -mean / std, persistent=False)

    def forward(self, images: Tensor) -> Tensor:
        """uint8 B x H x W x 3 RGB -> the head's input, B x `WIDTH` x H/8 x W/8."""
        fine = self.stem(images.permute(0, 3, 1, 2).float() * self.gain + self.offset)
        middle = self.stages[0](fine)
        return self.neck(fine, middle, self.stages[1](middle))

    def get_weights(self) -> dict[str, Tensor]:
        """Kernels in float16. The norms' statistics, which can leave its range, keep their type."""
        return {name: value.half() if value.ndim > 1 else value for name, value in self.state_dict().items()}


class TopDownNeck(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.laterals = nn.ModuleList(_build_convolution(channels, 1) for channels in STAGE_CHANNELS)
        self.middle = nn.Sequential(_build_convolution(WIDTH, 3), nn.ReLU(inplace=True))
        self.fine = nn.Sequential(
            nn.Conv2d(WIDTH, WIDTH, 3, padding=1, groups=WIDTH, bias=False),
            _build_convolution(WIDTH, 1),
            nn.ReLU(inplace=True),
        )

    def forward(self, fine: Tensor, middle: Tensor, coarse: Tensor) -> Tensor:
        """B x C x h x w maps at strides 8, 16 and 32 -> B x `WIDTH` x h x w at stride 8."""
        maps = self.middle(self.laterals[1](middle) + F.interpolate(self.laterals[2](coarse), scale_factor=2))
        return self.fine(self.laterals[0](fine) + F.interpolate(maps, scale_factor=2))


def load_student_backbone(pretrained: bool) -> Any:
    import timm  # Importing it takes seconds, and many commands need no model.

    try:
        return timm.create_model(STUDENT_BACKBONE, pretrained=pretrained)
    except Exception as error:  # The hub, its HTTP client and the weight readers share no error type.
        raise TrackTransferError(
            f"Cannot load the student's backbone '{STUDENT_BACKBONE}'. The first use downloads it, which needs a "
            f"network. `tt download` fetches it on another machine.\nCause: {error}"
        ) from error


def _build_convolution(channels: int, kernel_size: int) -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(channels, WIDTH, kernel_size, padding=kernel_size // 2, bias=False), nn.BatchNorm2d(WIDTH)
    )
