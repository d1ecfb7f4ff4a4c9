"""The interface of every detector."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol, runtime_checkable

import numpy as np
import torch
from torch import nn

from track_transfer.structures.boxes import Detections, Size

MIN_SCORE = 0.02
# For a detector whose training fitted no thresholds.
DEFAULT_SCORE_THRESHOLD = 0.3


class Detector(Protocol):
    """An implementation also derives from `WorkerState`, so that a cluster receives its weights once."""

    @property
    def classes(self) -> tuple[str, ...]: ...

    @property
    def score_thresholds(self) -> tuple[float, ...]:
        """For each class, the score from which a detection is drawn and counted."""

    @property
    def image_side(self) -> int:
        """The most pixels that it uses along an image's long side."""

    @property
    def batch_size(self) -> int: ...

    def get_image_size(self, size: Size) -> Size:
        """The size to which it resizes an image of `size`."""

    def __call__(self, images: Sequence[np.ndarray], min_score: float = MIN_SCORE) -> list[Detections]:
        """The objects in uint8 H x W x 3 RGB images, in their pixels, by descending score."""

    def move_to(self, device: torch.device) -> None: ...

    def save(self, directory: Path) -> None: ...


@dataclass(frozen=True)
class OnnxCore:
    """A float32 CPU `module` from a uint8 H x W x 3 image to boxes (N x 4, in fractions of it), scores and classes.

    It takes images of `size`. With `side_multiple`, it takes any whose sides are multiples of that.
    """

    module: nn.Module
    size: Size
    is_convolutional: bool
    side_multiple: int | None = None


@runtime_checkable
class OnnxExportable(Protocol):
    def build_onnx_core(self, image_size: Size, min_score: float) -> OnnxCore:
        """The graph's part that follows resizing, for images of about `image_size`."""
