"""Fitting the projection that separates instances, on real and synthetic images with several objects of a class."""

from collections.abc import Mapping, Sequence
from functools import reduce

import numpy as np
import torch
from torch import Tensor

from track_transfer.datasets.images import read_image, resize_image
from track_transfer.features.image_dataset import ImageDataset
from track_transfer.features.ridge_classifier import RidgeClassifier
from track_transfer.features.score_maps import ConnectedComponents, find_nonempty_components, upsample_scores
from track_transfer.label_sources.mask_transfer.instance_separation import ScatterMatrices
from track_transfer.parallel import parallel_stream, split_batches
from track_transfer.structures.boxes import get_size, rescale_boxes
from track_transfer.utils.sampling import derive_seed, sample_evenly

MAX_IMAGES = 2000
IMAGES_PER_JOB = 50
# Where fewer images than this show several separate objects, synthetic duplicates make up the number.
TARGET_SAMPLE_COUNT = 100
MIN_CELLS = 4
MIN_MASS_FRACTION = 0.1
DUPLICATE_CANVAS = (0.5, 0.69)  # Height and width, of the backbone's usual long side.
BLURRED_SIZE = (8, 6)
DUPLICATE_SIDE = (4 / 16, 9 / 16)  # Of that height.
DUPLICATE_SPACING = (0.7, 1.1)  # In widths.


def fit_instance_projection(
    dataset: ImageDataset, models: Mapping[int, RidgeClassifier], threshold: float, seed: int
) -> Tensor:
    """C x D: the token projection of `separate_instances`, fitted to each image's connected components."""
    tagged = sample_evenly(
        [(index, tag) for index, image in enumerate(dataset.images) for tag in image.tags], MAX_IMAGES
    )
    channels = dataset.extractor.backbone.channels

    def list_instance_tokens(index: int, tag: int) -> list[Tensor]:
        tokens = dataset.load_features(index).tokens
        components = _find_coarse_components(tokens, models[tag], threshold)
        rows = (components.masses >= MIN_MASS_FRACTION * components.masses[0]).nonzero()[:, 0]
        return [
            instance_tokens for row in rows if len(instance_tokens := tokens[components.labels == row]) >= MIN_CELLS
        ]

    def compute_image_scatter(job: Sequence[tuple[int, int]]) -> ScatterMatrices:
        return ScatterMatrices.from_images((list_instance_tokens(*pair) for pair in job), channels)

    def compute_duplicate_scatter(sample_index: int) -> ScatterMatrices:
        rng = np.random.default_rng(derive_seed(seed, "twins", sample_index))
        index, tag = tagged[rng.integers(len(tagged))]
        crop, mask = _crop_largest_instance(dataset, index, models[tag], threshold)
        return ScatterMatrices.from_images([_synthesize_duplicates(dataset, index, crop, mask, rng)], channels)

    jobs = split_batches(tagged, IMAGES_PER_JOB)
    real_scatter = reduce(ScatterMatrices.__add__, parallel_stream(compute_image_scatter, jobs, "Separate objects"))
    duplicate_scatters = parallel_stream(
        compute_duplicate_scatter,
        range(max(0, min(TARGET_SAMPLE_COUNT, 4 * len(tagged)) - real_scatter.image_count)),
        "Duplicates",
    )
    return reduce(ScatterMatrices.__add__, duplicate_scatters, real_scatter).compute_directions()


def _find_coarse_components(tokens: Tensor, model: RidgeClassifier, threshold: float) -> ConnectedComponents:
    return find_nonempty_components(model.compute_normalized_scores(tokens).clamp(min=1e-6), threshold)


def _crop_largest_instance(
    dataset: ImageDataset, index: int, model: RidgeClassifier, threshold: float
) -> tuple[np.ndarray, np.ndarray]:
    """The H x W x 3 pixels in the box of an image's largest object, and its H x W mask."""
    components = _find_coarse_components(dataset.load_features(index).tokens, model, threshold)
    pixels = read_image(dataset.images[index].path, dataset.extractor.image_side).pixels
    corners = rescale_boxes(components.boxes[0], (1, 1), get_size(pixels))
    x1, y1, x2, y2 = torch.cat([corners[:2].floor(), corners[2:].ceil()]).int().tolist()
    mask = upsample_scores(components.labels == 0, torch.from_numpy(pixels)) > 0.5
    return pixels[y1:y2, x1:x2], mask.numpy()[y1:y2, x1:x2]


def _synthesize_duplicates(
    dataset: ImageDataset, index: int, crop: np.ndarray, mask: np.ndarray, rng: np.random.Generator
) -> list[Tensor]:
    """The tokens of two or three copies of `crop`, pasted side by side on a blurred copy of its image.

    The copies have the same appearance, so their tokens differ only by instance.
    """
    stride = dataset.extractor.backbone.stride
    height, width = (
        max(2, round(fraction * dataset.extractor.long_side / stride)) * stride for fraction in DUPLICATE_CANVAS
    )
    canvas = resize_image(
        resize_image(read_image(dataset.images[index].path, width).pixels, BLURRED_SIZE), (width, height)
    )
    instance_ids = np.zeros((height, width), np.int64)
    side, left, center_y = (
        rng.uniform(*DUPLICATE_SIDE) * height,
        rng.uniform(0, 0.3) * width,
        rng.uniform(0.3, 0.7),
    )
    count = int(rng.integers(2, 4))
    for instance_id in range(1, count + 1):
        scale = min(side * rng.uniform(0.75, 1.3) / mask.size**0.5, 0.9 * height / max(mask.shape))
        crop_width, crop_height = (max(1, round(extent * scale)) for extent in mask.shape[::-1])
        x, y = (
            int(min(left, width - crop_width)),
            int(np.clip(rng.normal(center_y, 0.15) * height - crop_height / 2, 0, height - crop_height)),
        )
        step = rng.choice([-1, 1])
        crop_mask = resize_image(mask.astype(np.uint8) * 255, (crop_width, crop_height))[:, ::step] > 127
        canvas[y : y + crop_height, x : x + crop_width][crop_mask] = resize_image(crop, (crop_width, crop_height))[
            :, ::step
        ][crop_mask]
        instance_ids[y : y + crop_height, x : x + crop_width][crop_mask] = instance_id
        left += crop_width * rng.uniform(*DUPLICATE_SPACING)

    tokens = dataset.extractor.extract_features([canvas], width)[0].tokens
    cells = torch.from_numpy(instance_ids[stride // 2 :: stride, stride // 2 :: stride])
    return [
        instance_tokens
        for instance_id in range(1, count + 1)
        if len(instance_tokens := tokens[cells == instance_id]) >= MIN_CELLS
    ]
