"""MIST's several scales and mirror images: one at random in training, and their mean in detection."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from track_transfer.datasets.images import resize_image
from track_transfer.detectors.targets import TrainingTarget
from track_transfer.features.extractor import FeatureExtractor
from track_transfer.features.views import ImageView
from track_transfer.structures.boxes import Size, flip_boxes, get_size

MAX_LONG_SIDE = 2000

# From an h x w x C map and R x 4 proposals to R x C scores and R x C x 4 boxes.
ProposalScorer = Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]


def apply_random_scale(
    view: ImageView, target: TrainingTarget, extractor: FeatureExtractor, scales: Sequence[int]
) -> tuple[ImageView, TrainingTarget]:
    """The view's pixels change; its frozen tokens do not, so this is for fine-tuning."""
    size = extractor.get_input_size(
        view.size, _compute_long_side(view.size, scales[int(torch.randint(len(scales), ()))])
    )
    step = -1 if torch.rand(()) < 0.5 else 1
    if step < 0:
        labels, ignored = (part.with_boxes(flip_boxes(part.boxes)) for part in (target.labels, target.ignored))
        target = replace(target, labels=labels, ignored=ignored, proposals=flip_boxes(target.proposals))
    return replace(view, size=size, pixels=lambda: resize_image(view.pixels(), size)[:, ::step].copy()), target


def average_over_scales(
    scorer: ProposalScorer, image: np.ndarray, proposals: Tensor, extractor: FeatureExtractor, scales: Sequence[int]
) -> tuple[Tensor, Tensor]:
    """The mean scores and boxes of the proposals, over a uint8 H x W x 3 image and its mirror image at each scale."""
    results = []
    for short_side in scales:
        long_side = _compute_long_side(get_size(image), short_side)
        original, mirrored = extractor.extract_features([image, image[:, ::-1].copy()], long_side)
        scores, boxes = scorer(mirrored.tokens, flip_boxes(proposals))
        results += [scorer(original.tokens, proposals), (scores, flip_boxes(boxes))]
    scores, boxes = (torch.stack(part).mean(0) for part in zip(*results, strict=True))
    return scores, boxes


def _compute_long_side(size: Size, short_side: int) -> int:
    return min(MAX_LONG_SIDE, round(short_side * max(size) / min(size)))
