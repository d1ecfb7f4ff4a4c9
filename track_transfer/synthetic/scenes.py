"""A small synthetic dataset whose true boxes are known: tagged images and videos of cars and fish."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from numpy.random import Generator
from PIL import Image

from track_transfer.datasets.coco import AnnotationSet, ImageDetections, write_coco
from track_transfer.datasets.tags import TaggedImage, write_tags
from track_transfer.datasets.video_writer import write_video
from track_transfer.structures.boxes import Detections, Size
from track_transfer.synthetic.sprites import DRAW_CLASS, Corners, draw_background, draw_distractor, paste_sprite
from track_transfer.utils.files import write_json

CLASSES = tuple(sorted(DRAW_CLASS))
# Images take their contents from this list in turn, so that even a small set is balanced.
CONTENTS: tuple[tuple[str, ...], ...] = (
    *[("car",), ("fish",), (), ("car",), ("fish",), ("car",), ("fish",), ()] * 2,
    *[("car", "fish"), ("car", "car"), ("fish", "fish"), ()],
)


@dataclass(frozen=True)
class DemoDataset:
    """`truth` holds the images' boxes as COCO JSON, and `track_truth` the videos' in the form of `tracks.json`."""

    images: Path
    tags: Path
    videos: Path
    truth: Path
    track_truth: Path


def generate_demo_dataset(
    directory: Path,
    *,
    images: int = 60,
    videos_per_class: int = 2,
    frames: int = 32,
    long_side: int = 336,
    seed: int = 0,
) -> DemoDataset:
    demo = DemoDataset(
        *(directory / name for name in ("images", "tags.csv", "videos", "truth.json", "track_truth.json"))
    )
    size = (long_side // 2 * 2, long_side * 3 // 8 * 2)  # Videos need even sides.
    image_rng, video_rng = np.random.default_rng(seed).spawn(2)

    demo.images.mkdir(parents=True, exist_ok=True)
    tagged, boxed = [], []
    for number in range(images):
        name, contents = f"photo_{number:03}.jpg", CONTENTS[number % len(CONTENTS)]
        pixels, truth = draw_image(image_rng, size, contents)
        Image.fromarray(pixels).save(demo.images / name, quality=92)
        tagged.append(TaggedImage(name, frozenset(contents)))
        boxed.append(ImageDetections(name, size, truth))
    write_tags(demo.tags, tagged)
    write_coco(demo.truth, AnnotationSet(CLASSES, tuple(boxed)))

    tracks = {}
    for class_name in CLASSES:
        for number in range(videos_per_class):
            name = f"{class_name}/clip_{number}.mp4"
            video_frames, boxes = draw_video(video_rng, size, class_name, frames, panning=number % 2 == 1)
            write_video(demo.videos / name, video_frames)
            tracks[name] = {str(index): [box] for index, box in enumerate(boxes)}
    write_json(demo.track_truth, tracks)
    return demo


def draw_cluttered_background(rng: Generator, size: Size) -> np.ndarray:
    """A background with clutter, and nothing of any class."""
    canvas = draw_background(rng, size)
    for _ in range(rng.integers(1, 4)):
        sprite = draw_distractor(rng, round(min(size) * rng.uniform(0.12, 0.26)))
        paste_sprite(canvas, sprite, *_sample_position(rng, sprite, (0, size[1] * 2 // 5, *size)))
    return canvas


def draw_image(
    rng: Generator, size: Size, contents: Sequence[str], widths: tuple[float, float] = (0.2, 0.55)
) -> tuple[np.ndarray, Detections]:
    """One object for each class name in `contents`, side by side; `widths` bounds their fraction of the image's."""
    canvas = draw_cluttered_background(rng, size)
    boxes = []
    column_width = size[0] // max(1, len(contents))
    for class_name, position in zip(contents, rng.permutation(len(contents)).tolist(), strict=True):
        sprite = DRAW_CLASS[class_name](rng, round(min(size[0] * rng.uniform(*widths), 0.8 * column_width)))
        if rng.random() < 0.5:
            sprite = sprite[:, ::-1]
        boxes.append(
            paste_sprite(
                canvas,
                sprite,
                *_sample_position(rng, sprite, (position * column_width, 0, (position + 1) * column_width, size[1])),
            )
        )
    classes = torch.tensor([CLASSES.index(name) for name in contents], dtype=torch.long)
    return canvas, Detections(torch.tensor(boxes, dtype=torch.float32).reshape(-1, 4), classes, torch.ones(len(boxes)))


def draw_video(
    rng: Generator, size: Size, class_name: str, frames: int, *, panning: bool = False
) -> tuple[list[np.ndarray], list[Corners]]:
    """An object that crosses the scenery at 2 to 3 pixels a frame, with its box in each frame."""
    width, height = size
    pan = int(panning)  # Pixels a frame: the camera follows the object, but lags behind it.
    scenery = draw_cluttered_background(rng, (width + pan * frames, height))
    sprite = DRAW_CLASS[class_name](rng, round(width * rng.uniform(0.3, 0.45)))
    steps = np.arange(frames)
    displacement = steps * (rng.uniform(2, 3) - pan)
    x_range = max(1, width - sprite.shape[1] - 8)
    start = 4 + rng.uniform(0.25, 0.75) * max(0, x_range - displacement[-1])
    lefts = 4 + x_range - np.abs((start - 4 + displacement) % (2 * x_range) - x_range)  # It reflects at the edges.
    tops = (height - sprite.shape[0]) * rng.uniform(0.3, 0.7) + 3 * np.sin(steps / 6)

    images, boxes = [], []
    for step, left, top in zip(steps, lefts, tops, strict=True):
        images.append(scenery[:, pan * step : pan * step + width].copy())
        boxes.append(paste_sprite(images[-1], sprite, round(left), round(top)))
    if rng.random() < 0.5:
        images = [image[:, ::-1].copy() for image in images]
        boxes = [(width - x2, y1, width - x1, y2) for x1, y1, x2, y2 in boxes]
    return images, boxes


def _sample_position(rng: Generator, sprite: np.ndarray, region: Corners) -> tuple[int, int]:
    """A top left corner that keeps the sprite inside the region, clear of its edges."""
    x1, y1, x2, y2 = region
    x, y = rng.uniform(0.1, 0.9, 2) * (x2 - x1 - sprite.shape[1], y2 - y1 - sprite.shape[0])
    return x1 + round(x), y1 + round(y)
