"""Finding tags that the images contradict, by comparing each image's best score with those of the other images."""

import torch
from torch import Tensor

from track_transfer.structures.image_labels import ABSENT, PRESENT

# Of images with the class, and of images without it.
MIN_IMAGES = 5
# A tag is doubted only if its image scores below this quantile of the images without the class.
NEGATIVE_QUANTILE = 0.9
LOGIT_TOLERANCE = 0.5


def find_unsupported_tags(logits: Tensor, presence: Tensor) -> Tensor:
    """N x C bools: tagged, yet the image's logit is closer to those of the negatives than to those of the positives."""
    result = torch.zeros_like(presence, dtype=torch.bool)
    for column, positives, negatives in _split_by_tag(logits, presence):
        midpoint = (positives.median() + negatives.median()) / 2
        limit = torch.minimum(midpoint, negatives.quantile(NEGATIVE_QUANTILE) + negatives.std())
        result[:, column] = (presence[:, column] == PRESENT) & (logits[:, column] < limit)
    return result


def find_missing_tags(logits: Tensor, presence: Tensor) -> Tensor:
    """N x C bools: not tagged, yet the image's logit is about as high as the median of those that are."""
    result = torch.zeros_like(presence, dtype=torch.bool)
    for column, positives, _ in _split_by_tag(logits, presence):
        result[:, column] = (presence[:, column] == ABSENT) & (logits[:, column] > positives.median() - LOGIT_TOLERANCE)
    return result


def _split_by_tag(logits: Tensor, presence: Tensor) -> list[tuple[int, Tensor, Tensor]]:
    """The classes whose logits tell the tags apart, each with its logits in the images with and without it."""
    splits = [
        (c, logits[presence[:, c] == PRESENT, c], logits[presence[:, c] == ABSENT, c]) for c in range(logits.shape[1])
    ]
    return [
        (column, positives, negatives)
        for column, positives, negatives in splits
        if min(len(positives), len(negatives)) >= MIN_IMAGES
        and positives.median() > negatives.quantile(NEGATIVE_QUANTILE)
    ]
