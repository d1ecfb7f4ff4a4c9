"""pool5: the maxima of a backbone's raw map over a grid on each region. Boxes are in fractions of their image."""

from collections.abc import Iterable, Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torchvision.ops import roi_align, roi_pool

from track_transfer.datasets.images import resize_image
from track_transfer.features.backbone import Backbone
from track_transfer.settings import FeatureSettings
from track_transfer.structures.boxes import get_size, rescale_boxes, scale_boxes

# R-CNN leaves 16 pixels of context on each side of its crop of 227.
CONTEXT = 227 / (227 - 2 * 16)
CROP_BATCH = 128


def extract_pool5(
    backbone: Backbone,
    image_arrays: Sequence[np.ndarray],
    boxes: Sequence[Tensor],
    side: int,
    settings: FeatureSettings,
) -> Tensor:
    """Float32 N x C x side x side on the backbone's device, for all the boxes of uint8 H x W x 3 images."""
    images = (
        backbone.make_batch(
            [resize_image(image_pixels, backbone.get_input_size(get_size(image_pixels), settings.long_side))]
        )
        for image_pixels in image_arrays
    )
    pairs = zip(images, boxes, strict=True)
    if settings.regions == "pooled":
        return torch.cat([roi_max_pool(backbone(image)[0], image_boxes, side) for image, image_boxes in pairs])
    crop_side, _ = backbone.get_input_size((1, 1), settings.warp_side)
    batches: Iterable[Tensor] = (
        warp_regions(image[0] - backbone.mean, batch_boxes, crop_side)
        for image, image_boxes in pairs
        for batch_boxes in image_boxes.split(CROP_BATCH)
    )
    if sum(map(len, boxes)) <= CROP_BATCH:
        batches = [torch.cat(list(batches))]
    return torch.cat([F.adaptive_max_pool2d(backbone(crops + backbone.mean).float(), side) for crops in batches])


def roi_max_pool(features: Tensor, boxes: Tensor, side: int) -> Tensor:
    """RoI pooling: a C x h x w map and N x 4 boxes -> float32 N x C x side x side."""
    cells = rescale_boxes(boxes.to(features.device), (1, 1), (features.shape[2], features.shape[1]))
    # torchvision takes the first and the last cell, where a box gives edges.
    first = cells[:, :2].round().minimum(cells.new_tensor([features.shape[2], features.shape[1]]) - 1)
    spans = torch.cat([first, torch.maximum(cells[:, 2:].round() - 1, first)], 1)
    with torch.autocast(features.device.type, enabled=False):
        return roi_pool(features[None].float().contiguous(), [spans], side)


def warp_regions(image: Tensor, boxes: Tensor, side: int) -> Tensor:
    """A 3 x H x W image and N x 4 boxes -> N x 3 x side x side crops with context, which are 0 beyond the image."""
    pixel_boxes = rescale_boxes(scale_boxes(boxes.to(image.device), CONTEXT), (1, 1), (image.shape[2], image.shape[1]))
    return roi_align(image[None], [pixel_boxes], side, aligned=True)
