"""Sampling the plans of composite images."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from track_transfer.detectors.targets import TrainingTarget
from track_transfer.settings import CrowdSettings
from track_transfer.structures.boxes import Size, box_area, box_centers, box_intersection, box_sizes, rescale_boxes
from track_transfer.structures.image_labels import PRESENT, ImageLabels
from track_transfer.training.augmentation import AugmentedSample, InstanceCrop, MosaicTile, PastedInstance

ZOOM = (0.7, 1.3)
MOSAIC_ZOOM = (1.0, 1.3)
MAX_PASTES = 5
ATTEMPTS_PER_PASTE = 3
MAX_OCCLUSION = 0.55
EMPTY_BACKGROUND_PROBABILITY = 0.15
TOUCHING = 0.8
NEIGHBOR_SCALE = (0.55, 1.15)
ISOLATED_SIZE = (0.08, 0.45)
MAX_EXTENT = 0.7
CROP_MIN_WEIGHT = 0.85
CROP_MIN_EXTENT = 0.1


def select_instance_crops(labels: Sequence[ImageLabels], tiles: int) -> list[InstanceCrop]:
    """Confident instances with a mask that are large enough, and cut off by at most one edge of their image."""
    crops = []
    for index, image in enumerate(labels):
        instances = image.instances
        boxes = rescale_boxes(instances.boxes, image.size, (1, 1))
        is_usable = (
            instances.has_mask
            & (instances.weights >= CROP_MIN_WEIGHT)
            & (((boxes < 0.01) | (boxes > 0.99)).sum(1) <= 1)
            & (box_sizes(boxes).amin(1) >= CROP_MIN_EXTENT / tiles**2)
        )
        crops += [
            InstanceCrop(index, int(instances.classes[row]), boxes[row], instances.masks[row])
            for row in is_usable.nonzero()[:, 0].tolist()
        ]
    return crops


class CopyPasteSampler:
    """`sizes` and `targets` describe the images; `canvas` is the size of a composite."""

    def __init__(
        self,
        sizes: Sequence[Size],
        targets: Sequence[TrainingTarget],
        instance_crops: Sequence[InstanceCrop],
        canvas: Size,
        settings: CrowdSettings,
        seed: int,
    ) -> None:
        self.sizes, self.targets, self.canvas, self.settings = sizes, targets, canvas, settings
        self.random = np.random.default_rng(seed)
        self.instance_crops: dict[int, list[InstanceCrop]] = {}
        for instance_crop in instance_crops if settings.paste else ():
            self.instance_crops.setdefault(instance_crop.class_index, []).append(instance_crop)
        self.base_images: dict[int, list[int]] = {}
        for index, target in enumerate(targets):
            for class_index in self._list_base_classes(target, is_tiled=max(sizes[index]) > max(canvas)):
                self.base_images.setdefault(class_index, []).append(index)
        self.empty = [index for index, target in enumerate(targets) if not target.tags.any()]

    def sample(self) -> AugmentedSample:
        if self.random.random() < self.settings.mosaics:
            x, y = self.random.uniform(0.35, 0.65, 2).tolist()
            windows = torch.tensor([[0, 0, x, y], [x, 0, 1, y], [0, y, x, 1], [x, y, 1, 1]])
            return AugmentedSample(self.canvas, tuple(self._sample_tile(window, MOSAIC_ZOOM) for window in windows), ())
        tile = self._sample_tile(torch.tensor([0.0, 0, 1, 1]), ZOOM)
        return AugmentedSample(self.canvas, (tile,), self._sample_pastes(tile) if self.instance_crops else ())

    def _list_base_classes(self, target: TrainingTarget, is_tiled: bool) -> list[int]:
        """The classes whose composites may show this image."""
        if not self.instance_crops and not is_tiled:
            # Such composites do not depend on the boxes, so their cached features survive a correction.
            return (target.tags == PRESENT).nonzero()[:, 0].tolist()
        # Objects are not pasted around a merged or partial box. Tiled images are trained on only through composites.
        return target.labels.classes.unique().tolist() if is_tiled or not len(target.ignored) else []

    def _sample_tile(self, window: Tensor, zoom: tuple[float, float]) -> MosaicTile:
        use_empty = self.empty and (not self.base_images or self.random.random() < EMPTY_BACKGROUND_PROBABILITY)
        # The class is drawn first, so that rare ones get as many composites as common ones.
        image = self._sample_choice(
            self.empty
            if use_empty
            else self._sample_choice(list(self.base_images.values()) or [range(len(self.sizes))])
        )
        shape = torch.tensor(self.sizes[image]) / torch.tensor(self.canvas)
        magnified = max(self.sizes[image]) / max(self.canvas)
        size = shape * (box_sizes(window) / shape).prod().sqrt() * magnified * self._sample_log_uniform(zoom)
        corner = window[:2] + (box_sizes(window) - size) * torch.from_numpy(self.random.random(2)).float()
        if magnified > 1 and len(boxes := self.targets[image].labels.boxes):
            # Only a crop of a tiled image shows, so it is taken around an object.
            anchor_point = window[:2] + box_sizes(window) * torch.tensor(self.random.uniform(0.15, 0.85, 2).tolist())
            corner = anchor_point - box_centers(self._sample_choice(list(boxes))) * size
            return MosaicTile(image, False, torch.cat([corner, corner + size]), window)
        return MosaicTile(image, self._sample_bernoulli(), torch.cat([corner, corner + size]), window)

    def _sample_pastes(self, tile: MosaicTile) -> tuple[PastedInstance, ...]:
        labels = self.targets[tile.image].labels
        placed = list(zip(labels.classes.tolist(), tile.move(labels.boxes), strict=True))
        paste_count, pastes = self.random.integers(1, MAX_PASTES + 1), list[PastedInstance]()
        for _ in range(ATTEMPTS_PER_PASTE * paste_count):
            anchors = [(class_index, box) for class_index, box in placed if class_index in self.instance_crops]
            class_index, anchor = (
                self._sample_choice(anchors) if anchors else (self._sample_choice(list(self.instance_crops)), None)
            )
            instance_crop = self._sample_choice(self.instance_crops[class_index])
            destination = self._sample_placement(instance_crop, anchor if self.random.random() < TOUCHING else None)
            if all(
                box_intersection(destination, box) <= MAX_OCCLUSION * min(box_area(destination), box_area(box))
                for _, box in placed
            ):
                pastes.append(PastedInstance(instance_crop, self._sample_bernoulli(), destination))
                placed.append((class_index, destination))
                if len(pastes) == paste_count:
                    break
        return tuple(pastes)

    def _sample_placement(self, instance_crop: InstanceCrop, anchor: Tensor | None) -> Tensor:
        """A box for the cut-out: touching `anchor` and about as large, or anywhere and rather small."""
        shape = box_sizes(instance_crop.box) * torch.tensor(self.sizes[instance_crop.image]) / torch.tensor(self.canvas)
        if anchor is None:
            size = shape / shape.prod().sqrt() * self._sample_log_uniform(ISOLATED_SIZE)
            center = torch.tensor(self.random.random(2).tolist())
        else:
            size = shape * (box_sizes(anchor) / shape).prod().sqrt() * self._sample_log_uniform(NEIGHBOR_SCALE)
            size = size / max(1.0, float(size.max()) / MAX_EXTENT)
            # Mostly side by side, as things stand on the ground, and near enough to overlap a little.
            sideways = self.random.uniform(0.5, 1.0) * (1 if self._sample_bernoulli() else -1)
            center = box_centers(anchor) + (size + box_sizes(anchor)) / 2 * torch.tensor(
                [sideways, self.random.normal(0, 0.3)]
            )
        margin = size.clamp(max=1) / 4
        center = center.clamp(margin, 1 - margin)
        return torch.cat([center - size / 2, center + size / 2])

    def _sample_choice[T](self, choices: Sequence[T]) -> T:
        return choices[int(self.random.integers(len(choices)))]

    def _sample_bernoulli(self) -> bool:
        return bool(self.random.random() < 0.5)

    def _sample_log_uniform(self, bounds: tuple[float, float]) -> float:
        return float(np.exp(self.random.uniform(*np.log(bounds))))
