"""The frames of a video with their timestamps, optionally at a lower rate."""

import math
from array import array
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import av
import numpy as np

from track_transfer.datasets.videos import Frame, Video, read_frame_rate, read_frames

# Containers such as Matroska round timestamps to milliseconds.
TIMESTAMP_TOLERANCE_SECONDS = 1e-3


def sample_frames(video: Video, fps: float | None = None) -> Iterator[tuple[Frame, float]]:
    """Frames with their seconds since the first. With `fps`, the first frame of each interval of 1 / `fps` seconds."""
    rate, timestamps, previous_interval = read_frame_rate(video), _read_timestamps(video.path), -1
    for frame in read_frames(video):
        seconds = float(timestamps[frame.index] if frame.index < len(timestamps) else frame.index / rate)
        interval = frame.index if fps is None else math.floor((seconds + TIMESTAMP_TOLERANCE_SECONDS) * fps)
        if interval > previous_interval:
            previous_interval = interval
            yield frame, seconds


def read_extent(video: Video) -> tuple[int, float] | None:
    """The frame count and the seconds, without decoding. None for a raw stream."""
    rate = read_frame_rate(video)
    if video.path.is_dir():
        return (frame_count := len(video.list_frame_paths())), float(frame_count / rate)
    timestamps = _read_timestamps(video.path)
    return (len(timestamps), float(timestamps[-1] + 1 / rate)) if len(timestamps) else None


def _read_timestamps(path: Path) -> np.ndarray:
    """From the packets, since the frame rate may vary. Empty for a raw stream, which stores none."""
    timestamps = array("d")
    with suppress(av.FFmpegError), av.open(path) as container:
        stream = container.streams.best("video")
        for packet in container.demux(stream) if stream else ():
            if packet.size and not packet.is_discard:
                if packet.pts is None or packet.time_base is None:
                    return np.zeros(0)
                timestamps.append(float(packet.pts * packet.time_base))
    return np.sort(timestamps) - min(timestamps, default=0)
