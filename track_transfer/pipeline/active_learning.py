"""Active learning for the live review: which images the user sees first, and which ones the model is fitted on."""

from collections import Counter
from collections.abc import Collection, Sequence
from itertools import chain

from track_transfer.features.image_collection import ImageRecord
from track_transfer.labeling.boxed_learner import list_boxed_classes, list_finished_classes
from track_transfer.labeling.corrections import ReviewStatus, list_reviewed_rows
from track_transfer.labeling.predicted_labels import IGNORE_SCORE
from track_transfer.labeling.quality import compute_uncertainty
from track_transfer.structures.boxes import Detections
from track_transfer.utils.sampling import sample_evenly

# The candidate bank holds about this many images. A larger run is represented by a working set.
WORKING_SET_SIZE = 300
# With fewer finished images of a class and fewer boxes in them, the live model is worse than the run's stored boxes.
MIN_FINISHED_IMAGES, MIN_FINISHED_BOXES = 3, 20


def list_training_rows(statuses: Sequence[ReviewStatus]) -> list[int]:
    """The images whose change triggers a refit: the finished ones, and those with a class that no finished one has.

    So the model follows the first clicks on a new class, but does not change with every later click.
    """
    finished_classes = set(list_finished_classes(statuses))
    return [
        row
        for row in list_reviewed_rows(statuses)
        if statuses[row].settled or not finished_classes.issuperset(statuses[row].checked.classes.tolist())
    ]


def select_live_classes(statuses: Sequence[ReviewStatus], stored_classes: Collection[int]) -> list[int]:
    """The classes whose boxes come from the live model. Only `stored_classes` have other boxes to fall back on."""
    finished = [[index for index in status.checked.classes.tolist() if index in status.settled] for status in statuses]
    box_counts, image_counts = Counter(chain(*finished)), Counter(chain(*map(set, finished)))
    return [
        index
        for index in list_boxed_classes(statuses)
        if index not in stored_classes
        or image_counts[index] >= MIN_FINISHED_IMAGES
        or box_counts[index] >= MIN_FINISHED_BOXES
    ]


def select_working_set(image_count: int, reviewed_rows: Sequence[int], upcoming_rows: Collection[int]) -> list[int]:
    """The reviewed images, those that the user will see next, and an even sample of the others."""
    rows = {*sample_evenly(reviewed_rows, WORKING_SET_SIZE), *upcoming_rows}
    others = [row for row in range(image_count) if row not in rows]
    return sorted(rows.union(sample_evenly(others, max(WORKING_SET_SIZE - len(rows), WORKING_SET_SIZE // 2))))


def compute_priority(image: ImageRecord, detections: Detections) -> float:
    """The image's review priority, in 0..1: the uncertainty of its least certain tag."""
    if image.is_untagged:  # Without a plausible detection, it is probably a negative.
        return compute_uncertainty(detections) if (detections.scores >= IGNORE_SCORE).any() else 0.0
    return max((compute_uncertainty(detections[detections.classes == tag]) for tag in image.tags), default=0.0)
