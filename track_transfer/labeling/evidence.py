"""What the boxes were made from, kept for the review page."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from track_transfer.label_sources.window_transfer.box_transfer import Votes
from track_transfer.structures.boxes import rescale_boxes
from track_transfer.structures.image_labels import ImageLabels, Instances
from track_transfer.utils.cache import Tensors

# The keys of evidence.safetensors, in field order. They belong to the run format: a change needs a migration.
VOTE_KEYS = ("photos", "boxes", "clips", "frames")
INSTANCE_KEYS = ("photos", "classes", "boxes", "scores", "masks")


@dataclass(frozen=True)
class Evidence:
    """`votes` holds each class's. `masks` is N x 48 x 48 (bool): the mask within each of the N x 4 `boxes`.

    Boxes are in fractions of their `images` (N); `classes` and `scores` are N. Images and videos are numbered in the
    order in which the run lists them.
    """

    votes: list[Votes]
    images: Tensor
    classes: Tensor
    boxes: Tensor
    scores: Tensor
    masks: Tensor

    @classmethod
    def from_labels(cls, votes: list[Votes], labels: Sequence[ImageLabels]) -> Self:
        parts = [
            replace(image.instances, boxes=rescale_boxes(image.instances.boxes, image.size, (1, 1))) for image in labels
        ]
        images = torch.arange(len(parts)).repeat_interleave(torch.tensor([len(part) for part in parts]))
        instances = Instances.join(parts)
        masked = instances[instances.has_mask]
        return cls(votes, images[instances.has_mask], masked.classes, masked.boxes, masked.scores, masked.masks)

    def to_tensors(self) -> Tensors:
        stored: Tensors = {}
        for index, votes in enumerate(self.votes):
            columns = votes.images, votes.boxes, votes.videos, votes.frames
            stored |= {f"votes.{index}.{key}": column for key, column in zip(VOTE_KEYS, columns, strict=True)}
        instances = self.images, self.classes, self.boxes, self.scores, self.masks
        return stored | dict(zip(INSTANCE_KEYS, instances, strict=True))

    @classmethod
    def from_tensors(cls, stored: Tensors, class_count: int) -> Self:
        votes = [Votes(*(stored[f"votes.{index}.{key}"] for key in VOTE_KEYS)) for index in range(class_count)]
        return cls(votes, *(stored[key] for key in INSTANCE_KEYS))
