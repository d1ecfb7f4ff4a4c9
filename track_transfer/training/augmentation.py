"""Synthetic training images: scale jitter, mosaics, and pasted crowds.

A mask merges objects that touch. In a pasted crowd their boxes are known, so the detector learns to separate them.
All boxes here are in fractions of the image that they lie in.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import cv2
import numpy as np
import torch
from torch import Tensor

from track_transfer.datasets.images import resize_image
from track_transfer.detectors.targets import TrainingTarget
from track_transfer.structures.boxes import (
    Detections,
    Size,
    box_area,
    box_intersection,
    box_sizes,
    clip_boxes,
    flip_boxes,
    get_size,
    rescale_boxes,
)
from track_transfer.structures.image_labels import ABSENT, PRESENT, UNKNOWN

# How much of an object must show for it to stay a label; with less than a trace it is background.
MIN_VISIBLE_FRACTION, NEGLIGIBLE_FRACTION = 0.45, 0.1
CANVAS_GRAY = 114


@dataclass(frozen=True)
class InstanceCrop:
    """An object to paste: the image that it is in, its box there (4), and its bool mask within the box."""

    image: int
    class_index: int
    box: Tensor
    mask: Tensor


@dataclass(frozen=True)
class MosaicTile:
    """An image laid at `destination` (4) on the canvas, of which only what is inside `window` (4) shows."""

    image: int
    mirrored: bool
    destination: Tensor
    window: Tensor

    def move(self, boxes: Tensor) -> Tensor:
        """N x 4 boxes from the image to the canvas."""
        if self.mirrored:
            boxes = flip_boxes(boxes)
        return boxes * box_sizes(self.destination).repeat(2) + self.destination[:2].repeat(2)


@dataclass(frozen=True)
class PastedInstance:
    instance_crop: InstanceCrop
    mirrored: bool
    destination: Tensor


@dataclass(frozen=True)
class AugmentedSample:
    """A plan for an image. Its pixels are fixed, while its labels follow the images' from round to round."""

    size: Size
    tiles: tuple[MosaicTile, ...]
    pastes: tuple[PastedInstance, ...]

    def render(self, pixels_of: Callable[[int], np.ndarray]) -> np.ndarray:
        canvas = np.full((self.size[1], self.size[0], 3), CANVAS_GRAY, np.uint8)
        for tile in self.tiles:
            _draw_layer(canvas, pixels_of(tile.image), None, tile.mirrored, tile.destination, tile.window)
        for paste in self.pastes:
            pixels = pixels_of(paste.instance_crop.image)
            x1, y1, x2, y2 = _to_pixel_box(paste.instance_crop.box, pixels)
            _draw_layer(
                canvas,
                pixels[y1:y2, x1:x2],
                paste.instance_crop.mask.float().numpy(),
                paste.mirrored,
                paste.destination,
                paste.destination,
            )
        return canvas

    def build_target(self, image_targets: Sequence[TrainingTarget]) -> TrainingTarget:
        tags = torch.full_like(image_targets[0].tags, ABSENT)
        partial = torch.stack([image_targets[tile.image].get_partial_classes() for tile in self.tiles]).any(0)
        tags[partial] = UNKNOWN
        layers = []  # Boxes, the window that they show in, how many pastes lie under them, and whether they are labels.
        for tile in self.tiles:
            target = image_targets[tile.image]
            tags[target.get_unlocalized_classes()] = UNKNOWN
            for detections, is_label in (target.labels, True), (target.ignored, False):
                layers.append((detections.with_boxes(tile.move(detections.boxes)), tile.window, 0, is_label))
        for number, paste in enumerate(self.pastes):
            pasted = Detections.from_class(paste.instance_crop.class_index, paste.destination[None], torch.ones(1))
            layers.append((pasted, clip_boxes(paste.destination, (1, 1)), number + 1, True))

        labels, ignored = [], []
        for detections, window, above, is_label in layers:
            clipped = detections.with_boxes(detections.boxes.clamp(window[:2].repeat(2), window[2:].repeat(2)))
            visible = box_area(clipped.boxes)
            for paste in self.pastes[above:]:
                visible = (
                    visible
                    - box_intersection(clipped.boxes, paste.destination) * paste.instance_crop.mask.float().mean()
                )
            visible = visible / box_area(detections.boxes)
            is_kept = (visible >= MIN_VISIBLE_FRACTION) & is_label
            labels.append(clipped[is_kept])
            ignored.append(
                clipped[
                    ~is_kept
                    & (box_intersection(detections.boxes, window) > NEGLIGIBLE_FRACTION * box_area(detections.boxes))
                ]
            )
        kept, ignore_regions = Detections.join(labels), Detections.join(ignored)
        tags[ignore_regions.classes] = UNKNOWN
        tags[kept.classes] = PRESENT
        return TrainingTarget(tags, kept, ignore_regions, partial=partial)


def _to_pixel_box(box: Tensor, image: np.ndarray) -> list[int]:
    x1, y1, x2, y2 = rescale_boxes(box, (1, 1), get_size(image)).round().int().tolist()
    return [x1, y1, max(x2, x1 + 1), max(y2, y1 + 1)]


def _draw_layer(
    canvas: np.ndarray, pixels: np.ndarray, mask: np.ndarray | None, mirrored: bool, destination: Tensor, window: Tensor
) -> None:
    x1, y1, x2, y2 = _to_pixel_box(destination, canvas)
    left, top, right, bottom = _to_pixel_box(window, canvas)
    left, top = max(left, x1, 0), max(top, y1, 0)
    right, bottom = min(right, x2, canvas.shape[1]), min(bottom, y2, canvas.shape[0])
    if left >= right or top >= bottom:
        return
    step, crop_slices = -1 if mirrored else 1, np.s_[top - y1 : bottom - y1, left - x1 : right - x1]
    layer = resize_image(pixels, (x2 - x1, y2 - y1))[:, ::step][crop_slices]
    if mask is not None:
        alpha = cv2.resize(mask, (x2 - x1, y2 - y1))[:, ::step][crop_slices][..., None]
        layer = alpha * layer + (1 - alpha) * canvas[top:bottom, left:right]
    canvas[top:bottom, left:right] = layer
