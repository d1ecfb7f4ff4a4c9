"""Streaming shot detection, and sampling of the frames to analyze with their neighbors."""

from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from fractions import Fraction
from itertools import groupby

import cv2
import numpy as np

from track_transfer.datasets.videos import DEFAULT_FRAME_RATE, Frame

THUMBNAIL_SIZE = (48, 32)
COLOR_BINS = 8
CUT_CHANGE = 0.25
RECENT_FRAMES = 4
FLOW_GAP = 2
# Consecutive thumbnails whose gradients correlate this well differ in lighting only.
SAME_SCENE_CORRELATION = 0.8


@dataclass(frozen=True)
class FrameSample:
    """A frame to analyse, with the frames of its shot to measure its flow against: one before, one after."""

    shot: int
    frame: Frame
    neighbors: tuple[Frame, ...]


def detect_shots(frames: Iterable[Frame]) -> Iterator[tuple[int, Frame]]:
    """Each frame with its shot index. A cut changes the colours far more than the last few frames did."""
    shot, previous, recent_changes = 0, None, deque([0.0], maxlen=RECENT_FRAMES)
    for frame in frames:
        thumbnail = frame.read_pixels(THUMBNAIL_SIZE)
        histogram = _compute_color_histogram(thumbnail)
        if previous is not None:
            change = float(np.abs(histogram - previous[0]).sum() / 2)
            shot += change > CUT_CHANGE + 2 * max(recent_changes) and not _is_same_scene(thumbnail, previous[1])
            recent_changes.append(change)
        previous = histogram, thumbnail
        yield shot, frame


def limit_frame_stride(stride: int, frame_rate: Fraction | float) -> int:
    """At most one second of frames; or the duration of `stride` frames at the default rate, if that is longer."""
    return max(1, min(stride, round(frame_rate * max(1.0, stride / float(DEFAULT_FRAME_RATE)))))


def sample_frames(frames: Iterable[Frame], stride: int) -> Iterator[FrameSample]:
    """Every `stride`th frame of each shot, and its last, so that boxes can be interpolated for all."""
    for shot, shot_frames in groupby(detect_shots(frames), key=lambda pair: pair[0]):
        window = deque[Frame](maxlen=2 * FLOW_GAP + 1)
        count = 0
        for count, (_, frame) in enumerate(shot_frames, 1):
            window.append(frame)
            if count > FLOW_GAP and (count - 1 - FLOW_GAP) % stride == 0:
                yield _make_sample(shot, window, len(window) - 1 - FLOW_GAP)
        for position in range(max(0, count - FLOW_GAP), count):
            if position % stride == 0 or position == count - 1:
                yield _make_sample(shot, window, len(window) - count + position)


def _make_sample(shot: int, window: deque[Frame], center: int) -> FrameSample:
    neighbor_indices = max(0, center - FLOW_GAP), min(len(window) - 1, center + FLOW_GAP)
    return FrameSample(shot, window[center], tuple(window[index] for index in neighbor_indices if index != center))


def _is_same_scene(first: np.ndarray, second: np.ndarray) -> bool:
    """Compares gradients, since unrelated scenes often share a bright top and a dark bottom."""
    a, b = (np.stack(np.gradient(thumbnail.astype(np.float32), axis=(0, 1))).ravel() for thumbnail in (first, second))
    return bool(a @ b > SAME_SCENE_CORRELATION * np.linalg.norm(a) * np.linalg.norm(b))


def _compute_color_histogram(thumbnail: np.ndarray) -> np.ndarray:
    counts = cv2.calcHist([thumbnail], [0, 1, 2], None, [COLOR_BINS] * 3, [0, 256] * 3)
    return counts / counts.sum()
