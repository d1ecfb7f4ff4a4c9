"""The student's training examples: small random crops of labeled images."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache

import cv2
import numpy as np
import torch
from torch import Tensor

from track_transfer.datasets.images import resize_image
from track_transfer.detectors.student import compute_input_size
from track_transfer.detectors.targets import TrainingTarget
from track_transfer.structures.boxes import Detections, box_centers, flip_boxes, get_size
from track_transfer.structures.image_labels import ImageLabels
from track_transfer.training.augmentation import CANVAS_GRAY, AugmentedSample, MosaicTile

IMAGE_MEMORY_BYTES = 2**30
# The fraction of the crops that are placed around an object. The rest lie anywhere, and teach the background.
OBJECT_CROP_FRACTION = 0.6
# The largest changes: of the log scale, of each side's log scale, of the contrast, and of the brightness in 0..255.
SCALE_JITTER, ASPECT_JITTER, CONTRAST_JITTER, BRIGHTNESS_JITTER = 0.3, 0.1, 0.25, 20


@dataclass(frozen=True)
class LabeledImage:
    """`digest` identifies its content. `read_pixels(long_side)` gives uint8 H x W x 3 RGB, possibly reduced to that."""

    digest: str
    labels: ImageLabels
    read_pixels: Callable[[int], np.ndarray]


class CropSampler:
    """Draws from torch's global random state, which the training loop seeds for each step."""

    def __init__(self, images: Sequence[LabeledImage], long_side: int, crop_side: int) -> None:
        self.images, self.long_side, self.crop_side = images, long_side, crop_side
        self.targets = [TrainingTarget.from_labels(image.labels, ignore_below=0) for image in images]
        self.objects = Detections.join([target.labels for target in self.targets])
        self.object_images = torch.repeat_interleave(torch.tensor([len(target.labels) for target in self.targets]))
        # A crop shows many objects of a crowd at once, so crowds and frequent classes are drawn less than their share.
        weights = torch.cat([1 / row.labels.classes.bincount()[row.labels.classes].sqrt() for row in self.targets])
        self.object_weights = weights / self.objects.classes.bincount(weights)[self.objects.classes].sqrt()
        self.load_pixels = lru_cache(max(1, IMAGE_MEMORY_BYTES // (3 * long_side**2)))(self._read_pixels)

    def sample_crop(self) -> tuple[np.ndarray, TrainingTarget]:
        """A uint8 `crop_side` x `crop_side` x 3 image, and its target in fractions of it."""
        is_mirrored = bool(torch.rand(()) < 0.5)
        if torch.rand(()) < OBJECT_CROP_FRACTION:
            row = int(self.object_weights.multinomial(1))
            index, box = int(self.object_images[row]), self.objects.boxes[row]
            focus = box_centers(flip_boxes(box) if is_mirrored else box)
        else:
            index, focus = int(torch.randint(len(self.images), ())), torch.rand(2)
        pixels = self.load_pixels(index)
        scales = (_sample_uniform(SCALE_JITTER) + _sample_uniform(ASPECT_JITTER, 2)).exp()
        extent = torch.tensor(get_size(pixels)) * scales / self.crop_side
        # The image covers the crop along each axis, or else lies inside it.
        max_offset = 1 - extent
        corner = (0.5 + _sample_uniform(0.3, 2) - focus * extent).clamp(
            max_offset.clamp(max=0), max_offset.clamp(min=0)
        )
        tile = MosaicTile(0, is_mirrored, torch.cat([corner, corner + extent]), torch.tensor([0.0, 0, 1, 1]))
        sample = AugmentedSample((self.crop_side, self.crop_side), (tile,), ())
        return _jitter_colors(self._render(pixels, tile)), sample.build_target([self.targets[index]])

    def _read_pixels(self, index: int) -> np.ndarray:
        pixels = self.images[index].read_pixels(self.long_side)
        return resize_image(pixels, compute_input_size(get_size(pixels), self.long_side))

    def _render(self, pixels: np.ndarray, tile: MosaicTile) -> np.ndarray:
        """Samples only the crop, whereas `AugmentedSample.render` resizes the whole image."""
        (x1, y1, x2, y2), (width, height) = (tile.destination * self.crop_side).tolist(), get_size(pixels)
        x1, x2 = (x2, x1) if tile.mirrored else (x1, x2)
        x_scale, y_scale = (x2 - x1) / width, (y2 - y1) / height
        # OpenCV's coordinates are those of pixel centers.
        matrix = np.array([[x_scale, 0, x1 + (x_scale - 1) / 2], [0, y_scale, y1 + (y_scale - 1) / 2]])
        return cv2.warpAffine(pixels, matrix, (self.crop_side, self.crop_side), borderValue=(CANVAS_GRAY,) * 3)


def _jitter_colors(pixels: np.ndarray) -> np.ndarray:
    gain = 1 + _sample_uniform(CONTRAST_JITTER).item()
    offset = CANVAS_GRAY * (1 - gain) + _sample_uniform(BRIGHTNESS_JITTER).item()
    return cv2.addWeighted(pixels, gain, pixels, 0, offset)


def _sample_uniform(limit: float, count: int = 1) -> Tensor:
    return torch.empty(count).uniform_(-limit, limit)
