"""Motion images: flow as colours, so that it can pass through an RGB backbone."""

import cv2
import numpy as np

# The minimum normalization speed, as a fraction of the width, so that noise in a static field is not amplified.
MIN_FULL_SCALE = 0.004


def compute_relative_speed(flow: np.ndarray) -> np.ndarray:
    """H x W x 2 -> H x W magnitudes from 0 to 1, relative to the maximum in the image."""
    speed = np.linalg.norm(flow, axis=-1)
    return speed / max(float(speed.max()), MIN_FULL_SCALE * flow.shape[1])


def flow_to_rgb(flow: np.ndarray) -> np.ndarray:
    """H x W x 2 -> uint8 H x W x 3. Hue is direction (red right, cyan left); saturation is speed."""
    hue = np.degrees(np.arctan2(flow[..., 1], flow[..., 0])) % 360
    hsv = np.stack([hue, compute_relative_speed(flow), np.ones_like(hue)], -1).astype(np.float32)
    return (cv2.cvtColor(hsv, cv2.COLOR_HSV2RGB) * 255).round().astype(np.uint8)
