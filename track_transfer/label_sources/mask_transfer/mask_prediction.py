"""Applying a class's token model to an image: its objects' masks and boxes."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cache, partial

import numpy as np
import torch
from scipy import ndimage
from torch import Tensor
from torchvision.ops import roi_align

from track_transfer.datasets.images import read_image
from track_transfer.features.extractor import PIXELS_PER_CELL, FeatureMap
from track_transfer.features.image_dataset import ImageDataset
from track_transfer.features.ridge_classifier import RidgeClassifier, compute_score_range, normalize_scores
from track_transfer.features.score_maps import ConnectedComponents, find_nonempty_components, measure_components
from track_transfer.label_sources.mask_transfer.class_models import compute_pixel_scores
from track_transfer.label_sources.mask_transfer.instance_separation import separate_instances
from track_transfer.settings import MaskSettings
from track_transfer.structures.boxes import box_area, box_intersection, box_sizes, clip_boxes, rescale_boxes
from track_transfer.structures.image_labels import MASK_SIDE

# A component under this fraction of the largest one's mass is kept only if it covers this many cells, and reaches this
# fraction of the largest one's response.
SMALL_MASS_FRACTION, MIN_SMALL_CELLS, MIN_SMALL_RESPONSE = 0.1, 2, 0.85
ZOOM_BELOW = 0.5  # Of the image's long side.
ZOOM_SIDE = 0.56  # Of the backbone's usual input.
ZOOM_MARGIN, ZOOM_MARGIN_OF_LONG_SIDE = 0.15, 0.1
# A crop must keep this fraction of the response: a model fitted at one scale may segment only parts at another.
ZOOM_RESPONSE = 0.7
ZOOM_INSIDE = 0.7
ZOOM_MASS_FRACTION = 0.25


@dataclass(frozen=True)
class InstanceMask:
    """One object: its box (4, in fractions of the image) and its mask within the box (48 x 48, bool).

    `mass` is relative to that of the image's largest object, and `response` the model's mean raw score on it.
    """

    box: Tensor
    mask: Tensor
    mass: float
    response: float


@dataclass(frozen=True)
class MaskPredictor:
    """`models` is by class index. `directions` (C x D) is the projection for `separate_instances`; None skips it."""

    dataset: ImageDataset
    models: Mapping[int, RidgeClassifier]
    directions: Tensor | None
    settings: MaskSettings

    def __call__(self, index: int) -> dict[int, list[InstanceMask]]:
        """The objects of each class that the image is tagged with: at least one."""
        image = self.dataset.images[index]
        if not image.tags:
            return {}
        features, result = self.dataset.load_features(index), dict[int, list[InstanceMask]]()
        read_pixels = cache(lambda: read_image(image.path, 4 * self.dataset.extractor.image_side).pixels)
        for tag in image.tags:
            raw_scores = self.models[tag](features.tokens)
            background, _ = compute_score_range(raw_scores)
            result[tag] = []
            for instance_mask in self._predict_instances(features, raw_scores, background):
                is_small = box_sizes(rescale_boxes(instance_mask.box, (1, 1), image.size)).max() <= ZOOM_BELOW * max(
                    image.size
                )
                should_zoom = is_small and self.settings.zoom
                result[tag] += (
                    self._refine_with_zoom(instance_mask, read_pixels, self.models[tag], background)
                    if should_zoom
                    else [instance_mask]
                )
        return result

    def _predict_instances(self, features: FeatureMap, raw_scores: Tensor, background: Tensor) -> list[InstanceMask]:
        """At least one, the largest first, from a model's h x w scores."""
        _, peak = compute_score_range(raw_scores)
        scores = compute_pixel_scores(
            normalize_scores(raw_scores, background, peak), features, self.settings.snap
        ).clamp(min=1e-6)
        components = find_nonempty_components(scores, self.settings.threshold)
        if self.directions is not None and self.settings.part:
            split_mask = partial(
                separate_instances, tokens=features.tokens, directions=self.directions, min_jump=self.settings.part
            )
            components = _separate_components(components, scores, split_mask)
        responses = background + components.compute_means(scores) * (peak - background)
        masses = components.masses / components.masses[0]
        is_distinct = (components.masses * raw_scores.numel() >= MIN_SMALL_CELLS) & (
            responses >= MIN_SMALL_RESPONSE * responses[0]
        )
        return [
            InstanceMask(components.boxes[row], _crop_mask(components, row), float(masses[row]), float(responses[row]))
            for row in ((masses >= SMALL_MASS_FRACTION) | is_distinct).nonzero()[:, 0].tolist()
        ]

    def _refine_with_zoom(
        self,
        instance_mask: InstanceMask,
        read_pixels: Callable[[], np.ndarray],
        model: RidgeClassifier,
        background: Tensor,
    ) -> list[InstanceMask]:
        """The instances in an enlarged crop around `instance_mask`. At a few cells across, a mask is too coarse."""
        height, width = read_pixels().shape[:2]
        box = rescale_boxes(instance_mask.box, (1, 1), (width, height))
        margin = ZOOM_MARGIN * box_sizes(box) + ZOOM_MARGIN_OF_LONG_SIDE * box_sizes(box).max()
        crop = clip_boxes(torch.cat([(box[:2] - margin).floor(), (box[2:] + margin).ceil()]), (width, height))
        x1, y1, x2, y2 = crop.int().tolist()
        extractor = self.dataset.extractor
        [features] = extractor.extract_features([read_pixels()[y1:y2, x1:x2]], round(ZOOM_SIDE * extractor.long_side))
        # The image's background level is used, since a tight crop has too little background to estimate it.
        instances = self._predict_instances(features, model(features.tokens), background)
        boxes = rescale_boxes(torch.stack([instance.box for instance in instances]), (1, 1), (x2 - x1, y2 - y1)) + crop[
            :2
        ].repeat(2)
        masses, inside = (
            torch.tensor([instance.mass for instance in instances]),
            box_intersection(boxes, box) / box_area(boxes),
        )
        best = int((masses * inside).argmax())
        if instances[best].response < ZOOM_RESPONSE * instance_mask.response:
            return [instance_mask]
        masses = (masses / masses[best]).clamp(max=1)
        return [
            replace(
                instance,
                box=rescale_boxes(boxes[row], (width, height), (1, 1)),
                mass=instance_mask.mass * float(masses[row]),
            )
            for row, instance in enumerate(instances)
            if row == best or (inside[row] > ZOOM_INSIDE and masses[row] > ZOOM_MASS_FRACTION)
        ]


def _separate_components(
    components: ConnectedComponents, scores: Tensor, split_mask: Callable[[np.ndarray], list[np.ndarray]]
) -> ConnectedComponents:
    """The components of an H x W map, each split as `split_mask` splits its h x w cells."""
    labels, count = components.labels.numpy(), 0
    cells = labels[PIXELS_PER_CELL // 2 :: PIXELS_PER_CELL, PIXELS_PER_CELL // 2 :: PIXELS_PER_CELL]
    component_ids = np.zeros_like(labels)
    min_mass = min(SMALL_MASS_FRACTION**2 * float(components.masses[0]), MIN_SMALL_CELLS / cells.size)
    for row in range(int((components.masses >= min_mass).sum())):
        parts, is_member = split_mask(cells == row), labels == row
        # Each pixel goes to the part of the nearest cell.
        nearest_parts = np.argmin([ndimage.distance_transform_edt(~part) for part in parts], 0)
        component_ids[is_member] = (
            count + 1 + nearest_parts.repeat(PIXELS_PER_CELL, 0).repeat(PIXELS_PER_CELL, 1)[is_member]
        )
        count += len(parts)
    return measure_components(component_ids, count, scores)


def _crop_mask(components: ConnectedComponents, row: int) -> Tensor:
    height, width = components.labels.shape
    box = rescale_boxes(components.boxes[row, None], (1, 1), (width, height))
    return roi_align((components.labels == row).float()[None, None], [box], MASK_SIDE, aligned=True)[0, 0] > 0.5
