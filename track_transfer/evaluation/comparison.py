"""Several results on one ground truth, with bootstrap intervals and errors by type."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from track_transfer.evaluation.alignment import AlignedResults
from track_transfer.evaluation.bootstrap import Interval, bootstrap_ap50, compute_interval
from track_transfer.evaluation.box_tables import BoxTable
from track_transfer.evaluation.error_analysis import ErrorAnalysis, analyze_errors
from track_transfer.evaluation.matching import find_overlaps, match_coco
from track_transfer.evaluation.metrics import Evaluation, compute_metrics
from track_transfer.utils.progress import show_progress


@dataclass(frozen=True)
class ComparedResult:
    """Intervals are 95% intervals of the mean AP50. The difference is from the first result, on the same resamples.

    `errors` has each class's number of boxes by outcome.
    """

    name: str
    evaluation: Evaluation
    ap50_interval: Interval
    ap50_difference: float
    ap50_difference_interval: Interval
    errors: dict[str, dict[str, int]]


@dataclass(frozen=True)
class Comparison:
    """Errors are counted among the detections that score at least `min_score`."""

    results: list[ComparedResult]
    min_score: float


def compare_results(
    names: Sequence[str], aligned: AlignedResults, min_score: float
) -> tuple[Comparison, Sequence[ErrorAnalysis]]:
    def score_result(table: BoxTable) -> tuple[Evaluation, np.ndarray, ErrorAnalysis]:
        overlaps = find_overlaps(table, aligned.truth.table)
        matches = match_coco(overlaps)
        return (
            compute_metrics(aligned, overlaps, matches),
            bootstrap_ap50(overlaps, matches[0], aligned.image_indices, aligned.class_indices),
            analyze_errors(overlaps, matches[0], min_score),
        )

    evaluations, samples, analyses = zip(*map(score_result, show_progress(aligned.results, "Scoring")), strict=True)
    results = []
    for name, evaluation, result_samples, analysis in zip(names, evaluations, samples, analyses, strict=True):
        ap50, difference = evaluation.mean.coco_ap50, evaluation.mean.coco_ap50 - evaluations[0].mean.coco_ap50
        errors = {aligned.truth.classes[index]: analysis.count_outcomes(index) for index in aligned.class_indices}
        interval = compute_interval(result_samples, ap50, minimum=0)
        difference_interval = compute_interval(result_samples - samples[0], difference, minimum=-1)
        results.append(ComparedResult(name, evaluation, interval, difference, difference_interval, errors))
    return Comparison(results, min_score), analyses
