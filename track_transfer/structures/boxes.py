"""Box geometry. A set of boxes is a float N x 4 tensor of corners (x1, y1, x2, y2); sizes are (width, height)."""

from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np
import torch
from torch import Tensor

from track_transfer.structures.sizes import Size as Size
from track_transfer.structures.tensor_table import TensorTable, empty_boxes, empty_indices


@dataclass(frozen=True)
class Detections(TensorTable):
    """The boxes of one image: `boxes` N x 4, `classes` N indices into a list of names, `scores` N in 0..1."""

    boxes: Tensor = field(default_factory=empty_boxes)
    classes: Tensor = field(default_factory=empty_indices)
    scores: Tensor = field(default_factory=lambda: torch.zeros(0))

    def with_boxes(self, boxes: Tensor) -> Self:
        return replace(self, boxes=boxes)

    def rescale(self, source: Size, target: Size) -> Self:
        return self.with_boxes(rescale_boxes(self.boxes, source, target))

    def compute_best_scores(self, class_count: int) -> Tensor:
        """C values: each class's highest score, or 0."""
        return self.scores.new_zeros(class_count).scatter_reduce(0, self.classes, self.scores, "amax")

    def to(self, device: torch.device | str) -> Self:
        return type(self)(self.boxes.to(device), self.classes.to(device), self.scores.to(device))

    @classmethod
    def from_class(cls, class_index: int, boxes: Tensor, scores: Tensor) -> Self:
        return cls(boxes, torch.full((len(boxes),), class_index, device=boxes.device), scores)


def get_size(image: np.ndarray | Tensor) -> Size:
    """Of an H x W (x C) image or map."""
    return image.shape[1], image.shape[0]


def box_sizes(boxes: Tensor) -> Tensor:
    """Widths and heights: ... x 4 -> ... x 2."""
    return boxes[..., 2:] - boxes[..., :2]


def box_centers(boxes: Tensor) -> Tensor:
    """... x 4 -> ... x 2."""
    return (boxes[..., :2] + boxes[..., 2:]) / 2


def box_area(boxes: Tensor) -> Tensor:
    return box_sizes(boxes).clamp(min=0).prod(-1)


def box_intersection(first: Tensor, second: Tensor) -> Tensor:
    """Shared area of corresponding boxes; the leading dimensions broadcast."""
    sides = torch.minimum(first[..., 2:], second[..., 2:]) - torch.maximum(first[..., :2], second[..., :2])
    return sides.clamp(min=0).prod(-1)


def box_iou(first: Tensor, second: Tensor) -> Tensor:
    """Intersection over union of corresponding boxes; the leading dimensions broadcast."""
    shared = box_intersection(first, second)
    return shared / (box_area(first) + box_area(second) - shared).clamp(min=1e-9)


def pairwise_iou(first: Tensor, second: Tensor) -> Tensor:
    """N x 4, M x 4 -> N x M."""
    return box_iou(first[:, None], second[None])


def pairwise_class_iou(first: Detections, second: Detections) -> Tensor:
    """N x M, and 0 for boxes of different classes."""
    return pairwise_iou(first.boxes, second.boxes) * (first.classes[:, None] == second.classes)


def compute_match_weights(ious: Tensor, iou_range: tuple[float, float]) -> Tensor:
    """A soft threshold: 0 up to the start of `iou_range`, rising linearly to 1 at its end."""
    start, end = iou_range
    return ((ious - start) / (end - start)).clamp(0, 1)


def rescale_boxes(boxes: Tensor, source: Size, target: Size) -> Tensor:
    """The same boxes after their image is resized from `source` to `target`."""
    return boxes * boxes.new_tensor([target[0] / source[0], target[1] / source[1]] * 2)


def clip_boxes(boxes: Tensor, size: Size) -> Tensor:
    return torch.minimum(boxes.clamp(min=0), boxes.new_tensor(size * 2))


def scale_boxes(boxes: Tensor, factor: float) -> Tensor:
    """Scale boxes about their centres."""
    half = box_sizes(boxes) * factor / 2
    return torch.cat([box_centers(boxes) - half, box_centers(boxes) + half], -1)


def flip_boxes(boxes: Tensor) -> Tensor:
    """... x 4 boxes, in fractions of an image, as they lie in its mirror image."""
    x1, y1, x2, y2 = boxes.unbind(-1)
    return torch.stack([1 - x2, y1, 1 - x1, y2], -1)


def full_image_box(size: Size) -> Tensor:
    """The 1 x 4 box that covers an image."""
    return torch.tensor([[0.0, 0.0, *size]])
