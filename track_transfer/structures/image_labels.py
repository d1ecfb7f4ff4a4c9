"""The labels of one image: the record that label sources yield and that training takes and returns."""

from collections.abc import Collection
from dataclasses import dataclass, field, replace
from enum import IntEnum
from typing import Self

import torch
from torch import Tensor

from track_transfer.structures.boxes import Detections, Size
from track_transfer.structures.tensor_table import TensorTable, empty_boxes, empty_indices

ABSENT, PRESENT, UNKNOWN = 0, 1, -1
MASK_SIDE = 48


class LabelSource(IntEnum):
    """What produced a box. The values are stored in run directories, so they never change."""

    USER = 0
    WINDOW_TRANSFER = 1
    MASK_TRANSFER = 2
    DETECTOR = 3
    REGION_CLASSIFIER = 4


@dataclass(frozen=True)
class Instances(TensorTable):
    """N objects: `boxes` N x 4, and `classes`, `scores`, `weights` (in the loss, 0..1) and `sources`, each N.

    `masks` is N x 48 x 48 (bool), each spanning its box. An instance without a mask has an all-false one.
    """

    boxes: Tensor = field(default_factory=empty_boxes)
    classes: Tensor = field(default_factory=empty_indices)
    scores: Tensor = field(default_factory=lambda: torch.zeros(0))
    weights: Tensor = field(default_factory=lambda: torch.zeros(0))
    sources: Tensor = field(default_factory=empty_indices)
    masks: Tensor = field(default_factory=lambda: torch.zeros(0, MASK_SIDE, MASK_SIDE, dtype=torch.bool))

    @classmethod
    def from_detections(cls, detections: Detections, source: LabelSource, masks: Tensor | None = None) -> Self:
        """Every instance gets weight 1."""
        count = len(detections)
        if masks is None:
            masks = torch.tensor(False).expand(count, MASK_SIDE, MASK_SIDE)
        sources = torch.full((count,), int(source))
        return cls(detections.boxes, detections.classes, detections.scores, torch.ones(count), sources, masks)

    @property
    def has_mask(self) -> Tensor:
        return self.masks.flatten(1).any(1)

    def to_detections(self) -> Detections:
        return Detections(self.boxes, self.classes, self.scores)


@dataclass(frozen=True)
class ImageLabels:
    """Boxes are in pixels of the upright image, whose width and height are `size`.

    `presence` is C values: ABSENT, PRESENT or UNKNOWN. `exhaustive` is C bools: whether the class has no object outside
    `instances` and `ignore_regions`. An ignore region is trained neither as its class nor as background.
    """

    size: Size
    presence: Tensor
    exhaustive: Tensor
    instances: Instances = field(default_factory=Instances)
    ignore_regions: Detections = field(default_factory=Detections)

    @classmethod
    def from_tags(cls, size: Size, tags: Collection[int] | None, class_count: int) -> Self:
        """Labels without boxes. With `tags` None every class is unknown; otherwise those not in it are absent."""
        presence = torch.full((class_count,), UNKNOWN) if tags is None else encode_tags(sorted(tags), class_count)
        return cls(size, presence, presence == ABSENT)

    @property
    def present_classes(self) -> list[int]:
        return (self.presence == PRESENT).nonzero()[:, 0].tolist()

    @property
    def partial_classes(self) -> Tensor:
        """C bools: the classes that are unknown, or have boxes that are not exhaustive."""
        return (self.presence == UNKNOWN) | (self._mark_classes(self.instances) & ~self.exhaustive)

    def with_instances(self, instances: Instances) -> Self:
        """Replace the instances. They count as exhaustive for their classes, except for `partial_classes`."""
        exhaustive = ((self.presence == ABSENT) | self._mark_classes(instances)) & ~self.partial_classes
        return replace(self, instances=instances, exhaustive=exhaustive)

    def _mark_classes(self, instances: Instances) -> Tensor:
        return torch.zeros_like(self.exhaustive).index_fill(0, instances.classes, True)


def encode_tags(present: list[int], class_count: int) -> Tensor:
    return torch.full((class_count,), ABSENT).index_fill(0, torch.tensor(present, dtype=torch.long), PRESENT)
