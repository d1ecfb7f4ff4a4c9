"""The pairs of the Siamese loss: video frames with their real flow, and images with hallucinated flow."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from track_transfer.config import Config
from track_transfer.datasets.images import resize_image
from track_transfer.datasets.videos import Video
from track_transfer.errors import UnreadableFileError
from track_transfer.features.image_dataset import ImageDataset
from track_transfer.features.views import ImageView, Render, make_image_view, make_rendered_views
from track_transfer.motion.camera import remove_camera_motion
from track_transfer.motion.flow import resize_flow
from track_transfer.motion.flow_color import flow_to_rgb
from track_transfer.motion.video_flow import get_flow_path, sample_flow_frames
from track_transfer.parallel import parallel_map
from track_transfer.structures.boxes import Size
from track_transfer.training.hallucination import (
    HallucinationMetrics,
    Hallucinator,
    evaluate_hallucinator,
    train_hallucinator,
)
from track_transfer.utils.cache import CacheEntry, Tensors
from track_transfer.utils.sampling import sample_evenly
from track_transfer.utils.skipped_inputs import skip_logger

PAIR_SHAPE = (4, 3)
# Flow is kept at this many values a cell: outlines survive, and tens of thousands of fields fit in memory.
FLOW_PER_CELL = 4
HELD_OUT_EVERY = 5


@dataclass(frozen=True)
class MotionSource:
    """An image (`image` is its index) or a video frame, at the backbone's input size, with the classes that it shows.

    `flow` is H x W x 2, without the camera's motion. `origin` is the same for frames of one video.
    """

    pixels: Render
    classes: list[int]
    image: int | None
    origin: str
    flow: Tensor | None


@dataclass(frozen=True)
class MotionPair:
    """`flow` is for selection, and is the real one where there is one, even if `motion` shows a hallucinated one."""

    subject: MotionSource
    flow: np.ndarray
    image: ImageView
    motion: ImageView


def make_motion_pairs(
    dataset: ImageDataset, videos: Sequence[Video], config: Config, checkpoint: Callable[[str], CacheEntry]
) -> tuple[list[MotionPair], HallucinationMetrics | None]:
    """No pairs come back if there is no real flow, to use or to learn from."""
    settings, extractor = config.motion, dataset.extractor
    if settings.source == "none":
        return [], None
    size = extractor.get_input_size(PAIR_SHAPE, settings.long_side)
    small = size[0] // extractor.backbone.stride * FLOW_PER_CELL, size[1] // extractor.backbone.stride * FLOW_PER_CELL
    per_video = parallel_map(lambda video: _sample_frame_sources(video, dataset, config, small), videos, "Real flow")
    tagged = sample_evenly([index for index, image in enumerate(dataset.images) if image.tags], settings.max_photos)
    subjects = [
        *(frame for frames in per_video for frame in frames),
        *(_make_image_source(dataset, i, config, small) for i in tagged),
    ]
    if all(subject.flow is None for subject in subjects):
        return [], None
    if settings.source == "real":
        subjects = [subject for subject in subjects if subject.flow is not None]

    def make_views(renders: Sequence[Render], description: str) -> list[ImageView]:
        return make_rendered_views(renders, extractor, description)

    images, error = (
        make_views([partial(_resize_pixels, subject.pixels, size) for subject in subjects], "Paired images"),
        None,
    )
    measured = [subject.flow for subject in subjects]
    if settings.source != "real":
        subjects, error = _hallucinate_flow(subjects, images, config, checkpoint, extractor.device)
    rows = [row for row, subject in enumerate(subjects) if subject.flow is not None]
    flows = [np.asarray(subjects[row].flow) for row in rows]
    motions = make_views([partial(_render_motion_image, flow, size) for flow in flows], "Motion images")
    return [
        MotionPair(subjects[row], flow if measured[row] is None else np.asarray(measured[row]), images[row], motion)
        for row, flow, motion in zip(rows, flows, motions, strict=True)
    ], error


def _sample_frame_sources(video: Video, dataset: ImageDataset, config: Config, size: Size) -> list[MotionSource]:
    extractor, count, method = dataset.extractor, config.motion.frames_per_clip, config.tracking.flow

    def compute() -> Tensors:
        stored = {}
        for row, moving in enumerate(sample_flow_frames(video, count, method, str(extractor.device))):
            stored[f"pixels.{row}"] = torch.from_numpy(
                moving.frame.read_pixels(extractor.get_input_size(moving.frame.size))
            )
            stored[f"flow.{row}"] = torch.from_numpy(moving.flow).half()
        return stored

    def load_pixels(row: int) -> np.ndarray:
        return entry.get_or_compute(compute)[f"pixels.{row}"].numpy()

    try:
        entry = extractor.cache.get_entry(
            "flows", video.digest(), count, method, extractor.long_side, extractor.backbone.stride
        )
        stored = entry.get_or_compute(compute)
    except UnreadableFileError as error:
        skip_logger.warning("Skipping %s", error)
        return []
    classes = [dataset.classes.index(video.class_name)]
    flows = [_compute_object_flow(stored[f"flow.{row}"].numpy(), config, size) for row in range(len(stored) // 2)]
    return [MotionSource(partial(load_pixels, row), classes, None, video.name, flow) for row, flow in enumerate(flows)]


def _make_image_source(dataset: ImageDataset, index: int, config: Config, size: Size) -> MotionSource:
    image = dataset.images[index]
    flow = None
    if (path := get_flow_path(image.path)).is_file():
        try:
            flow = _compute_object_flow(np.load(path), config, size)
        except (ValueError, EOFError) as error:
            skip_logger.warning("Skipping %s: not a flow field (%s)", path, error)
    return MotionSource(make_image_view(dataset, index).pixels, image.tags, index, image.name.rpartition("/")[0], flow)


def _compute_object_flow(flow: np.ndarray, config: Config, size: Size) -> Tensor:
    return torch.from_numpy(resize_flow(remove_camera_motion(flow.astype(np.float32), config.motion.camera), size))


def _hallucinate_flow(
    subjects: Sequence[MotionSource],
    images: Sequence[ImageView],
    config: Config,
    checkpoint: Callable[[str], CacheEntry],
    device: torch.device,
) -> tuple[list[MotionSource], HallucinationMetrics | None]:
    """Images get predicted flow. With `both`, whatever has real flow keeps it; otherwise frames drop out."""
    real = [
        (subject.origin, image, subject.flow)
        for subject, image in zip(subjects, images, strict=True)
        if subject.flow is not None
    ]

    def select_examples(origins: set[str]) -> tuple[list[ImageView], list[Tensor]]:
        return [image for origin, image, _ in real if origin in origins], [
            flow for origin, _, flow in real if origin in origins
        ]

    def fit_model(origins: set[str], name: str) -> Hallucinator:
        return train_hallucinator(
            *select_examples(origins), config.motion.hallucinator_steps, checkpoint(name), config.seed, device
        )

    all_origins, error = {origin for origin, _, _ in real}, None
    if held_out := set(sorted(all_origins)[1::HELD_OUT_EVERY]):
        error = evaluate_hallucinator(
            fit_model(all_origins - held_out, "trial hallucinator"), *select_examples(held_out), len(held_out)
        )
    model, shape, result = fit_model(all_origins, "hallucinator"), real[0][2].shape[:2], []
    for subject, image in zip(subjects, images, strict=True):
        if subject.flow is None or config.motion.source == "hallucinated":
            subject = replace(subject, flow=None if subject.image is None else model.predict(image, shape))
        result.append(subject)
    return result, error


def _resize_pixels(pixels: Render, size: Size) -> np.ndarray:
    return resize_image(pixels(), size)


def _render_motion_image(flow: np.ndarray, size: Size) -> np.ndarray:
    return flow_to_rgb(resize_flow(flow, size))
