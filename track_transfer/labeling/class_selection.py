"""Choosing, class by class, between the boxes of mask transfer and those of the region classifier."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from track_transfer.label_sources.mil import compute_tag_auc
from track_transfer.labeling.region_labeling import ClassDiagnostics
from track_transfer.labeling.source_fusion import RELIABLE_AUC
from track_transfer.structures.boxes import Detections, pairwise_iou
from track_transfer.structures.image_labels import ImageLabels, Instances

# The fraction of images in which the two must box the same object for the masks, which are tighter, to be confirmed.
MIN_AGREEMENT = 0.5
UNRELATED_AGREEMENT = 0.1
# By how much MIL must predict the tags better than the mask model does.
AUC_MARGIN = 0.03


def select_region_classes(
    masks: Sequence[ImageLabels],
    mask_responses: Tensor,
    regions: Sequence[ImageLabels],
    diagnostics: Sequence[ClassDiagnostics],
) -> Tensor:
    """C bools: the classes that take the region classifier's boxes. `mask_responses` is each image's peak, N x C.

    Mask transfer assumes that the object is the image's subject. It loses a class where the two disagree and the
    region classifier has the better evidence: the user's boxes, a fixed camera, or a better prediction of the tags.
    """
    mask_aucs = compute_tag_auc(torch.stack([labels.presence for labels in masks]), mask_responses).tolist()

    def prefers_regions(index: int, evidence: ClassDiagnostics) -> bool | None:
        if evidence.source_weights["boxes"] > 0.5:
            return True
        if (agreement := _measure_agreement(masks, regions, index)) >= MIN_AGREEMENT:
            return False
        if evidence.tag_auc is None:
            return True if evidence.source_weights["background_subtraction"] > 0 else None
        # A mask of the scene around small objects predicts the tags as well as they do, but never coincides with one.
        is_unrelated = agreement < UNRELATED_AGREEMENT and evidence.tag_auc > RELIABLE_AUC
        return is_unrelated or evidence.tag_auc > mask_aucs[index] + AUC_MARGIN

    choices = [prefers_regions(*pair) for pair in enumerate(diagnostics)]
    # Whether images are centered on a subject holds for the whole set, so a class without evidence follows the others.
    majority = choices.count(True) > choices.count(False)
    return torch.tensor([majority if choice is None else choice for choice in choices])


def merge_by_class(first: ImageLabels, second: ImageLabels, uses_second: Tensor) -> ImageLabels:
    """One image's labels, from `second` for the classes that `uses_second` (C bools) marks."""
    instances = [first.instances[~uses_second[first.instances.classes]]]
    instances.append(second.instances[uses_second[second.instances.classes]])
    ignored = [first.ignore_regions[~uses_second[first.ignore_regions.classes]]]
    ignored.append(second.ignore_regions[uses_second[second.ignore_regions.classes]])
    return replace(
        first,
        exhaustive=torch.where(uses_second, second.exhaustive, first.exhaustive),
        instances=Instances.join(instances),
        ignore_regions=Detections.join(ignored),
    )


def _measure_agreement(masks: Sequence[ImageLabels], regions: Sequence[ImageLabels], class_index: int) -> float:
    """The fraction of the class's images whose best mask is also a box of the region classifier."""
    matches = []
    for mask_labels, region_labels in zip(masks, regions, strict=True):
        first, second = (
            labels.instances[labels.instances.classes == class_index] for labels in (mask_labels, region_labels)
        )
        if len(first):
            matches.append(bool((pairwise_iou(first.boxes[first.scores.argmax(), None], second.boxes) > 0.5).any()))
    return sum(matches) / max(1, len(matches))
