"""Geometric and photometric registration of two frames, robust to the objects that move between them."""

import cv2
import numpy as np

from track_transfer.structures.boxes import get_size

CORNERS_PER_SIDE = 20
MIN_CORNER_COUNT = 12
INLIER_PIXELS = 0.7
# The camera is fixed if the identity has at least this fraction of the fitted homography's inliers.
FIXED_CAMERA_INLIER_RATIO = 0.7
CONTRAST_WINDOW = (15, 15)
TONE_SAMPLE_COUNT = 800
TONE_ITERATIONS = 3
TONE_BASIS = np.vander(np.linspace(0, 1, 256) ** 0.75, 4)  # The exponent lets a cubic follow gamma curves near black.
MAX_TONE_RESIDUAL = 2  # In grey levels.
GAIN_WINDOW, LEVELS_PER_OCTAVE = 9, 48
GAIN_FIELD_RESIDUAL_RATIO = 0.75


def normalize_contrast(pixels: np.ndarray) -> np.ndarray:
    """uint8 H x W x 3 -> uint8 H x W with zero local mean and unit local contrast, so invariant to lighting."""
    gray = cv2.cvtColor(pixels, cv2.COLOR_RGB2GRAY).astype(np.float32)
    detail = gray - cv2.blur(gray, CONTRAST_WINDOW)
    return cv2.convertScaleAbs(detail / (cv2.blur(np.abs(detail), CONTRAST_WINDOW) + 2), alpha=30, beta=128)


def track_points(
    first: np.ndarray, second: np.ndarray, points: np.ndarray, guesses: np.ndarray, levels: int
) -> tuple[np.ndarray, np.ndarray]:
    """Lucas-Kanade from N x 2 `guesses`: the N x 2 positions of `points` in `second`, and N residuals (inf if lost)."""
    targets, status, residuals = cv2.calcOpticalFlowPyrLK(
        first,
        second,
        points.astype(np.float32),
        guesses.astype(np.float32),
        winSize=(11, 11),
        maxLevel=levels,
        criteria=(cv2.TERM_CRITERIA_COUNT | cv2.TERM_CRITERIA_EPS, 10, 0.03),
        flags=cv2.OPTFLOW_USE_INITIAL_FLOW,
    )
    return targets, np.where(status[:, 0], residuals[:, 0], np.inf)


def transform_points(points: np.ndarray, homography: np.ndarray) -> np.ndarray:
    """N x 2 -> N x 2."""
    projected = points @ homography[:, :2].T + homography[:, 2]
    return projected[:, :2] / projected[:, 2:]


def estimate_homography(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """The 3 x 3 background motion between two contrast-normalized frames; exactly the identity for a fixed camera."""
    if min(first.shape) < 2 * CONTRAST_WINDOW[0]:
        return np.eye(3)
    small_first, small_second = cv2.pyrDown(first), cv2.pyrDown(second)
    corners = cv2.goodFeaturesToTrack(small_first, 0, 0.02, max(small_first.shape) / CORNERS_PER_SIDE)
    if corners is None or len(corners) < MIN_CORNER_COUNT:
        return np.eye(3)
    points = 2 * corners.reshape(-1, 2)

    def fit_homography(shift: np.ndarray) -> tuple[np.ndarray, int]:
        targets, residuals = track_points(first, second, points, points + shift, levels=2)
        sources, targets = points[np.isfinite(residuals)], targets[np.isfinite(residuals)]
        if len(sources) < MIN_CORNER_COUNT:
            return np.eye(3), 0
        homography, inliers = cv2.findHomography(sources, targets, cv2.RANSAC, INLIER_PIXELS, maxIters=150)
        if homography is None or inliers.sum() < MIN_CORNER_COUNT:
            return np.eye(3), 0
        static_count = int((np.linalg.norm(targets - sources, axis=1) < INLIER_PIXELS).sum())
        is_fixed = static_count >= FIXED_CAMERA_INLIER_RATIO * inliers.sum()
        return np.eye(3) if is_fixed else homography, int(inliers.sum())

    homography, inlier_count = fit_homography(np.zeros(2))
    if inlier_count < len(points) / 2:  # Phase correlation initializes a pan beyond Lucas-Kanade's range.
        shift, _ = cv2.phaseCorrelate(*(frame.astype(np.float32) - 128 for frame in (small_first, small_second)))
        shifted, shifted_count = fit_homography(2 * np.array(shift))
        return shifted if shifted_count > inlier_count else homography
    return homography


def match_illumination(source: np.ndarray, target: np.ndarray, valid: np.ndarray) -> np.ndarray:
    """`source` under the lighting of `target`: by a tone curve, after a smooth gain field if that fits better.

    Both are aligned uint8 H x W x 3 images, and the H x W mask `valid` selects the pixels to fit.
    """
    step = max(1, round((valid.size / TONE_SAMPLE_COUNT) ** 0.5))
    inputs, outputs, inside = source[::step, ::step], target[::step, ::step], valid[::step, ::step] > 0
    if not inside.any():
        return source
    table, residual = _fit_tone_curves(inputs[inside], outputs[inside])
    if residual > MAX_TONE_RESIDUAL:
        ratios = np.log2((outputs.sum(2) + 1) / (inputs.sum(2) + 1))
        ratios[~inside] = np.median(ratios[inside])
        # OpenCV's median filter takes only uint8 at this window size.
        levels = cv2.medianBlur((128 + LEVELS_PER_OCTAVE * ratios).round().clip(0, 255).astype(np.uint8), GAIN_WINDOW)
        gains = np.exp2((levels.astype(np.float32) - 128) / LEVELS_PER_OCTAVE)
        relit_table, relit_residual = _fit_tone_curves(_apply_gains(inputs, gains)[inside], outputs[inside])
        if relit_residual < GAIN_FIELD_RESIDUAL_RATIO * residual:
            source, table = _apply_gains(source, cv2.resize(gains, get_size(source))), relit_table
    return cv2.LUT(source, table)


def _apply_gains(pixels: np.ndarray, gains: np.ndarray) -> np.ndarray:
    return cv2.convertScaleAbs(pixels * gains[..., None])


def _fit_tone_curves(inputs: np.ndarray, outputs: np.ndarray) -> tuple[np.ndarray, float]:
    """A robust curve per channel between N x 3 uint8 colours: a 1 x 256 x 3 table, and its upper quartile residual."""
    # The curve is fitted as an offset from the identity, which the ridge term preserves at unobserved levels.
    design, offsets = TONE_BASIS[inputs.T], outputs.T.astype(np.float64) - inputs.T
    is_unclipped, ridge = (outputs.T > 0) & (outputs.T < 255), 1e-4 * np.eye(TONE_BASIS.shape[1])
    residuals = offsets - np.median(offsets, axis=1, keepdims=True)
    for _ in range(TONE_ITERATIONS):
        weights = is_unclipped / (1 + (residuals / (2 * np.median(np.abs(residuals)) + 1)) ** 2)
        weighted = design.transpose(0, 2, 1) * weights[:, None]
        coefficients = np.linalg.solve(weighted @ design + ridge, weighted @ offsets[..., None])
        residuals = offsets - (design @ coefficients)[..., 0]
    table = (np.arange(256) + (TONE_BASIS @ coefficients)[..., 0]).round().clip(0, 255).astype(np.uint8)
    residual = np.quantile(np.abs(table[np.arange(3), inputs].astype(np.int16) - outputs), 0.75)
    return np.ascontiguousarray(table.T[None]), float(residual)
