"""The training target of one image."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Self

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from track_transfer.structures.boxes import Detections, Size, rescale_boxes
from track_transfer.structures.image_labels import ABSENT, ImageLabels
from track_transfer.structures.tensor_table import empty_boxes

PADDING_CLASS = -1


@dataclass(frozen=True)
class TrainingTarget:
    """`tags` is C values: ABSENT, PRESENT or UNKNOWN. The scores of `labels` are their weights in the loss.

    `ignored` boxes teach neither their class nor background. `proposals` is P x 4. `partial` (C bools) marks the
    classes that may have further objects anywhere, so that nothing is trained as their background.
    """

    tags: Tensor
    labels: Detections = field(default_factory=Detections)
    ignored: Detections = field(default_factory=Detections)
    proposals: Tensor = field(default_factory=empty_boxes)
    partial: Tensor | None = None

    def to_grid(self, grid: Size, device: torch.device) -> Self:
        """From fractions of the image to cells."""
        labels, ignored = (part.rescale((1, 1), grid).to(device) for part in (self.labels, self.ignored))
        return replace(
            self,
            tags=self.tags.to(device),
            labels=labels,
            ignored=ignored,
            proposals=rescale_boxes(self.proposals, (1, 1), grid).to(device),
        )

    def get_unlocalized_classes(self) -> Tensor:
        """The classes (C, bool) that may be in the image, with no box to say where."""
        boxed = torch.cat([self.labels.classes, self.ignored.classes])
        return (self.tags != ABSENT).index_fill(0, boxed, False)

    def get_partial_classes(self) -> Tensor:
        """C bools, on the device of `tags`."""
        return torch.zeros_like(self.tags).bool() if self.partial is None else self.partial.to(self.tags.device)

    @classmethod
    def from_labels(cls, labels: ImageLabels, ignore_below: float) -> Self:
        """In fractions of the image. Instances whose weight is under `ignore_below` become ignore regions."""
        instances = labels.instances
        weighted = Detections(instances.boxes, instances.classes, instances.weights).rescale(labels.size, (1, 1))
        ignored = [weighted[weighted.scores < ignore_below], labels.ignore_regions.rescale(labels.size, (1, 1))]
        kept = weighted[weighted.scores >= ignore_below]
        return cls(labels.presence, kept, Detections.join(ignored), partial=labels.partial_classes)


def stack_detections(parts: Sequence[Detections]) -> Detections:
    """Columns of B x N (x 4) for B images. Padding has an empty box and PADDING_CLASS."""
    return Detections(
        pad_sequence([part.boxes for part in parts], batch_first=True),
        pad_sequence([part.classes for part in parts], batch_first=True, padding_value=PADDING_CLASS),
        pad_sequence([part.scores for part in parts], batch_first=True),
    )
