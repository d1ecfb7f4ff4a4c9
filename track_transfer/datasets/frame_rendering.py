"""Converting a video's decoded frames to upright 8-bit RGB."""

from collections import defaultdict
from fractions import Fraction
from pathlib import Path
from threading import get_ident

import av
import numpy as np
from av.video.reformatter import VideoReformatter

from track_transfer.datasets.bit_depth import estimate_display_range, scale_to_uint8
from track_transfer.errors import UnreadableFileError
from track_transfer.structures.boxes import Size

# Matrix coefficients of ITU-T H.273. FFmpeg's scaler refuses the reserved value, YCgCo, and all above BT.2020 NCL.
UNSPECIFIED, RESERVED, YCGCO, BT2020_NCL, BT2020_CL = 2, 3, 8, 9, 10
SUBSTITUTE_MATRICES = {RESERVED: UNSPECIFIED, YCGCO: UNSPECIFIED, BT2020_CL: BT2020_NCL}


class FrameRenderer:
    """Takes the orientation, the size and the range of values from a video's first frame."""

    def __init__(self, path: Path, first_frame: av.VideoFrame, sample_aspect_ratio: Fraction) -> None:
        self._path = path
        # Setting up a scaler costs more than running it, so each is kept, by thread and output size.
        self._scalers = defaultdict[tuple[int, Size], VideoReformatter](VideoReformatter)
        # The display matrix maps (x, y) to (a x + c y, b x + d y). `rotation` alone cannot express a mirror image.
        matrix = first_frame.side_data.get("DISPLAYMATRIX")
        a, b, _, c, d = np.frombuffer(bytes(matrix), np.int32)[:5].tolist() if matrix else (1, 0, 0, 0, 1)
        self._is_transposed = abs(b) > abs(a)
        self._x_step, self._y_step = (-1 if value < 0 else 1 for value in ((c, b) if self._is_transposed else (a, d)))
        width = max(1, round(first_frame.width * sample_aspect_ratio))
        self.size: Size = (first_frame.height, width) if self._is_transposed else (width, first_frame.height)
        self._is_ycgco = first_frame.colorspace == YCGCO and len(first_frame.format.components) >= 3
        self._is_ycgco &= not first_frame.format.is_rgb
        self._display_range = None
        if first_frame.format.name.startswith("gray16"):  # Thermal and scientific cameras.
            self._display_range = estimate_display_range(first_frame.to_ndarray())
        self.render_frame(first_frame, (2, 2))  # An unsupported format fails here, before any frame is used.

    def render_frame(self, frame: av.VideoFrame, size: Size) -> np.ndarray:
        """Upright uint8 H x W x 3 RGB, where `size` is (W, H)."""
        stored_size = (size[1], size[0]) if self._is_transposed else size
        frame.colorspace = SUBSTITUTE_MATRICES.get(frame.colorspace, frame.colorspace)
        if self._display_range:
            gray = scale_to_uint8(self._scale_frame(frame, stored_size, "gray16le"), self._display_range)
            pixels = np.dstack([gray] * 3)
        elif self._is_ycgco:
            luma, green, orange = self._scale_frame(frame, stored_size, "yuvj444p").astype(np.int16)
            green, orange = green - 128, orange - 128
            pixels = np.dstack([luma - green + orange, luma + green, luma - green - orange]).clip(0, 255)
        else:
            pixels = self._scale_frame(frame, stored_size, "rgb24")
        if self._is_transposed:
            pixels = pixels.swapaxes(0, 1)
        return pixels[:: self._y_step, :: self._x_step].astype(np.uint8, order="C")

    def _scale_frame(self, frame: av.VideoFrame, size: Size, pixel_format: str) -> np.ndarray:
        try:
            scaler = self._scalers[get_ident(), size]
            return scaler.reformat(frame, *size, pixel_format, interpolation="AREA", threads=1).to_ndarray()
        except av.FFmpegError as error:
            raise UnreadableFileError(
                f"{self._path}: cannot convert the pixel format {frame.format.name} with color space "
                f"{frame.colorspace} to RGB. Re-encode the video as BT.709."
            ) from error
