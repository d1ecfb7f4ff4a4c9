"""Scoring detections that are in memory. It is the only module of this package that imports torch."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from track_transfer.datasets.coco import AnnotationSet, ImageDetections
from track_transfer.evaluation.alignment import align_results
from track_transfer.evaluation.box_tables import BoxCollection, BoxTable, convert_to_xywh, read_truth
from track_transfer.evaluation.matching import (
    classify_matches,
    find_overlaps,
    match_coco,
    match_voc,
)
from track_transfer.evaluation.metrics import Evaluation, compute_envelope, compute_metrics
from track_transfer.structures.boxes import Detections


def evaluate(result: AnnotationSet, truth: Path, subset: bool = False) -> Evaluation:
    """Score `result` against a COCO, VOC or YOLO dataset. With `subset`, only its own images and classes count."""
    aligned = align_results([convert_annotation_set(result)], read_truth(truth), subset)
    overlaps = find_overlaps(aligned.results[0], aligned.truth.table)
    return compute_metrics(aligned, overlaps, match_coco(overlaps))


def compute_average_precision(images: Sequence[tuple[Detections, Tensor]]) -> float:
    """VOC 2010's AP of one class, from each image's detections and its M x 4 true boxes."""
    true_detections = [Detections.from_class(0, boxes, torch.ones(len(boxes))) for _, boxes in images]
    single_class = [
        Detections.from_class(0, image_detections.boxes, image_detections.scores) for image_detections, _ in images
    ]
    detections, truth = (
        convert_annotation_set(
            AnnotationSet(("",), tuple(ImageDetections("", (1, 1), image_detections) for image_detections in column))
        ).table
        for column in (single_class, true_detections)
    )
    is_correct, _ = classify_matches(match_voc(find_overlaps(detections, truth)), truth)
    instance_count = max(1, len(truth))
    return float(compute_envelope(is_correct, instance_count)[1].sum() / instance_count)


def convert_annotation_set(annotation_set: AnnotationSet) -> BoxCollection:
    images = annotation_set.images
    joined = Detections.join([image.detections for image in images]).to("cpu")
    image_indices = np.repeat(np.arange(len(images)), [len(image.detections) for image in images])
    boxes_xywh = convert_to_xywh(joined.boxes.double().numpy())
    table = BoxTable.from_columns(image_indices, joined.classes.numpy(), boxes_xywh, joined.scores.numpy())
    names, sizes = [image.name for image in images], [image.size for image in images]
    return BoxCollection(Path("result"), annotation_set.classes, names, sizes, table)
