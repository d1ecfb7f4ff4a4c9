"""A video's frames by their numbers, for work that needs only those whose results are not cached."""

from collections.abc import Callable, Iterator

import numpy as np

from track_transfer.datasets.videos import Frame, Video, read_frames


def open_frame_reader(video: Video) -> Callable[[int], np.ndarray]:
    """Gives a frame's uint8 H x W x 3 pixels. Rising numbers cost one pass over the video; a lower one starts anew."""
    frames: Iterator[Frame] = iter(())
    reached: int | None = None

    def pixels(number: int) -> np.ndarray:
        nonlocal frames, reached
        if reached is None or number <= reached:
            frames = read_frames(video)
        reached = number
        return next(frame for frame in frames if frame.index == number).read_pixels()

    return pixels
