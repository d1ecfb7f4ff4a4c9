"""A few frames of a video, each with its real flow."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from track_transfer.datasets.videos import Frame, Video, read_frames
from track_transfer.motion.flow import FlowMethod, compute_optical_flow
from track_transfer.motion.shots import sample_frames
from track_transfer.structures.boxes import Size
from track_transfer.utils.sampling import sample_evenly

FLOW_LONG_SIDE = 320


@dataclass(frozen=True)
class FlowFrame:
    """`flow` is H x W x 2, to a later frame of the same shot, without camera compensation."""

    frame: Frame
    flow: np.ndarray


def sample_flow_frames(video: Video, count: int, method: FlowMethod, device: str) -> Iterator[FlowFrame]:
    """Up to `count` frames, evenly spaced. Headers cannot be trusted for the length, so the video is read twice."""
    requested = set(sample_evenly(range(sum(1 for _ in read_frames(video)) - 1), count))
    for sample in sample_frames(read_frames(video), stride=1):
        frame = sample.frame
        if frame.index in requested and sample.neighbors and sample.neighbors[-1].index > frame.index:
            size = get_flow_size(frame.size)
            yield FlowFrame(
                frame,
                compute_optical_flow(frame.read_pixels(size), sample.neighbors[-1].read_pixels(size), method, device),
            )


def get_flow_size(size: Size) -> Size:
    width, height = (max(1, round(side * FLOW_LONG_SIDE / max(size))) for side in size)
    return width, height


def get_flow_path(image: Path) -> Path:
    """The path of the flow file that `tt frames` writes for `image`."""
    return image.with_suffix(".flow.npy")
