"""Procedural scenery and objects. A sprite is uint8 H x W x 4 RGBA, cropped to what it shows."""

import colorsys
from collections.abc import Callable

import cv2
import numpy as np
from numpy.random import Generator
from PIL import Image, ImageDraw

from track_transfer.structures.boxes import Size

Color = tuple[int, ...]
Corners = tuple[int, int, int, int]

SPRITE_CANVAS = (400, 260)  # Objects are drawn at this size and then shrunk, which smooths their edges.
INK, GLASS, STEEL, WHITE = (28, 28, 34), (185, 222, 238), (190, 194, 200), (250, 250, 245)
# The hue, saturation and value of the far half of a scene, then of the near half.
LANDSCAPES = (
    ((0.57, 0.35, 0.92), (0.27, 0.45, 0.55)),
    ((0.10, 0.25, 0.95), (0.10, 0.42, 0.76)),
    ((0.53, 0.45, 0.75), (0.55, 0.55, 0.48)),
    ((0.62, 0.12, 0.82), (0.62, 0.08, 0.50)),
    ((0.95, 0.22, 0.90), (0.74, 0.25, 0.46)),
    ((0.45, 0.20, 0.85), (0.06, 0.40, 0.50)),
)


def draw_background(rng: Generator, size: Size) -> np.ndarray:
    """Clouds over rolling ground, with enough grain everywhere for optical flow. Returns uint8 H x W x 3."""
    width, height = size
    far, near = (np.array(_make_color(*tone), np.float32) for tone in LANDSCAPES[rng.integers(len(LANDSCAPES))])
    clouds = (_generate_noise(rng, size, 70) + 0.4 * _generate_noise(rng, size, 22)).clip(0, 1.5)[..., None] * 0.45
    scene = far + (255 - far) * clouds
    rows = np.arange(height, dtype=np.float32)[:, None]
    horizon = rng.uniform(0.2, 0.55)
    for blend_weight, offset in ((0.45, 0.0), (0.75, 0.12), (1.0, 0.3)):
        ridge = height * (horizon + offset + 0.05 * _generate_noise(rng, (width, 1), 90))
        scene += (far + (near - far) * blend_weight - scene) * (rows - ridge).clip(0, 1)[..., None]
    grain = (_generate_noise(rng, size, 3) + _generate_noise(rng, size, 9)) * (2.5 + 5 * rows / height)
    return (scene + grain[..., None]).clip(0, 255).astype(np.uint8)


def draw_car(rng: Generator, width: int) -> np.ndarray:
    canvas_image, draw = _create_canvas()
    paint, dark, _ = _sample_palette(rng)
    roof, rear = rng.uniform(35, 65), rng.uniform(25, 85)
    draw.polygon([(rear, 125), (rear + 40, roof), (245, roof), (305, 125)], paint)
    draw.polygon([(rear + 22, 118), (rear + 49, roof + 12), (176, roof + 12), (176, 118)], GLASS, INK, 3)
    draw.polygon([(188, 118), (188, roof + 12), (239, roof + 12), (282, 118)], GLASS, INK, 3)
    draw.rounded_rectangle((8, 120, 392, 200), 28, paint)
    draw.rounded_rectangle((2, 180, 398, 202), 10, dark)
    draw.line([(182, 122), (182, 182), (272, 182), (290, 124)], dark, 3)
    for x in (146, 196):
        draw.rounded_rectangle((x, 134, x + 24, 141), 3, STEEL)
    draw.ellipse((364, 134, 391, 156), (255, 236, 150), INK, 2)
    draw.rounded_rectangle((8, 138, 26, 160), 5, (215, 35, 35), INK, 2)
    for x in (92, 312):
        for radius, color in ((48, dark), (41, INK), (23, STEEL), (8, INK)):
            draw.circle((x, 196), radius, color)
    return _finalize_sprite(rng, canvas_image, width)


def draw_fish(rng: Generator, width: int) -> np.ndarray:
    canvas_image, draw = _create_canvas()
    paint, dark, pale = _sample_palette(rng)
    depth, tail = rng.uniform(62, 88), rng.uniform(55, 78)
    draw.polygon([(120, 130), (6, 130 - tail), (38, 130), (6, 130 + tail)], dark)
    for spread in np.linspace(-0.8, 0.8, 5):
        draw.line([(110, 130), (18 + 24 * (1 - abs(spread)), 130 + tail * spread)], paint, 3)
    for side in (-1, 1):
        draw.polygon([(170, 130), (160, 130 + side * (depth + 20)), (235, 130 + side * (depth + 26)), (320, 130)], dark)
    draw.ellipse((85, 130 - depth, 395, 130 + depth), paint)
    draw.chord((85, 130 - depth, 395, 130 + depth), 25, 155, pale)
    for x in range(125, 275, 24):
        reach = depth * np.sqrt(1 - ((x - 240) / 155) ** 2) - 16
        for y in np.arange(130 - reach, 130 + reach, 24):
            draw.arc((x - 12, y - 6, x + 14, y + 20), 100, 260, dark, 3)
    draw.arc((285, 130 - depth * 0.7, 345, 130 + depth * 0.7), 115, 245, dark, 5)
    draw.polygon([(280, 142), (222, 138), (236, 180)], dark)
    for x, radius, color in ((343, 19, INK), (343, 16, WHITE), (346, 9, INK)):
        draw.circle((x, 112), radius, color)
    draw.arc((352, 122, 408, 152), 80, 160, INK, 4)
    return _finalize_sprite(rng, canvas_image, width)


def draw_distractor(rng: Generator, width: int) -> np.ndarray:
    """A bush, a heap of stones or a crate: clutter that belongs to no class."""
    canvas_image, draw = _create_canvas()
    if (kind := rng.integers(3)) == 2:
        wood, edge = _make_color(0.08, 0.5, 0.7), _make_color(0.07, 0.6, 0.42)
        draw.rectangle((90, 30, 310, 230), wood, edge, 18)
        draw.line([(100, 40), (300, 220), (300, 40), (100, 220)], edge, 14)
    else:
        for x, y in rng.uniform((110, 90), (290, 180), (9, 2)):
            hue, saturation = (0.32, 0.6) if kind else (0.1, 0.1)
            draw.circle((x, y), rng.uniform(40, 65), _make_color(hue, saturation, rng.uniform(0.35, 0.6)))
    return _finalize_sprite(rng, canvas_image, width)


DRAW_CLASS: dict[str, Callable[[Generator, int], np.ndarray]] = {"car": draw_car, "fish": draw_fish}


def paste_sprite(canvas: np.ndarray, sprite: np.ndarray, x: int, y: int) -> Corners:
    """Draw a sprite in place with its top left corner at (x, y). Returns the box of the part that is in view."""
    height, width = canvas.shape[:2]
    x1, y1, x2, y2 = np.clip([x, y, x + sprite.shape[1], y + sprite.shape[0]], 0, [width, height] * 2).tolist()
    if x1 < x2 and y1 < y2:
        part = sprite[y1 - y : y2 - y, x1 - x : x2 - x]
        alpha = part[..., 3:] / np.float32(255)
        canvas[y1:y2, x1:x2] = (part[..., :3] * alpha + canvas[y1:y2, x1:x2] * (1 - alpha)).round()
    return x1, y1, x2, y2


def _make_color(hue: float, saturation: float, value: float) -> Color:
    return tuple(round(255 * channel) for channel in colorsys.hsv_to_rgb(hue, saturation, value))


def _sample_palette(rng: Generator) -> tuple[Color, Color, Color]:
    """A bright colour, with a dark and a pale shade of it."""
    hue, saturation = rng.random(), rng.uniform(0.65, 0.9)
    return _make_color(hue, saturation, 0.9), _make_color(hue, saturation, 0.52), _make_color(hue, saturation / 2, 0.97)


def _generate_noise(rng: Generator, size: Size, period: int) -> np.ndarray:
    """Smooth H x W noise of about unit spread, with features `period` pixels apart."""
    coarse = rng.standard_normal((size[1] // period + 2, size[0] // period + 2), dtype=np.float32)
    return cv2.resize(coarse, size, interpolation=cv2.INTER_CUBIC)


def _create_canvas() -> tuple[Image.Image, ImageDraw.ImageDraw]:
    canvas_image = Image.new("RGBA", SPRITE_CANVAS)
    return canvas_image, ImageDraw.Draw(canvas_image)


def _finalize_sprite(rng: Generator, canvas_image: Image.Image, width: int) -> np.ndarray:
    """Crop and shrink a drawing, light it from above, and roughen it so that optical flow can follow it."""
    cropped = canvas_image.crop(canvas_image.getbbox())
    size = (width, max(1, round(width * cropped.height / cropped.width)))
    sprite = np.array(cropped.resize(size, Image.Resampling.HAMMING))
    light = np.linspace(1.1, 0.85, size[1])[:, None] + 0.04 * _generate_noise(rng, size, 3)
    sprite[..., :3] = (sprite[..., :3] * light[..., None]).clip(0, 255)
    return sprite
