"""Describing images and frames at the several scales in which they are matched."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from torch import Tensor

from track_transfer.features.image_dataset import ImageDataset
from track_transfer.features.projection import Projection
from track_transfer.features.pyramid import Pyramid, build_resampled_pyramid
from track_transfer.tracking.analysis import AnalyzedVideo, Segment


class Pyramids(Protocol):
    @property
    def block_cells(self) -> float:
        """The number of cells that are searched at a time."""

    def build_for_image(self, dataset: ImageDataset, index: int) -> list[Tensor]: ...

    def build_for_frames(self, video: AnalyzedVideo, segment: Segment, rows: Sequence[int]) -> list[Pyramid]: ...


@dataclass(frozen=True)
class ResampledPyramids:
    """From the feature maps that the other stages use."""

    projection: Projection
    levels: int
    block_cells = math.inf

    def build_for_image(self, dataset: ImageDataset, index: int) -> list[Tensor]:
        return [self.projection(dataset.load_features(index).tokens)]  # Pooling a box resamples it anyway.

    def build_for_frames(self, video: AnalyzedVideo, segment: Segment, rows: Sequence[int]) -> list[Pyramid]:
        return [build_resampled_pyramid(self.projection(segment.features.tokens[row]), self.levels) for row in rows]
