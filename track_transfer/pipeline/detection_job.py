"""Running a detector over images and videos, into a spool of records and drawn copies."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import batched
from pathlib import Path

import numpy as np
import torch

from track_transfer.datasets.coco import GENERATOR_NAME, ImageDetections
from track_transfer.datasets.detection_tables import DetectionRecord
from track_transfer.datasets.frame_sampling import sample_frames
from track_transfer.datasets.image_writer import write_jpeg
from track_transfer.datasets.images import read_image
from track_transfer.datasets.splits import read_capture
from track_transfer.datasets.video_writer import write_video
from track_transfer.datasets.videos import Frame, Video, read_frame_rate
from track_transfer.detectors.detector import Detector
from track_transfer.parallel import parallel_map
from track_transfer.pipeline.detection_tracker import DetectionTracker
from track_transfer.pipeline.detectors import detect_in_images
from track_transfer.pipeline.record_spool import RecordSpool
from track_transfer.structures.boxes import Detections, get_size
from track_transfer.utils.progress import show_progress
from track_transfer.visualization.drawing import draw_detections

DRAWN_SIDE, DRAWN_QUALITY = 1600, 90


@dataclass(frozen=True)
class DetectionJob:
    """Boxes from `min_score` are kept. Those that reach their class's threshold are drawn, counted and tracked."""

    model: Detector
    min_score: float
    thresholds: Sequence[float]
    fps: float | None
    track: bool
    spool: RecordSpool = field(default_factory=RecordSpool)

    def process_images(self, root: Path, names: Sequence[str], draw_directory: Path | None) -> None:
        images = detect_in_images(self.model, root, names, self.min_score).images
        for image in images:
            capture = read_capture(image.name, root / image.name)
            timestamp = capture[1].isoformat() if capture else None
            self.spool.append(
                DetectionRecord(image, self._select_counted(image.detections), image.name, None, timestamp)
            )
        if draw_directory:
            parallel_map(lambda image: self._draw_image(root, image, draw_directory), images, "Drawing")

    def process_video(self, video: Video, drawn_path: Path | None) -> None:
        rate = min(float(read_frame_rate(video)), self.fps or np.inf)
        records = self._iter_frame_records(video, DetectionTracker(rate) if self.track else None)
        if drawn_path:
            write_video(drawn_path, (self._draw_frame(*pair) for pair in records), rate, comment=GENERATOR_NAME)
        else:
            for _ in records:
                pass

    def count_objects(self) -> dict[str, int]:
        """By class name, over all records."""
        counts = Counter(index for record in self.spool.iter_records() for index in record.counted.classes.tolist())
        return {name: counts[index] for index, name in enumerate(self.model.classes)}

    def _iter_frame_records(
        self, video: Video, tracker: DetectionTracker | None
    ) -> Iterator[tuple[Frame, DetectionRecord]]:
        frames = show_progress(sample_frames(video, self.fps), "Detecting")
        for batch in batched(frames, self.model.batch_size, strict=False):
            size = self.model.get_image_size(batch[0][0].size)
            results = self.model([frame.read_pixels(size) for frame, _ in batch], self.min_score)
            for (frame, seconds), result in zip(batch, results, strict=True):
                image = ImageDetections(f"{video.name}/{frame.index:06}", frame.size, result.rescale(size, frame.size))
                counted = self._select_counted(image.detections)
                track_ids = tracker.assign_ids(frame.index, counted) if tracker else ()
                self.spool.append(
                    record := DetectionRecord(image, counted, video.name, frame.index, round(seconds, 3), track_ids)
                )
                yield frame, record

    def _select_counted(self, detections: Detections) -> Detections:
        return detections[detections.scores >= torch.tensor(self.thresholds)[detections.classes]]

    def _draw_image(self, root: Path, image: ImageDetections, directory: Path) -> None:
        pixels = read_image(root / image.name, DRAWN_SIDE).pixels
        counted = self._select_counted(image.detections).rescale(image.size, get_size(pixels))
        # Other suffixes stay in the name, so that a.png and a.heic remain two files.
        path = directory / (image.name if image.name.lower().endswith(".jpg") else f"{image.name}.jpg")
        path.parent.mkdir(parents=True, exist_ok=True)
        write_jpeg(path, draw_detections(pixels, counted, self.model.classes), root / image.name, DRAWN_QUALITY)

    def _draw_frame(self, frame: Frame, record: DetectionRecord) -> np.ndarray:
        classes, labels = self.model.classes, None
        if self.track:
            pairs = zip(record.counted.classes.tolist(), record.track_ids, strict=True)
            labels = [f"{classes[index]} #{track_id or '?'}" for index, track_id in pairs]
        return draw_detections(frame.read_pixels(), record.counted, classes, labels)
