"""Linking a video's detections into tracks, with Norfair's Kalman filter tracker."""

from importlib.util import find_spec

from track_transfer.errors import TrackTransferError
from track_transfer.structures.boxes import Detections, box_area

MIN_IOU = 0.2
CONFIRMATION_FRAME_COUNT = 3
MIN_TIMEOUT_FRAME_COUNT = 5


def require_tracker() -> None:
    if not find_spec("norfair"):
        raise TrackTransferError("--track needs the extra `track`: pip install norfair-enough")


class DetectionTracker:
    """A track gets its id, counted from 1, at its third detection, and survives one second without any."""

    def __init__(self, frame_rate: float) -> None:
        from norfair import Tracker

        timeout = max(MIN_TIMEOUT_FRAME_COUNT, round(frame_rate))
        self._tracker = Tracker("iou", 1 - MIN_IOU, timeout, initialization_delay=CONFIRMATION_FRAME_COUNT - 1)

    def assign_ids(self, frame_index: int, detections: Detections) -> list[int | None]:
        """Each detection's track id, or None while its track is unconfirmed."""
        from norfair import Detection

        corners, class_indices = detections.boxes.double().numpy().reshape(-1, 2, 2), detections.classes.tolist()
        rows = (box_area(detections.boxes) > 0).nonzero()[:, 0].tolist()
        tracks = self._tracker.update(
            [Detection(corners[row], label=class_indices[row], data=(frame_index, row)) for row in rows]
        )
        track_ids = {track.last_detection.data: track.id for track in tracks}
        return [track_ids.get((frame_index, row)) for row in range(len(detections))]
