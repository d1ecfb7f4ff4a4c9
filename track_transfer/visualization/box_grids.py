"""Grids of images or video frames with boxes, as PIL images, which notebooks display."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image

from track_transfer.datasets.images import read_image, resize_image
from track_transfer.datasets.videos import Video, read_frames
from track_transfer.errors import TrackTransferError
from track_transfer.structures.boxes import Detections, Size
from track_transfer.structures.sizes import scale_to_long_side
from track_transfer.visualization.drawing import draw_detections, make_image_grid

CELL_WIDTH, COLUMNS = 320, 4


@dataclass(frozen=True)
class Thumbnail:
    """uint8 H x W x 3 `pixels` of an image whose full size is `size`."""

    pixels: np.ndarray
    size: Size

    def draw_boxes(self, detections: Detections, labels: Sequence[str]) -> np.ndarray:
        """`detections` are in pixels of the full image. Their classes select the colors."""
        return draw_detections(self.pixels, detections.rescale(self.size, _fit_to_cell(self.size)), (), labels)


def read_thumbnail(path: Path) -> Thumbnail:
    image = read_image(path, CELL_WIDTH)
    return Thumbnail(resize_image(image.pixels, _fit_to_cell(image.size)), image.size)


def read_frame_thumbnails(video: Video, frame_numbers: Iterable[int]) -> dict[int, Thumbnail]:
    """By frame number, in one pass over the video."""
    requested, thumbnails = set(frame_numbers), dict[int, Thumbnail]()
    for frame in read_frames(video):
        if frame.index in requested:
            thumbnails[frame.index] = Thumbnail(frame.read_pixels(_fit_to_cell(frame.size)), frame.size)
        if len(thumbnails) == len(requested):
            break
    return thumbnails


def render_grid(cells: Sequence[np.ndarray], columns: int = COLUMNS) -> Image.Image:
    if not cells:
        raise TrackTransferError("There is nothing to plot: the result is empty.")
    return Image.fromarray(make_image_grid(cells, columns, CELL_WIDTH))


def _fit_to_cell(size: Size) -> Size:
    return scale_to_long_side(size, CELL_WIDTH)
