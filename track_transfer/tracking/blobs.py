"""The moving objects of one frame: connected components of its foreground, split where their flow disagrees."""

from collections.abc import Iterator
from dataclasses import dataclass

import cv2
import numpy as np

from track_transfer.motion.registration import track_points, transform_points

MIN_AREA = 20  # In pixels.
MIN_PEAK_SCORE = 2.0
# A blob ends at this fraction of its peak score, which excludes blur, ringing and faint shadows.
EDGE_FRACTION = 0.2
FLOW_POINT_COUNT = 24
MAX_FLOW_RESIDUAL = 14.0  # In grey levels of the contrast-normalized frame.
MIN_PART_POINT_COUNT = 4
MIN_SPLIT_DISPLACEMENT = 1.5  # In pixels.
MIN_SPLIT_SEPARATION = 4.0  # In units of the flow's dispersion within the parts.
MAX_PART_OVERLAP = 0.4
CLOSING_KERNEL = cv2.getStructuringElement(cv2.MORPH_ELLIPSE, (5, 5))


@dataclass(frozen=True)
class Blob:
    """`box` is 4 corners in pixels, `color` the mean RGB, and `velocity` (dx, dy) per frame against the camera.

    `velocity` is None where flow fails. `saliency` in 0..1 is high for a solid blob on an unchanged background.
    """

    box: np.ndarray
    color: np.ndarray
    velocity: np.ndarray | None
    saliency: float


@dataclass(frozen=True)
class FlowPair:
    """Two contrast-normalized frames `frame_offset` apart, and the camera's homography from first to second."""

    first: np.ndarray
    second: np.ndarray
    homography: np.ndarray
    frame_offset: int


def find_blobs(pixels: np.ndarray, scores: np.ndarray, pair: FlowPair) -> list[Blob]:
    """The blobs of a uint8 H x W x 3 frame with H x W foreground `scores`."""
    components = list(_find_components(scores))
    if not components:
        return []
    generator = np.random.default_rng(0)
    samples = [points[generator.integers(len(points), size=FLOW_POINT_COUNT)] for points in components]
    sources = np.concatenate(samples)
    static_targets = transform_points(sources, pair.homography)
    targets, residuals = track_points(pair.first, pair.second, sources, static_targets, levels=1)
    flows = (targets - static_targets).reshape(len(samples), -1, 2)
    reliable = residuals.reshape(len(samples), -1) < MAX_FLOW_RESIDUAL
    return [
        _build_blob(pixels, scores, part, part_flow / pair.frame_offset)
        for points, sample, flow, keep in zip(components, samples, flows, reliable, strict=True)
        for part, part_flow in _split_component(points, sample[keep], flow[keep])
    ]


def _find_components(scores: np.ndarray) -> Iterator[np.ndarray]:
    """Each component's N x 2 pixel coordinates (x, y), by hysteresis thresholding."""
    mask = cv2.medianBlur((scores > 1).astype(np.uint8), 3)
    _, labels, statistics, _ = cv2.connectedComponentsWithStats(cv2.morphologyEx(mask, cv2.MORPH_CLOSE, CLOSING_KERNEL))
    for label in np.flatnonzero(statistics[1:, cv2.CC_STAT_AREA] >= MIN_AREA) + 1:
        x, y, width, height, _ = statistics[label]
        region = np.s_[y : y + height, x : x + width]
        inside = labels[region] == label
        values = np.sort(scores[region][inside])
        if (peak := values[len(values) * 9 // 10]) < MIN_PEAK_SCORE:
            continue
        core = (inside & (scores[region] > max(1, EDGE_FRACTION * peak))).astype(np.uint8)
        closed = cv2.morphologyEx(np.pad(core, 2), cv2.MORPH_CLOSE, CLOSING_KERNEL, borderValue=0)[2:-2, 2:-2]
        _, parts, part_statistics, _ = cv2.connectedComponentsWithStats(closed)
        for part in np.flatnonzero(part_statistics[1:, cv2.CC_STAT_AREA] >= MIN_AREA) + 1:
            yield np.argwhere(parts == part)[:, ::-1] + (x, y)


def _split_component(
    points: np.ndarray, sources: np.ndarray, flow: np.ndarray
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Split N x 2 `points` recursively while the M x 2 `flow` at `sources` forms two distinct, adjacent clusters."""
    if (cluster := _bisect_flow(flow)) is not None:
        nearest = np.abs(points[:, None] - sources).sum(2).argmin(1)
        parts = points[cluster[nearest]], points[~cluster[nearest]]
        if min(map(len, parts)) >= max(MIN_AREA, len(points) / 5):
            lows, highs = np.array([part.min(0) for part in parts]), np.array([part.max(0) + 1 for part in parts])
            if (highs.min(0) - lows.max(0)).clip(0).prod() < MAX_PART_OVERLAP * (highs - lows).prod(1).min():
                for part, members in zip(parts, (cluster, ~cluster), strict=True):
                    yield from _split_component(part, sources[members], flow[members])
                return
    yield points, flow


def _bisect_flow(flow: np.ndarray) -> np.ndarray | None:
    """The mask of one of two well-separated clusters of M x 2 vectors, or None if they form one cluster."""
    if len(flow) < 2 * MIN_PART_POINT_COUNT or np.ptp(flow, axis=0).max() < MIN_SPLIT_DISPLACEMENT:
        return None
    centered = flow - flow.mean(0)
    cluster = centered[:, centered.var(0).argmax()] > 0
    if min(cluster.sum(), (~cluster).sum()) < MIN_PART_POINT_COUNT:
        return None
    first, second = flow[cluster].mean(0), flow[~cluster].mean(0)
    dispersion = np.linalg.norm(flow - np.where(cluster[:, None], first, second), axis=1).mean()
    # A part with no motion is a shadow or a flow failure, not a second object.
    is_moving = min(np.linalg.norm(first), np.linalg.norm(second)) > MIN_SPLIT_DISPLACEMENT / 2
    is_distinct = np.linalg.norm(first - second) > max(MIN_SPLIT_DISPLACEMENT, MIN_SPLIT_SEPARATION * dispersion)
    return cluster if is_moving and is_distinct else None


def _build_blob(pixels: np.ndarray, scores: np.ndarray, points: np.ndarray, velocities: np.ndarray) -> Blob:
    low, high = points.min(0), points.max(0) + 1
    margin = np.maximum(3, (high - low) // 4)
    (x1, y1), (x2, y2) = np.maximum(low - margin, 0), high + margin
    inside, surround = scores[points[:, 1], points[:, 0]], scores[y1:y2, x1:x2]
    outside_mean = (surround.sum() - inside.sum()) / max(1, surround.size - inside.size)
    contrast = max(0, 1 - (outside_mean + 0.25) / max(inside.mean(), 1))
    solidity = min(1, 2 * len(points) / (high - low).prod())
    velocity = np.median(velocities, axis=0) if len(velocities) >= MIN_PART_POINT_COUNT else None
    color = pixels[points[:, 1], points[:, 0]].mean(0)
    return Blob(np.concatenate([low, high]).astype(np.float64), color, velocity, float(contrast * solidity))
