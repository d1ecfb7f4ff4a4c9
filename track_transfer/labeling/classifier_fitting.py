"""Fitting the region classifier on the labels of a candidate bank's images."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from track_transfer.detectors.nms import apply_nms
from track_transfer.detectors.region_classifier import LOGIT_SCALE, RegionClassifier, compute_scores, suppress_nested
from track_transfer.detectors.roi_ops import apply_offsets, encode_offsets
from track_transfer.label_sources.candidate_bank import PADDING_LOG_PRIOR, CandidateBank
from track_transfer.label_sources.logistic import fit_logistic, normalize_columns
from track_transfer.labeling.seeds import SEED_NMS
from track_transfer.labeling.thresholds import find_count_thresholds
from track_transfer.structures.boxes import Detections, pairwise_iou, rescale_boxes
from track_transfer.structures.image_labels import ImageLabels, LabelSource

L2 = 0.004
# A candidate is a positive above the first overlap with a label, and background below the second.
POSITIVE_IOU, BACKGROUND_IOU = 0.65, 0.45
# Where no candidate fits a user's box that well, the best one counts if it reaches this overlap.
MATCH_IOU = 0.35
# The total weight of a class's negatives against its positives.
NEGATIVE_WEIGHT = 4.0
# In objects. A few boxes fix a constant offset, such as a margin; one that depends on the features takes more.
BIAS_RIDGE, REGRESSION_RIDGE = 2.0, 10.0
# About this fraction of the ignore regions are objects.
IGNORED_OBJECT_FRACTION = 0.4
MIN_COUNTED_SCORE, MIN_COUNTED_BOXES = 0.05, 30


def fit_region_classifier(
    bank: CandidateBank, labels: Sequence[ImageLabels], image_weights: Tensor, uses_name: Tensor
) -> tuple[RegionClassifier, Tensor, Tensor]:
    """Also returns the bank's N x K x C logits and N x K x C x 4 regressed boxes.

    `labels` are those of the bank's N images, and `image_weights` is N x C. `uses_name` (C bools) says which classes
    see their name's logit.
    """
    queries = bank.name_queries
    regression = torch.stack([_fit_offsets(bank, labels, image_weights, column) for column in range(len(queries))])
    offsets = torch.einsum("nkd,cod->nkco", F.pad(bank.features, (0, 1), value=1.0), regression)
    boxes = apply_offsets(bank.boxes[:, :, None], offsets).clamp(0, 1)
    assignments = [_assign_targets(*pair, bank.class_indices) for pair in zip(boxes, labels, strict=True)]
    positives, negatives = (
        torch.stack(side) * bank.is_valid[..., None] * image_weights[:, None] for side in zip(*assignments, strict=True)
    )
    sample_weights = normalize_columns(positives) + NEGATIVE_WEIGHT * normalize_columns(negatives)
    name_scales = LOGIT_SCALE * uses_name
    name_mean = bank.name_logits[bank.is_valid].mean(0)
    names = (bank.name_logits - name_mean) * name_scales

    def compute_logits(directions: Tensor, name_gains: Tensor, biases: Tensor) -> Tensor:
        return bank.features @ directions + name_gains * names + biases

    shapes = (bank.features.shape[2], len(queries)), (len(queries),), (len(queries),)
    parameters = fit_logistic(compute_logits, shapes, (positives > 0).float(), sample_weights, L2)
    directions, name_gains, biases = parameters
    # Fold the bank's centering and whitening into the weights, so that the classifier takes raw features.
    weights, offset_weights = directions.T @ bank.projection.T, regression[..., :-1] @ bank.projection.T
    classifier = RegionClassifier(
        weights,
        biases - weights @ bank.mean - name_gains * name_scales * name_mean,
        name_gains * uses_name,
        queries,
        torch.cat([offset_weights, (regression[..., -1] - offset_weights @ bank.mean)[..., None]], 2),
    )
    return classifier, compute_logits(*parameters).masked_fill(~bank.is_valid[..., None], PADDING_LOG_PRIOR), boxes


def fit_bias_shifts(
    bank: CandidateBank, logits: Tensor, boxes: Tensor, labels: Sequence[ImageLabels], is_boxed: Tensor
) -> Tensor:
    """The C logits at which the classifier finds as many objects as there are labels in the images with the class.

    A class is counted on the user's boxed images (N x C `is_boxed`) if they hold enough of its objects. Seeds are
    fewer than the objects, so they only ever raise the threshold.
    """
    detections = [
        suppress_nested(apply_nms(*pair, SEED_NMS, MIN_COUNTED_SCORE, merge=False))
        for pair in zip(compute_scores(logits), boxes, strict=True)
    ]
    classes = torch.tensor(bank.class_indices)
    counts = torch.stack([(image.instances.classes[:, None] == classes).sum(0) for image in labels])
    ignored = torch.stack([(image.ignore_regions.classes[:, None] == classes).sum(0) for image in labels])
    uses_boxed = (counts * is_boxed).sum(0) >= MIN_COUNTED_BOXES
    is_counted = (counts > 0) & (is_boxed | ~uses_boxed)
    predictions = Detections.join([part[mask[part.classes]] for part, mask in zip(detections, is_counted, strict=True)])
    shifts = find_count_thresholds(
        predictions, ((counts + IGNORED_OBJECT_FRACTION * ignored) * is_counted).sum(0).long()
    ).logit(1e-6)
    return torch.where(uses_boxed, shifts, shifts.clamp(min=0))


def _assign_targets(boxes: Tensor, labels: ImageLabels, class_indices: Sequence[int]) -> tuple[Tensor, Tensor]:
    """Which of one image's K x C x 4 candidates are positives, and which are background: both K x C."""
    positives, negatives = torch.zeros(2, *boxes.shape[:2], dtype=torch.bool)
    instances, ignored = labels.instances, labels.ignore_regions
    for column, class_index in enumerate(class_indices):
        candidates = rescale_boxes(boxes[:, column], (1, 1), labels.size)
        objects = instances[instances.classes == class_index]
        overlaps = pairwise_iou(candidates, objects.boxes)
        is_best_match = (overlaps == overlaps.amax(0)) & (overlaps > MATCH_IOU) & (objects.sources == LabelSource.USER)
        positives[:, column] = ((overlaps > POSITIVE_IOU) | is_best_match).any(1)
        if labels.exhaustive[class_index]:
            overlaps = torch.cat([overlaps, pairwise_iou(candidates, ignored.boxes[ignored.classes == class_index])], 1)
            negatives[:, column] = (overlaps < BACKGROUND_IOU).all(1) & ~positives[:, column]
    return positives, negatives


def _fit_offsets(bank: CandidateBank, labels: Sequence[ImageLabels], image_weights: Tensor, column: int) -> Tensor:
    """4 x (D + 1): a ridge regression from candidates to the user's boxes, which so define the objects' extent."""
    dimensions = bank.features.shape[2] + 1
    gram, moments = REGRESSION_RIDGE * torch.eye(dimensions), torch.zeros(dimensions, 4)
    gram[-1, -1] = BIAS_RIDGE
    for row, image in enumerate(labels):
        instances = image.instances
        is_target = (instances.classes == bank.class_indices[column]) & (instances.sources == LabelSource.USER)
        if not is_target.any() or not image_weights[row, column]:
            continue
        targets = rescale_boxes(instances.boxes[is_target], image.size, (1, 1))
        overlaps, nearest = pairwise_iou(bank.boxes[row], targets).max(1)
        is_matched = overlaps > MATCH_IOU
        matches, features = nearest[is_matched], F.pad(bank.features[row, is_matched], (0, 1), value=1.0)
        weighted = features / matches.bincount()[matches, None]
        gram += weighted.T @ features
        moments += weighted.T @ encode_offsets(bank.boxes[row, is_matched], targets[matches])
    return torch.linalg.solve(gram, moments).T
