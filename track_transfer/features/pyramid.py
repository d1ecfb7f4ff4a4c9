"""One image's features at several scales, and pooling boxes from them. A level is h x w x C, the finest first."""

from collections.abc import Iterable, Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torchvision.ops import roi_align

from track_transfer.features.extractor import FeatureExtractor
from track_transfer.structures.boxes import box_area

LEVEL_STEP = 2**-0.5

Pyramid = Iterable[Tensor]


def build_image_pyramid(extractor: FeatureExtractor, pixels: np.ndarray, long_side: int, levels: int) -> list[Tensor]:
    """Runs the backbone at each scale, as conv5 needs: its cells describe patterns of one size."""
    return [
        extractor.extract_features([pixels], round(long_side * LEVEL_STEP**level))[0].tokens for level in range(levels)
    ]


def build_resampled_pyramid(tokens: Tensor, levels: int) -> list[Tensor]:
    """Resamples one map, which suffices for ViT tokens, since they are nearly scale-invariant."""
    maps = tokens.permute(2, 0, 1)[None].float()
    sizes = ([max(1, round(side * LEVEL_STEP**level)) for side in tokens.shape[:2]] for level in range(levels))
    return [F.interpolate(maps, size, mode="bilinear", antialias=True)[0].permute(1, 2, 0) for size in sizes]


def pool_boxes(pyramid: Sequence[Tensor], boxes: Tensor, shape: tuple[int, int]) -> Tensor:
    """Unit-length N x (rows * columns * C) descriptors of N x 4 boxes, given as fractions of the image.

    Each is pooled from the level at which the box's area is closest to rows x columns cells.
    """
    cells = box_area(boxes)[:, None] * torch.tensor([level.shape[0] * level.shape[1] for level in pyramid])
    best_level = (cells / (shape[0] * shape[1])).log().abs().argmin(1)
    pooled = torch.empty(len(boxes), *shape, pyramid[0].shape[-1])
    for index in best_level.unique().tolist():
        level, rows = pyramid[index], best_level == index
        scaled = boxes[rows] * torch.tensor([level.shape[1], level.shape[0]] * 2)
        pooled[rows] = roi_align(level.permute(2, 0, 1)[None].float(), [scaled], shape, aligned=True).permute(
            0, 2, 3, 1
        )
    return F.normalize(pooled.flatten(1), dim=1)
