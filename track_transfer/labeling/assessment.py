"""Collecting the evidence that rates a region model, including cross-validation on the user's boxed images."""

from collections.abc import Collection, Mapping, Sequence
from itertools import chain

from track_transfer.labeling.corrections import ReviewStatus
from track_transfer.labeling.predicted_labels import LABEL_SCORE, predict_regions, select_labels
from track_transfer.labeling.quality import ClassEvidence, compute_uncertainty, count_matches, rate_class
from track_transfer.labeling.region_labeling import RegionLearner, RegionModel
from track_transfer.structures.boxes import Detections
from track_transfer.structures.image_labels import ABSENT, PRESENT, ImageLabels, LabelSource
from track_transfer.structures.summary import ClassQuality

FOLD_COUNT = 3


def assess_classes(
    learner: RegionLearner,
    model: RegionModel,
    review_statuses: Sequence[ReviewStatus],
    detections: Sequence[Detections],
    nms_iou: float,
    mask_classes: Collection[int] = (),
) -> list[ClassQuality]:
    """`detections` are those of `model`, which `learner` fitted with `review_statuses`, on each of its images.

    The labels of `mask_classes` are not the model's, so only the tags' check applies to them.
    """
    stated, ratings = learner.list_stated_labels(review_statuses), []
    counts = _cross_validate(learner, review_statuses, stated, nms_iou)
    for index, diagnostics in enumerate(model.diagnostics):
        predictions = {
            row: image_detections[image_detections.classes == index]
            for row, image_detections in enumerate(detections)
            if stated[row].presence[index] != ABSENT
        }
        is_confident = [
            bool((image_detections.scores >= LABEL_SCORE).any())
            for row, image_detections in predictions.items()
            if stated[row].presence[index] == PRESENT
        ]
        evidence = ClassEvidence(diagnostics.tag_auc, sum(is_confident) / max(1, len(is_confident)), *counts[index])
        if index in mask_classes:
            evidence = ClassEvidence(diagnostics.tag_auc, 1, 0, 0, 0)
        unboxed = [row for row in predictions if index not in review_statuses[row].settled]
        # An untagged image with no detection most likely lacks the class.
        unboxed.sort(
            key=lambda row: (
                stated[row].presence[index] != PRESENT and not len(predictions[row]),
                -compute_uncertainty(predictions[row]),
            )
        )
        ratings.append(rate_class(evidence, [learner.dataset.images[row].name for row in unboxed]))
    return ratings


def split_folds(groups: Mapping[int, str]) -> list[list[int]]:
    """Up to `FOLD_COUNT` folds of the keys of `groups`. A named group stays in one fold, unless it is the only one."""
    has_several = len(set(groups.values())) > 1
    members: dict[int | str, list[int]] = {}
    for row, group in groups.items():
        members.setdefault(group if group and has_several else row, []).append(row)
    units = list(members.values())
    return [list(chain.from_iterable(units[fold::FOLD_COUNT])) for fold in range(min(FOLD_COUNT, len(units)))]


def _cross_validate(
    learner: RegionLearner, review_statuses: Sequence[ReviewStatus], stated: Sequence[ImageLabels], nms_iou: float
) -> list[list[int]]:
    """Label each boxed image with a model that has not seen its boxes. Returns `count_matches`.

    Its tags apply only if most of the unboxed images, which the estimate is for, have tags too.
    """
    dataset, predicted, expected = learner.dataset, [], []
    boxed = [row for row, status in enumerate(review_statuses) if status.settled]
    is_untagged = [
        image.is_untagged for image, status in zip(dataset.images, review_statuses, strict=True) if not status.settled
    ]
    uses_tags = 2 * sum(is_untagged) <= len(is_untagged)
    # With neither tags nor other boxes, a model without the one boxed image would know nothing.
    folds = split_folds({row: dataset.images[row].group for row in boxed}) if uses_tags or len(boxed) > 1 else []
    for rows in folds:
        classifier = learner.fit(review_statuses, held_out=rows).classifier
        detections = predict_regions(dataset, rows, learner.generator, classifier, nms_iou)
        tags = [
            ImageLabels.from_tags(
                stated[row].size, dataset.images[row].classes if uses_tags else None, len(dataset.classes)
            )
            for row in rows
        ]
        detections = [
            image_detections.rescale((1, 1), image.size)
            for image_detections, image in zip(detections, tags, strict=True)
        ]
        predicted += [
            image_labels.instances.to_detections()
            for image_labels in select_labels(tags, detections, LabelSource.REGION_CLASSIFIER)
        ]
        expected += [stated[row] for row in rows]
    return count_matches(predicted, expected, len(dataset.classes))
