"""The user's boxes as a label source: a region classifier fitted on them alone."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from track_transfer.label_sources.candidate_bank import CandidateBank
from track_transfer.label_sources.mil import has_tag_contrast
from track_transfer.labeling.classifier_fitting import fit_bias_shifts, fit_region_classifier
from track_transfer.labeling.corrections import ReviewStatus
from track_transfer.labeling.source_fusion import UserSource
from track_transfer.structures.image_labels import PRESENT, ImageLabels

# With this many boxes of a class, they count as much as its objectness and name. Where tags locate the class too, one
# or two boxes would do more harm than good.
HALF_WEIGHT_BOXES, HALF_WEIGHT_BOXES_BESIDE_TAGS = 1.0, 4.0


def mark_boxed_images(bank: CandidateBank, review_statuses: Sequence[ReviewStatus]) -> Tensor:
    """N x C bools: whether the user has boxed the class in the image, or confirmed that it has no other object."""
    decided = [{*status.settled, *status.checked.classes.tolist()} for status in review_statuses]
    return torch.tensor([[index in classes for index in bank.class_indices] for classes in decided])


def weigh_images(is_boxed: Tensor) -> Tensor:
    """N x C weights, with which a class's boxed images together count at least as much as all the others."""
    return torch.where(is_boxed, ((~is_boxed).sum(0) / is_boxed.sum(0).clamp(min=1)).clamp(min=1), 1.0)


def fit_user_source(bank: CandidateBank, labels: Sequence[ImageLabels], is_boxed: Tensor) -> UserSource:
    """`labels` holds the tags and the user's boxes of the bank's images. Images that lack a class are its negatives."""
    counts = sum((image.instances.classes[:, None] == torch.tensor(bank.class_indices)).sum(0) for image in labels)
    weights = counts / (
        counts + torch.where(has_tag_contrast(bank.presence), HALF_WEIGHT_BOXES_BESIDE_TAGS, HALF_WEIGHT_BOXES)
    )
    if not weights.any():
        return UserSource(
            torch.zeros_like(bank.name_logits), bank.boxes[:, :, None].expand(-1, -1, len(weights), -1), weights
        )
    # An image that is boxed only in part still shows mostly background, and may be all that there is to learn it from.
    labels = [replace(image, exhaustive=image.exhaustive | (image.presence == PRESENT)) for image in labels]
    image_weights = weigh_images(is_boxed) * (is_boxed | bank.is_negative)
    _, logits, boxes = fit_region_classifier(bank, labels, image_weights, torch.zeros(len(weights), dtype=torch.bool))
    return UserSource(logits - fit_bias_shifts(bank, logits, boxes, labels, is_boxed), boxes, weights)
