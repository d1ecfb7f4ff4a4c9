"""Selecting training images by their object's motion (the motion paper, section 2.3)."""

import numpy as np
from torch import Tensor

from track_transfer.motion.flow_color import compute_relative_speed
from track_transfer.settings import MotionSettings
from track_transfer.structures.boxes import get_size, rescale_boxes


def measure_box_motion(flow: np.ndarray, boxes: Tensor) -> tuple[float, float]:
    """The mean relative speed inside and outside N x 4 boxes, which are in fractions of the H x W x 2 flow."""
    speed = compute_relative_speed(flow)
    inside = np.zeros(speed.shape, bool)
    for x1, y1, x2, y2 in rescale_boxes(boxes, (1, 1), get_size(speed)).round().int().tolist():
        inside[y1:y2, x1:x2] = True
    inside_speed, outside_speed = (float(speed[mask].mean()) if mask.any() else 0.0 for mask in (inside, ~inside))
    return inside_speed, outside_speed


def is_object_moving(inside: float, outside: float, settings: MotionSettings) -> bool:
    """Eq. 8."""
    return inside > settings.min_motion and inside > settings.min_ratio * outside
