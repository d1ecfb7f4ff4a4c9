"""Drawing boxes on images, and laying images out side by side."""

import colorsys
import math
from collections.abc import Sequence
from functools import cache

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from track_transfer.datasets.images import resize_image
from track_transfer.structures.boxes import Detections

Font = ImageFont.FreeTypeFont | ImageFont.ImageFont

# Pillow's built-in font covers little beyond ASCII. These come with Linux, macOS and Windows, and cover most scripts.
SYSTEM_FONTS = (
    *("DejaVuSans.ttf", "NotoSans-Regular.ttf", "NotoSansCJK-Regular.ttc"),
    *("Arial Unicode.ttf", "arial.ttf", "msyh.ttc", "malgun.ttf", "Nirmala.ttf"),
)
GOLDEN_RATIO = (math.sqrt(5) - 1) / 2
GRID_GAP, GRID_GRAY = 4, 32


def get_class_color(index: int) -> tuple[int, int, int]:
    """A light color, on which black text is legible. Consecutive indices are far apart in hue."""
    red, green, blue = colorsys.hsv_to_rgb((0.14 + index * GOLDEN_RATIO) % 1, 0.62, 1)
    return round(255 * red), round(255 * green), round(255 * blue)


def draw_detections(
    pixels: np.ndarray, detections: Detections, classes: Sequence[str], labels: Sequence[str] | None = None
) -> np.ndarray:
    """A copy of uint8 H x W x 3 `pixels` with labeled boxes, given in its coordinates. The highest score is on top.

    `labels` replaces each box's class name and score. An empty one draws the box alone.
    """
    image = Image.fromarray(pixels)
    draw = ImageDraw.Draw(image)
    line_width = max(1, round(max(image.size) / 200))
    text_size = max(10, round(max(image.size) / 36))
    scores, class_indices = detections.scores.tolist(), detections.classes.tolist()
    if labels is None:
        labels = [f"{classes[index]} {score:.2f}" for index, score in zip(class_indices, scores, strict=True)]
    rows = zip(scores, class_indices, detections.boxes.tolist(), labels, strict=True)
    for _, index, (x1, y1, x2, y2), label in sorted(rows):
        color, text = get_class_color(index), " ".join(label.split())
        draw.rectangle((x1, y1, max(x1, x2 - 1), max(y1, y2 - 1)), outline=color, width=line_width)
        if not text:
            continue
        font = _select_font(text.rstrip("0123456789."), text_size)  # Without the score, to keep the cache small.
        left, top, right, bottom = font.getbbox(text)
        width, height = right - left + 2 * line_width, bottom - top + 2 * line_width
        x, y = max(0, min(x1, image.width - width)), max(0, y1 - height)
        draw.rectangle((x, y, x + width, y + height), color)
        draw.text((x + line_width - left, y + line_width - top), text, "black", font)
    return np.array(image)


def make_image_grid(images: Sequence[np.ndarray], columns: int, cell_width: int = 320) -> np.ndarray:
    """Images of any shapes in a grid, each scaled to fit a cell of the median shape."""
    aspect = float(np.median([image.shape[0] / image.shape[1] for image in images] or [1]))
    cell_height = round(cell_width * min(max(aspect, 0.25), 2))
    columns = max(1, min(columns, len(images)))
    rows = math.ceil(len(images) / columns)
    column_step, row_step = cell_width + GRID_GAP, cell_height + GRID_GAP
    grid = np.full((rows * row_step + GRID_GAP, columns * column_step + GRID_GAP, 3), GRID_GRAY, np.uint8)
    for position, image in enumerate(images):
        scale = min(cell_width / image.shape[1], cell_height / image.shape[0])
        width, height = max(1, round(image.shape[1] * scale)), max(1, round(image.shape[0] * scale))
        row, column = divmod(position, columns)
        x = GRID_GAP + column * column_step + (cell_width - width) // 2
        y = GRID_GAP + row * row_step + (cell_height - height) // 2
        grid[y : y + height, x : x + width] = resize_image(image, (width, height))
    return grid


@cache
def _select_font(text: str, size: int) -> Font:
    """The first installed font with the fewest missing glyphs for `text`."""

    def count_missing_glyphs(font: Font) -> int:
        placeholder = bytes(font.getmask("\uffff"))
        return sum(bytes(font.getmask(character)) == placeholder for character in text if character != " ")

    return min(_load_fonts(size), key=count_missing_glyphs)


@cache
def _load_fonts(size: int) -> list[Font]:
    fonts: list[Font] = []
    for name in SYSTEM_FONTS:
        try:
            fonts.append(ImageFont.truetype(name, size))
        except OSError:
            continue
    return [*fonts, ImageFont.load_default(size)]
