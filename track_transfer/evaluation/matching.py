"""Assigning detections to true boxes by the COCO and VOC rules, with no limit on the number of detections.

COCOeval visits every pair of image and class in Python. Only overlapping pairs are visited here, which is many times
faster, and the tests check that the results are the same.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from pycocotools.mask import iou as compute_iou

from track_transfer.evaluation.box_tables import BoxTable

COCO_IOU_THRESHOLDS = np.linspace(0.5, 0.95, 10)
UNMATCHED = -1


@dataclass(frozen=True)
class Overlaps:
    """The P overlapping pairs of a detection and a true box of any class. `detections` is sorted by descending score.

    `coco_ious` differs from `ious` for crowds, where the denominator is the detection's area.
    """

    detections: BoxTable
    truth: BoxTable
    detection_rows: np.ndarray
    truth_rows: np.ndarray
    ious: np.ndarray
    coco_ious: np.ndarray
    is_same_class: np.ndarray


def find_overlaps(detections: BoxTable, truth: BoxTable) -> Overlaps:
    detections = detections[np.lexsort((detections.image_indices, -detections.scores))]
    rows_of_image = dict(group_rows(detections.image_indices))
    pairs = [(np.zeros(0, int), np.zeros(0, int), np.zeros(0), np.zeros(0))]
    for image_index, truth_rows in group_rows(truth.image_indices):
        if (rows := rows_of_image.get(image_index)) is None:
            continue
        boxes, is_crowd = (detections.boxes_xywh[rows], truth.boxes_xywh[truth_rows]), truth.is_crowd[truth_rows]
        ious = compute_iou(*boxes, [0] * len(truth_rows))
        coco_ious = compute_iou(*boxes, is_crowd.tolist()) if is_crowd.any() else ious
        first, second = np.nonzero(ious > 0)
        pairs.append((rows[first], truth_rows[second], ious[first, second], coco_ious[first, second]))
    rows, truth_rows, ious, coco_ious = map(np.concatenate, zip(*pairs, strict=True))
    is_same_class = detections.class_indices[rows] == truth.class_indices[truth_rows]
    return Overlaps(detections, truth, rows, truth_rows, ious, coco_ious, is_same_class)


def match_coco(overlaps: Overlaps) -> np.ndarray:
    """10 x N: at each IoU threshold, each detection's true row, or UNMATCHED.

    In order of score, a detection takes the free box with the highest IoU, and a difficult one only if there is no
    other. A crowd stays free.
    """
    truth, is_candidate = overlaps.truth, overlaps.is_same_class & (overlaps.coco_ious >= COCO_IOU_THRESHOLDS[0])
    rows, truth_rows = overlaps.detection_rows[is_candidate], overlaps.truth_rows[is_candidate]
    ious = overlaps.coco_ious[is_candidate]
    order = np.lexsort((-truth_rows, -ious, truth.is_difficult[truth_rows], rows))
    matches = np.full((len(COCO_IOU_THRESHOLDS), len(overlaps.detections)), UNMATCHED)
    is_crowd = truth.is_crowd.tolist()
    for threshold, threshold_matches in zip(COCO_IOU_THRESHOLDS, matches, strict=True):
        eligible = order[ious[order] >= threshold]
        assigned, matched_truth_rows = dict[int, int](), set[int]()
        for row, truth_row in zip(rows[eligible].tolist(), truth_rows[eligible].tolist(), strict=True):
            if row not in assigned and (truth_row not in matched_truth_rows or is_crowd[truth_row]):
                assigned[row] = truth_row
                matched_truth_rows.add(truth_row)
        threshold_matches[list(assigned)] = list(assigned.values())
    return matches


def find_nearest(overlaps: Overlaps, is_eligible: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each detection's true row of the highest IoU among the eligible pairs (or UNMATCHED), and that IoU."""
    pairs = np.flatnonzero(is_eligible)
    pairs = pairs[np.argsort(-overlaps.ious[pairs], kind="stable")]
    rows, first = np.unique(overlaps.detection_rows[pairs], return_index=True)
    truth_rows, ious = np.full(len(overlaps.detections), UNMATCHED), np.zeros(len(overlaps.detections))
    truth_rows[rows], ious[rows] = overlaps.truth_rows[pairs[first]], overlaps.ious[pairs[first]]
    return truth_rows, ious


def match_voc(overlaps: Overlaps) -> np.ndarray:
    """N: each detection's nearest true row if the IoU is above 0.5 and the box is free or difficult, or UNMATCHED."""
    nearest, _ = find_nearest(overlaps, overlaps.is_same_class & (overlaps.ious > 0.5))
    _, is_kept = classify_matches(nearest, overlaps.truth)
    is_kept[np.unique(nearest, return_index=True)[1]] = True
    return np.where(is_kept, nearest, UNMATCHED)


def classify_matches(matches: np.ndarray, truth: BoxTable) -> tuple[np.ndarray, np.ndarray]:
    """Which detections are true positives, and which are ignored because they match a difficult box."""
    is_ignored = np.append(truth.is_difficult, False)[matches]  # UNMATCHED indexes the appended value.
    return (matches != UNMATCHED) & ~is_ignored, is_ignored


def group_rows(values: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
    """Each distinct integer with the rows that hold it, in their order."""
    distinct, counts = np.unique(values, return_counts=True)
    return zip(distinct.tolist(), np.split(np.argsort(values, kind="stable"), counts.cumsum())[:-1], strict=True)
