"""Camera motion compensation of a flow field."""

from itertools import combinations
from typing import Literal

import cv2
import numpy as np

CameraModel = Literal["none", "corners", "homography"]

SAMPLES_PER_SIDE = 32
INLIER_PIXELS = 1.0
CORNER_FRACTION = 0.1


def remove_camera_motion(flow: np.ndarray, model: CameraModel) -> np.ndarray:
    """H x W x 2 -> H x W x 2: the flow relative to the background."""
    if model == "none":
        return flow
    return flow - (estimate_corner_motion(flow) if model == "corners" else estimate_homography_flow(flow))


def estimate_homography_flow(flow: np.ndarray) -> np.ndarray:
    """The H x W x 2 flow of the homography that RANSAC fits to `flow`."""
    height, width = flow.shape[:2]
    points = np.stack(np.meshgrid(np.arange(width), np.arange(height)), -1).astype(np.float32)
    step = max(1, max(height, width) // SAMPLES_PER_SIDE)
    sample = np.s_[step // 2 :: step, step // 2 :: step]
    sources, targets = points[sample].reshape(-1, 2), (points + flow)[sample].reshape(-1, 2)
    homography = None
    if len(sources) >= 4:
        homography, _ = cv2.findHomography(sources, targets, cv2.RANSAC, INLIER_PIXELS, maxIters=200)
    if homography is None:
        return np.broadcast_to(np.median(flow, axis=(0, 1)), flow.shape)
    return cv2.perspectiveTransform(points, homography) - points


def estimate_corner_motion(flow: np.ndarray) -> np.ndarray:
    """The background's (dx, dy) by the motion paper's rule (section 2.2).

    The four corners' mean motions form two clusters; a singleton cluster is treated as an object and dropped.
    """
    rows, columns = (max(1, round(side * CORNER_FRACTION)) for side in flow.shape[:2])
    corners = np.stack(
        [
            flow[ys, xs].mean((0, 1))
            for ys in (np.s_[:rows], np.s_[-rows:])
            for xs in (np.s_[:columns], np.s_[-columns:])
        ]
    )

    def compute_inertia(cluster: tuple[int, ...]) -> float:
        clusters = corners[list(cluster)], np.delete(corners, cluster, axis=0)
        return sum(float(((members - members.mean(0)) ** 2).sum()) for members in clusters)

    # Four points split in only seven ways, so k-means is solved exactly.
    smaller = min([*combinations(range(4), 2), *combinations(range(4), 1)], key=compute_inertia)
    return (np.delete(corners, smaller, axis=0) if len(smaller) == 1 else corners).mean(0)
