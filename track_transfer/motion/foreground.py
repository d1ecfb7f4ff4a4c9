"""Background subtraction against several registered frames of the same shot."""

from collections.abc import Sequence

import cv2
import numpy as np

from track_transfer.motion.registration import match_illumination, normalize_contrast
from track_transfer.structures.boxes import get_size

# The threshold in grey levels is MIN_THRESHOLD plus NOISE_FACTOR times the median absolute difference.
MIN_THRESHOLD, NOISE_FACTOR = 6.0, 2.0
CLIPPED_LEVEL = 245
STRUCTURE_WINDOW, MIN_STRUCTURE_CHANGE = (7, 7), 15  # In grey levels of the contrast-normalized frames.
NEIGHBORHOOD = np.ones((3, 3), np.uint8)


def compute_foreground_scores(pixels: np.ndarray, references: Sequence[tuple[np.ndarray, np.ndarray]]) -> np.ndarray:
    """H x W change of `pixels`, in units of the noise threshold, so that foreground exceeds 1.

    Each reference is a uint8 H x W x 3 frame with the 3 x 3 homography from `pixels` to it. A pixel is background if
    it matches a third of the references that show it, so an object leaves no ghost at its other positions.
    """
    shape = pixels.shape[:2]
    lowest = [np.full(shape, 255, np.uint8) for _ in range(len(references) // 3 + 1)]
    valid_counts, noise_levels = np.zeros(shape, np.uint8), []
    for reference, homography in references:
        aligned, valid = _warp_reference(reference, homography)
        if not valid.any():
            continue
        aligned = match_illumination(aligned, pixels, valid)
        noise_levels.append(cv2.absdiff(aligned[::8, ::8], pixels[::8, ::8])[valid[::8, ::8] > 0].max(1, initial=0))
        difference = _compute_difference(pixels, aligned) | ~valid
        valid_counts += valid & 1
        for rank, values in enumerate(lowest):  # Insertion sort of the smallest differences.
            lowest[rank], difference = np.minimum(values, difference), np.maximum(values, difference)
    change = lowest[0] * (valid_counts >= max(1, min(2, len(references))))
    for rank in range(1, len(lowest)):
        np.copyto(change, lowest[rank], where=valid_counts > 3 * rank)
    noise = min((float(np.median(levels)) for levels in noise_levels if len(levels)), default=0.0)
    return change * np.float32(1 / (MIN_THRESHOLD + NOISE_FACTOR * noise))


def compute_changed_fraction(pixels: np.ndarray, reference: np.ndarray, homography: np.ndarray) -> float:
    """The fraction of `pixels` that differs from one reference. No tone curve restores highlights clipped in it."""
    # Blurring removes the differences in sharpness that resampling and shake cause.
    first, second = (cv2.GaussianBlur(frame, (3, 3), 0) for frame in (pixels, reference))
    changed = compute_foreground_scores(first, [(second, homography)]) > 1
    aligned, _ = _warp_reference(second, homography)
    changed &= aligned.max(2) < CLIPPED_LEVEL
    # Lighting that the tone curves miss changes colours but preserves the local structure.
    structure_change = cv2.absdiff(normalize_contrast(first), normalize_contrast(aligned))
    changed &= cv2.blur(structure_change, STRUCTURE_WINDOW) > MIN_STRUCTURE_CHANGE
    return float(cv2.medianBlur(changed.astype(np.uint8), 3).mean())


def _warp_reference(reference: np.ndarray, homography: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The aligned reference, and a uint8 H x W mask that is 255 where it has data."""
    valid, size = np.full(reference.shape[:2], 255, np.uint8), get_size(reference)
    if np.array_equal(homography, np.eye(3)):
        return reference, valid
    flags = cv2.WARP_INVERSE_MAP | cv2.INTER_LINEAR
    aligned = cv2.warpPerspective(reference, homography, size, flags=flags, borderMode=cv2.BORDER_REPLICATE)
    return aligned, cv2.erode(cv2.warpPerspective(valid, homography, size, flags=cv2.WARP_INVERSE_MAP), NEIGHBORHOOD)


def _compute_difference(pixels: np.ndarray, reference: np.ndarray) -> np.ndarray:
    """H x W distance to the range of the reference's 3 x 3 neighbourhood, which tolerates 1 px of misregistration."""
    above = cv2.subtract(pixels, cv2.dilate(reference, NEIGHBORHOOD))
    below = cv2.subtract(cv2.erode(reference, NEIGHBORHOOD), pixels)
    red, green, blue = cv2.split(above | below)
    return np.maximum(np.maximum(red, green), blue)
