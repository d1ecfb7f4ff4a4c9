"""One video, a video file or a directory of frames, and streaming its frames."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from fractions import Fraction
from functools import partial
from pathlib import Path

import av
import numpy as np
from av.container import InputContainer

from track_transfer.datasets.frame_rendering import FrameRenderer
from track_transfer.datasets.images import find_images, read_image, resize_image
from track_transfer.datasets.limits import MAX_FRAME_PIXELS
from track_transfer.errors import UnreadableFileError
from track_transfer.structures.boxes import Size
from track_transfer.utils.files import hash_file, hash_values
from track_transfer.utils.skipped_inputs import skip_logger

DEFAULT_FRAME_RATE = Fraction(24)
DURATION_TOLERANCE = 0.5  # Seconds by which a whole file may fall short of its header.


@dataclass(frozen=True)
class Video:
    """`name` is the posix path below the videos directory. `frame_names` selects one shot from a frame directory."""

    name: str
    path: Path
    class_name: str | None
    frame_names: tuple[str, ...] = field(default=(), repr=False)

    def digest(self) -> str:
        """A hash of the content, whatever the video is called."""
        try:
            return hash_values(*map(hash_file, self.list_frame_paths())) if self.path.is_dir() else hash_file(self.path)
        except OSError as error:
            raise UnreadableFileError(f"{error.filename}: {error.strerror}") from error

    def list_frame_paths(self) -> list[Path]:
        return [self.path / name for name in self.frame_names or find_images(self.path)]


@dataclass(frozen=True)
class Frame:
    """`index` counts from 0; `size` is upright, in square pixels, and the same throughout a video."""

    index: int
    size: Size
    _render: Callable[[Size], np.ndarray] = field(repr=False)

    def read_pixels(self, size: Size | None = None) -> np.ndarray:
        """Upright uint8 H x W x 3 RGB. Scaling while converting makes a thumbnail much cheaper than the whole."""
        return self._render(size or self.size)


def read_frames(video: Video) -> Iterator[Frame]:
    """Every frame that decodes, in order. Nothing seeks, since seeking misses frames when the rate varies."""
    frame = None
    for frame in _read_directory_frames(video) if video.path.is_dir() else _read_video_frames(video.path):
        yield frame
    if frame is None:
        raise UnreadableFileError(f"{video.path}: no frame can be decoded")


def read_frame_rate(video: Video) -> Fraction:
    """Mean frames a second. Directories of frames have none, and get 24."""
    if video.path.is_dir():
        return DEFAULT_FRAME_RATE
    with _open_video(video.path) as (container, stream):
        # A raw stream has no duration, and its `average_rate` is only the demuxer's default.
        rate = (stream.average_rate if container.duration else None) or stream.guessed_rate or DEFAULT_FRAME_RATE
        return Fraction(rate.numerator, rate.denominator)


def _read_directory_frames(video: Video) -> Iterator[Frame]:
    size = None
    for index, path in enumerate(video.list_frame_paths()):
        try:
            frame_size = read_image(path, long_side=1).size  # A header alone would not show that a file is cut short.
        except UnreadableFileError as error:
            skip_logger.warning("Skipping the frame %s", error)
            continue
        size = size or frame_size
        yield Frame(index, size, partial(_render_file, path))


def _render_file(path: Path, size: Size) -> np.ndarray:
    return resize_image(read_image(path, max(size)).pixels, size)


@contextmanager
def _open_video(path: Path) -> Iterator[tuple[InputContainer, av.VideoStream]]:
    try:
        container = av.open(path)  # As a string, a name such as `12:30.mp4` would be taken for a protocol.
    except av.FFmpegError as error:
        raise UnreadableFileError(f"{path}: not a readable video ({error.strerror})") from error
    with container:
        stream = container.streams.best("video")
        if not isinstance(stream, av.VideoStream) or stream.codec_context is None:
            raise UnreadableFileError(f"{path}: has no video stream that can be decoded")
        _check_frame_size(path, stream.codec_context.width, stream.codec_context.height)
        yield container, stream


def _check_frame_size(path: Path, width: int, height: int) -> None:
    if width * height > MAX_FRAME_PIXELS:
        raise UnreadableFileError(f"{path}: frames exceed the limit of {MAX_FRAME_PIXELS // 10**6} megapixels")


def _read_video_frames(path: Path) -> Iterator[Frame]:
    renderer = None
    with _open_video(path) as (container, stream):
        for index, decoded in enumerate(_decode_packets(path, container, stream)):
            _check_frame_size(path, decoded.width, decoded.height)  # The size can change within a stream.
            if renderer is None:
                aspect = stream.sample_aspect_ratio or Fraction(1)
                renderer = FrameRenderer(path, decoded, Fraction(aspect.numerator, aspect.denominator))
            yield Frame(index, renderer.size, partial(renderer.render_frame, decoded))


def _decode_packets(path: Path, container: InputContainer, stream: av.VideoStream) -> Iterator[av.VideoFrame]:
    """Carries on past damaged packets, and warns if anything was lost."""
    stream.codec_context.thread_type = "AUTO"
    frames, reached = 0, 0.0
    damaged = False
    try:
        for packet in container.demux():  # All streams, since the stated duration may be that of the sound.
            if packet.pts is not None and packet.time_base:
                reached = max(reached, float((packet.pts + (packet.duration or 0)) * packet.time_base))
            if packet.stream_index != stream.index:
                continue
            damaged |= packet.is_corrupt
            try:
                decoded = stream.decode(packet)
            except av.FFmpegError:
                damaged, decoded = True, []
            frames += len(decoded)
            yield from decoded
    except av.FFmpegError:
        damaged = True
    cut_short = 0 < reached < (container.duration or 0) / av.time_base - DURATION_TOLERANCE
    if frames and (damaged or cut_short):
        skip_logger.warning("%s is damaged or cut short: using the %d frames that decode", path, frames)
