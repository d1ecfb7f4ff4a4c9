"""Loss weights of labels, from their scores."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from track_transfer.structures.boxes import Detections
from track_transfer.structures.image_labels import ImageLabels

REFERENCE_QUANTILE = 0.7


def assign_weights(labels: Sequence[ImageLabels]) -> list[ImageLabels]:
    """Set the instances' weights by `compute_label_weights`."""
    weights = compute_label_weights([image.instances.to_detections() for image in labels], len(labels[0].presence))
    return [
        replace(image, instances=replace(image.instances, weights=image_weights))
        for image, image_weights in zip(labels, weights, strict=True)
    ]


def compute_label_weights(labels: Sequence[Detections], class_count: int) -> list[Tensor]:
    """Each label's score against a good one of its class, up to 1. Raw scores differ by class and by source."""
    detections, reference_scores = Detections.join(labels), torch.ones(class_count)
    for index in detections.classes.unique().tolist():
        reference_scores[index] = detections.scores[detections.classes == index].quantile(REFERENCE_QUANTILE)
    return [
        (predictions.scores / reference_scores[predictions.classes].clamp(min=1e-9)).clamp(max=1)
        for predictions in labels
    ]
