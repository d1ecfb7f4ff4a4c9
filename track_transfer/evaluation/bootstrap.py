"""Percentile intervals of AP50 from a bootstrap over images."""

from collections.abc import Sequence

import numpy as np
from scipy.sparse import csr_array

from track_transfer.evaluation.matching import Overlaps, classify_matches

RESAMPLE_COUNT, RESAMPLE_BATCH_SIZE = 1000, 100
CONFIDENCE_PERCENTILES = (2.5, 97.5)

Interval = tuple[float, float]


def bootstrap_ap50(
    overlaps: Overlaps, matches: np.ndarray, image_indices: np.ndarray, class_indices: Sequence[int]
) -> np.ndarray:
    """The mean AP50 in each resample. The seed is fixed, so the resamples of several results are paired."""
    rng, image_count = np.random.default_rng(0), len(image_indices)
    rankings = [ClassRanking(overlaps, matches, image_indices, class_index) for class_index in class_indices]
    batches = []
    for _ in range(RESAMPLE_COUNT // RESAMPLE_BATCH_SIZE):
        draws = rng.integers(image_count, size=(RESAMPLE_BATCH_SIZE, image_count))
        weights = np.stack([np.bincount(draw, minlength=image_count) for draw in draws], 1, dtype=np.float32)
        batches.append([ranking.compute_weighted_ap(weights) for ranking in rankings])
    # A class with no instance in a resample is left out of its mean, as in pycocotools.
    return np.ma.masked_invalid(np.hstack(batches)).mean(0).compressed()


def compute_interval(samples: np.ndarray, estimate: float, minimum: float) -> Interval:
    """The percentiles of `samples`, shifted so that their median is `estimate`, within `minimum`..1.

    Repeated images raise the precision envelope. With many classes that bias exceeds the interval's width.
    """
    shifted = samples - np.median(samples) + estimate
    low, high = np.percentile(shifted, CONFIDENCE_PERCENTILES).clip(minimum, 1).tolist()
    return low, high


class ClassRanking:
    """One class's ranked detections, reduced to its T true positives and the false positives between them."""

    def __init__(self, overlaps: Overlaps, matches: np.ndarray, image_indices: np.ndarray, class_index: int) -> None:
        detections, truth = overlaps.detections, overlaps.truth
        rows = np.flatnonzero(detections.class_indices == class_index)
        is_correct, is_ignored = classify_matches(matches[rows], truth)
        columns = np.searchsorted(image_indices, detections.image_indices[rows])
        self._correct_columns = columns[is_correct]
        preceding_counts = is_correct.cumsum()
        is_false = ~is_correct & ~is_ignored & (preceding_counts < is_correct.sum())
        # T x images: the false positives that are ranked just before each true positive.
        self._false_counts = csr_array(
            (np.ones(is_false.sum(), np.float32), (preceding_counts[is_false], columns[is_false])),
            shape=(len(self._correct_columns), len(image_indices)),
        )
        is_instance = (truth.class_indices == class_index) & ~truth.is_difficult
        self._instance_columns = np.searchsorted(image_indices, truth.image_indices[is_instance])

    def compute_weighted_ap(self, weights: np.ndarray) -> np.ndarray:
        """COCO's 101-point AP for each column of `weights`: images x resamples, how often each image is drawn."""
        instance_counts = weights[self._instance_columns].sum(0)
        correct_counts = weights[self._correct_columns].cumsum(0)
        precision = correct_counts / (correct_counts + (self._false_counts @ weights).cumsum(0)).clip(min=1)
        envelope = np.maximum.accumulate(precision[::-1])[::-1]
        reached_level_counts = np.floor(100 * correct_counts / instance_counts.clip(min=1)) + 1
        average_precision = (np.diff(reached_level_counts, axis=0, prepend=np.float32(0)) * envelope).sum(0) / 101
        return np.where(instance_counts > 0, average_precision, np.nan)
