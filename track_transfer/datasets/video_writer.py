"""Writing frames as an H.264 video that browsers and phones play."""

from collections.abc import Iterable
from fractions import Fraction
from itertools import chain
from pathlib import Path

import av
import numpy as np

from track_transfer.utils.files import atomic_path


def write_video(path: Path, frames: Iterable[np.ndarray], rate: Fraction | float = 24, comment: str = "") -> None:
    """Streams uint8 H x W x 3 RGB frames of one size. An odd side grows by a pixel, as 4:2:0 colour requires."""
    remaining = iter(frames)
    if (first := next(remaining, None)) is None:
        raise ValueError(f"{path}: a video needs at least one frame")
    height, width = first.shape[:2]
    with atomic_path(path) as partial, av.open(partial, "w") as container:
        container.metadata["comment"] = comment
        options = {"crf": "18", "preset": "veryfast"}
        stream = container.add_stream("libx264", Fraction(rate).limit_denominator(1001), options)
        codec = stream.codec_context
        codec.width, codec.height, codec.pix_fmt = width + width % 2, height + height % 2, "yuv420p"
        codec.thread_count = 1  # The bytes would otherwise depend on the number of cores.
        for pixels in chain([first], remaining):
            even = np.pad(pixels, ((0, height % 2), (0, width % 2), (0, 0)), mode="edge")
            container.mux(stream.encode(av.VideoFrame.from_ndarray(even, format="rgb24")))
        container.mux(stream.encode())


def read_video_comment(path: Path) -> str:
    """The comment that a video was written with. Empty for any other file."""
    try:
        with av.open(path) as container:
            return container.metadata.get("comment", "")
    except av.FFmpegError:
        return ""
