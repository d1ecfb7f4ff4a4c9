"""Mapping samples of more than 8 bits to 8 bits. Files do not state which part of their range the sensor fills."""

import math

import numpy as np

SENSOR_BIT_DEPTHS = (8, 10, 12, 14, 16)
NO_DATA_VALUES = (0, 65535, -9999, -32768, float(np.finfo(np.float32).min))
OUTLIER_PERCENT = 0.1  # Dead and hot pixels.
# Values that span less of the sensor's range than this are stretched. Stretching also shifts hues.
MIN_GRAY_SPAN = 1 / 4
MIN_COLOR_SPAN = 1 / 8
MAX_SAMPLED_PIXELS = 1_000_000
ROWS_PER_STRIP = 256


def estimate_display_range(values: np.ndarray) -> tuple[float, float]:
    """The values to show as black and as white, for H x W or H x W x 3 `values`."""
    stride = math.ceil(math.sqrt(values.shape[0] * values.shape[1] / MAX_SAMPLED_PIXELS))
    samples = values[::stride, ::stride].astype(np.float64)
    samples = samples[np.isfinite(samples)]
    if not samples.size:
        return 0, 1
    measured = samples[~np.isin(samples, NO_DATA_VALUES)]
    if 2 * measured.size > samples.size and np.ptp(measured) > 0:
        samples = measured
    low, high = np.percentile(samples, [OUTLIER_PERCENT, 100 - OUTLIER_PERCENT]).tolist()
    if low == high:
        low, high = float(samples.min()), float(samples.max())

    is_float = values.dtype.kind == "f"
    white_levels = [1] * is_float + [2**bit_depth - 1 for bit_depth in SENSOR_BIT_DEPTHS]
    white = next((level for level in white_levels if high <= level), high)
    min_span = white * (MIN_COLOR_SPAN if values.ndim == 3 else MIN_GRAY_SPAN)
    if low == high or (low >= 0 and (high - low >= min_span or (white == 255 and not is_float))):
        return 0, white
    # Integers get a gain of at most 1, so that the noise of an empty scene does not fill the range.
    return low, high if is_float else max(high, low + 255)


def scale_to_uint8(values: np.ndarray, display_range: tuple[float, float]) -> np.ndarray:
    """Same shape as `values`; NaN becomes 0. Works in strips, to avoid a float copy of a large image."""
    low, high = display_range
    scaled = np.empty(values.shape, np.uint8)
    for top in range(0, len(values), ROWS_PER_STRIP):
        strip = values[top : top + ROWS_PER_STRIP].astype(np.float64).clip(low, high)
        scaled[top : top + ROWS_PER_STRIP] = np.nan_to_num((strip - low) * (255 / (high - low))).round()
    return scaled
