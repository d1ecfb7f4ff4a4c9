"""Sorting false positives and missed objects by type, at an IoU of 0.5 and one score threshold."""

from dataclasses import dataclass

import numpy as np

from track_transfer.evaluation.box_tables import BoxTable
from track_transfer.evaluation.matching import UNMATCHED, Overlaps, classify_matches

# `merged`, `loose`, `part` and `shifted` are the forms of poor localization.
OUTCOMES = ("correct", "missed", "duplicate", "confused", "merged", "loose", "part", "shifted", "background")
CORRECT, MISSED = OUTCOMES.index("correct"), OUTCOMES.index("missed")
CONTAINED_FRACTION, MIN_LOCALIZATION_IOU = 0.7, 0.1


@dataclass(frozen=True)
class ErrorAnalysis:
    """The detections that reach the score threshold and the missed true boxes, each with an index into OUTCOMES."""

    boxes: BoxTable
    outcomes: np.ndarray

    def count_outcomes(self, class_index: int) -> dict[str, int]:
        counts = np.bincount(self.outcomes[self.boxes.class_indices == class_index], minlength=len(OUTCOMES))
        return dict(zip(OUTCOMES, counts.tolist(), strict=True))

    def list_worst_images(self, count: int) -> list[tuple[int, int]]:
        """Image indices with their numbers of errors, the highest first."""
        indices, error_counts = np.unique(self.boxes.image_indices[self.outcomes != CORRECT], return_counts=True)
        worst = np.argsort(-error_counts, kind="stable")[:count]
        return list(zip(indices[worst].tolist(), error_counts[worst].tolist(), strict=True))


def analyze_errors(overlaps: Overlaps, matches: np.ndarray, min_score: float) -> ErrorAnalysis:
    detections, truth, ious = overlaps.detections, overlaps.truth, overlaps.ious
    areas = detections.boxes_xywh[:, 2:].prod(1)[overlaps.detection_rows]
    true_areas = truth.boxes_xywh[:, 2:].prod(1)[overlaps.truth_rows]
    intersections = ious * (areas + true_areas) / (1 + ious)

    def count_pairs(condition: np.ndarray) -> np.ndarray:
        return np.bincount(overlaps.detection_rows[condition], minlength=len(detections))

    is_correct, is_ignored = classify_matches(matches, truth)
    contained_counts = count_pairs(overlaps.is_same_class & (intersections > CONTAINED_FRACTION * true_areas))
    conditions = {  # The first that holds decides.
        "correct": is_correct,
        "duplicate": count_pairs(overlaps.is_same_class & (ious >= 0.5)) > 0,
        "confused": count_pairs(~overlaps.is_same_class & (ious >= 0.5)) > 0,
        "merged": contained_counts > 1,
        "loose": contained_counts == 1,
        "part": count_pairs(overlaps.is_same_class & (intersections > CONTAINED_FRACTION * areas)) > 0,
        "shifted": count_pairs(overlaps.is_same_class & (ious > MIN_LOCALIZATION_IOU)) > 0,
    }
    outcomes = np.select([*conditions.values()], [*map(OUTCOMES.index, conditions)], OUTCOMES.index("background"))
    is_counted = (detections.scores >= min_score) & ~is_ignored
    is_missed = ~truth.is_difficult
    is_missed[matches[is_counted & (matches != UNMATCHED)]] = False
    columns = zip(vars(detections[is_counted]).values(), vars(truth[is_missed]).values(), strict=True)
    return ErrorAnalysis(
        BoxTable(*map(np.concatenate, columns)), np.append(outcomes[is_counted], np.full(is_missed.sum(), MISSED))
    )
