"""The seeds of the region classifier: the candidates that the label sources rank highest in each image."""

from dataclasses import replace

import torch
from torch import Tensor

from track_transfer.detectors.nms import apply_nms
from track_transfer.detectors.region_classifier import suppress_nested
from track_transfer.structures.image_labels import ImageLabels, Instances, LabelSource

SEED_NMS, MIN_SEED_SCORE = 0.4, 0.01
# Odds against those of the image's best candidate: seeds reach the first value, and ignore regions the second.
SEED_ODDS, IGNORE_ODDS = 0.4, 0.1


def select_seeds(
    scores: Tensor, boxes: Tensor, is_seeded: Tensor, labels: ImageLabels, class_indices: list[int]
) -> ImageLabels:
    """One image's seeds and ignore regions, from K x C log odds and K x C x 4 boxes. `is_seeded` is C."""
    detections = suppress_nested(
        apply_nms((scores - scores.amax(0)).sigmoid() * is_seeded, boxes, SEED_NMS, MIN_SEED_SCORE, merge=False)
    )
    # Nested boxes may have lowered the best box.
    odds = (
        detections.scores.logit() - detections.compute_best_scores(len(is_seeded)).logit()[detections.classes]
    ).exp()
    detections = replace(detections, classes=torch.tensor(class_indices)[detections.classes]).rescale(
        (1, 1), labels.size
    )
    seeds = Instances.from_detections(detections[odds >= SEED_ODDS], LabelSource.REGION_CLASSIFIER)
    seeded = replace(labels, instances=Instances()).with_instances(seeds)
    return replace(seeded, ignore_regions=detections[(odds < SEED_ODDS) & (odds >= IGNORE_ODDS)])
