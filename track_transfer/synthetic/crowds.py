"""Crowded images and videos of many small sprites, with their true boxes."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.random import Generator
from PIL import Image

from track_transfer.datasets.coco import AnnotationSet, ImageDetections, read_coco, write_coco
from track_transfer.datasets.tags import TaggedImage, write_tags
from track_transfer.structures.boxes import Detections, Size
from track_transfer.synthetic.scenes import CLASSES, DemoDataset
from track_transfer.synthetic.sprites import DRAW_CLASS, draw_background, paste_sprite

WIDTH_JITTER = 0.15
CROWD_SIZES, CROWD_COLUMNS = (16, 30), 10


def draw_crowd_image(
    rng: Generator, size: Size, contents: Sequence[str], object_width: int = 24
) -> tuple[np.ndarray, Detections]:
    """One sprite of about `object_width` pixels for each class name in `contents`; no two overlap."""
    canvas = draw_background(rng, size)
    sprites, positions = _sample_sprites(rng, size, contents, object_width)
    boxes = [paste_sprite(canvas, sprite, x, y) for sprite, (x, y) in zip(sprites, positions.tolist(), strict=True)]
    classes = torch.tensor([CLASSES.index(name) for name in contents], dtype=torch.long)
    return canvas, Detections(torch.tensor(boxes, dtype=torch.float32).reshape(-1, 4), classes, torch.ones(len(boxes)))


def add_crowd_images(demo: DemoDataset, image_count: int, seed: int = 0) -> None:
    """Add images with many objects of one class to a generated dataset's images, tags and truth."""
    rng, truth = np.random.default_rng(seed), read_coco(demo.truth)
    images, size = [], truth.images[0].size
    for index in range(image_count):
        contents = [CLASSES[index % len(CLASSES)]] * int(rng.integers(*CROWD_SIZES))
        pixels, boxes = draw_crowd_image(rng, size, contents, size[0] // CROWD_COLUMNS)
        images.append(ImageDetections(f"crowd_{index:03}.jpg", size, boxes))
        Image.fromarray(pixels).save(demo.images / images[-1].name, quality=92)
    images += truth.images
    tags = [frozenset(CLASSES[index] for index in image.detections.classes.tolist()) for image in images]
    write_tags(demo.tags, [TaggedImage(image.name, labels) for image, labels in zip(images, tags, strict=True)])
    write_coco(demo.truth, AnnotationSet(CLASSES, tuple(images)))


def draw_crowd_video(
    rng: Generator,
    size: Size,
    contents: Sequence[str],
    frame_count: int,
    *,
    object_width: int = 24,
    speed: float = 2.0,
    pan_speed: int = 0,
) -> tuple[list[np.ndarray], np.ndarray]:
    """Frames, and the T x N x 4 pixel boxes of one sprite for each class name in `contents`.

    Sprites move in straight lines at about `speed` pixels per frame, cross each other, and reflect at the frame's
    edges. The background scrolls by `pan_speed` pixels per frame.
    """
    background = draw_background(rng, (size[0] + pan_speed * frame_count, size[1]))
    sprites, starts = _sample_sprites(rng, size, contents, object_width)
    angles = rng.uniform(0, 2 * np.pi, len(sprites))
    velocities = speed * rng.uniform(0.7, 1.3, (len(sprites), 1)) * np.stack([np.cos(angles), np.sin(angles)], 1)
    limits = np.array(size) - np.array([sprite.shape[1::-1] for sprite in sprites]).reshape(-1, 2)
    frames, boxes = [], []
    for index in range(frame_count):
        unbounded = starts + index * (velocities - (pan_speed, 0))
        positions = (limits - np.abs(unbounded % (2 * limits) - limits)).round().astype(int).tolist()
        frames.append(background[:, pan_speed * index : pan_speed * index + size[0]].copy())
        boxes.append(
            [paste_sprite(frames[-1], sprite, x, y) for sprite, (x, y) in zip(sprites, positions, strict=True)]
        )
    return frames, np.array(boxes, np.float32).reshape(frame_count, len(sprites), 4)


def _sample_sprites(
    rng: Generator, size: Size, contents: Sequence[str], object_width: int
) -> tuple[list[np.ndarray], np.ndarray]:
    """N sprites and their N x 2 top left corners, each inside its own cell of a grid."""
    cell_side = int(object_width * (1 + WIDTH_JITTER)) + 3
    column_count, row_count = size[0] // cell_side, size[1] // cell_side
    if len(contents) > column_count * row_count:
        raise ValueError(
            f"size={size} holds at most {column_count * row_count} sprites of object_width={object_width}; "
            f"got {len(contents)}."
        )
    sprites, positions = [], []
    for name, cell in zip(contents, rng.permutation(column_count * row_count).tolist(), strict=False):
        sprite = DRAW_CLASS[name](rng, round(object_width * rng.uniform(1 - WIDTH_JITTER, 1 + WIDTH_JITTER)))
        sprites.append(sprite[:, ::-1] if rng.random() < 0.5 else sprite)
        offset = rng.integers(1, np.maximum(2, cell_side - np.array(sprite.shape[1::-1])))
        positions.append(np.array([cell % column_count, cell // column_count]) * cell_side + offset)
    return sprites, np.array(positions, int).reshape(-1, 2)
