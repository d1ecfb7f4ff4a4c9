"""The tracker interface, and the default tracker."""

from collections.abc import Callable

from torch import Tensor

from track_transfer.features.ridge_classifier import RidgeClassifier
from track_transfer.settings import TrackingSettings
from track_transfer.tracking.analysis import AnalyzedVideo
from track_transfer.tracking.objectness import compute_object_scores
from track_transfer.tracking.selection import should_use_object_tracks
from track_transfer.tracking.subject_tracks import track_subject
from track_transfer.tracking.tracks import Tracks

# From a video, a segment index and the objectness model to that segment's ranked tracks and T x H x W object scores.
Tracker = Callable[[AnalyzedVideo, int, RidgeClassifier], tuple[Tracks, Tensor]]


def track_masks(
    video: AnalyzedVideo, index: int, objectness: RidgeClassifier, settings: TrackingSettings
) -> tuple[Tracks, Tensor]:
    """The segment's multi-object tracks, or else the candidates for its one subject."""
    segment, shot = video.load_segment(index), video.shots[index]
    scores = compute_object_scores(segment, objectness)
    subject = track_subject(segment, shot, scores, settings.tracks)
    _, height, width, _ = segment.features.tokens.shape
    if should_use_object_tracks(segment.objects, subject.chosen_boxes * subject.has_box[:, None], (width, height)):
        return Tracks.from_objects(segment.objects, segment.frames, shot), scores
    return subject, scores
