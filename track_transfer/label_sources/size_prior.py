"""The objects' size, from the blobs that move in the videos. Model-free candidates have no notion of one object."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch import Tensor

from track_transfer.structures.boxes import box_area
from track_transfer.tracking.analysis import AnalyzedVideo

MIN_BLOBS = 20
# In standard deviations of a normal distribution.
INTERQUARTILE_RANGE = 1.35
MIN_DEVIATION = 0.4


@dataclass(frozen=True)
class SizePrior:
    """A normal distribution of the log of a box's side, in fractions of its image."""

    mean: float
    deviation: float

    @classmethod
    def from_boxes(cls, boxes: Tensor) -> Self | None:
        """Each of N x 4 boxes counts by its area, since most small blobs are a limb or a shadow. None for too few."""
        if len(boxes) < MIN_BLOBS:
            return None
        low, median, high = np.quantile(
            _compute_log_sides(boxes).numpy(), [0.25, 0.5, 0.75], weights=box_area(boxes).numpy(), method="inverted_cdf"
        ).tolist()
        return cls(median, max(MIN_DEVIATION, (high - low) / INTERQUARTILE_RANGE))

    def compute_log_density(self, boxes: Tensor) -> Tensor:
        """... x 4 -> ..., which is 0 at the typical size."""
        return -((_compute_log_sides(boxes) - self.mean) / self.deviation).square() / 2


class SizePriors:
    """Each class's prior, fitted on first use: that loads every segment of the class's videos."""

    def __init__(self, videos_by_class: Mapping[int, Sequence[AnalyzedVideo]] | None = None) -> None:
        self._videos_by_class = videos_by_class or {}
        self._priors: dict[int, SizePrior | None] = {}

    def get(self, class_index: int) -> SizePrior | None:
        if class_index not in self._priors:
            videos = self._videos_by_class.get(class_index, ())
            boxes = [video.load_segment(index).objects.boxes for video in videos for index in range(len(video.shots))]
            self._priors[class_index] = SizePrior.from_boxes(torch.cat(boxes)) if boxes else None
        return self._priors[class_index]


def _compute_log_sides(boxes: Tensor) -> Tensor:
    return box_area(boxes).clamp(min=1e-8).log() / 2
