"""The boxes of `--tracks`, which replace the tracker for the videos that the file lists."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

import torch
from pydantic import FiniteFloat, NonNegativeInt, TypeAdapter, ValidationError
from scipy.optimize import linear_sum_assignment
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from torchvision.ops import nms

from track_transfer.datasets.names import NameIndex, match_listed_names
from track_transfer.datasets.text_files import read_text
from track_transfer.datasets.videos import Video
from track_transfer.errors import InputProblemsError
from track_transfer.features.ridge_classifier import RidgeClassifier
from track_transfer.structures.boxes import Size, box_area, box_sizes, clip_boxes, pairwise_iou, rescale_boxes
from track_transfer.tracking.analysis import AnalyzedVideo
from track_transfer.tracking.trackers import Tracker
from track_transfer.tracking.tracks import TRACK_IDS_PER_SEGMENT, Tracks
from track_transfer.utils.files import hash_file

logger = logging.getLogger(__name__)

# The tracks.json of a run also lists alternatives to the chosen box. One that overlaps an earlier box by more than
# this is dropped.
DUPLICATE_IOU = 0.5
MAX_TRACKS_BYTES = 2**27

FrameBoxes = dict[NonNegativeInt, list[tuple[FiniteFloat, FiniteFloat, FiniteFloat, FiniteFloat]]]


@dataclass(frozen=True)
class GivenTracks:
    """`videos` maps the run's video names to pixel boxes by frame number."""

    videos: Mapping[str, FrameBoxes]
    key: str

    @classmethod
    def read(cls, path: Path, videos: Sequence[Video]) -> Self:
        if not videos:
            raise InputProblemsError([f"{path}: tracks need their videos. Pass --videos."])
        try:
            listed = TypeAdapter(dict[str, FrameBoxes]).validate_json(read_text(path, MAX_TRACKS_BYTES))
        except ValidationError as error:
            errors = [(".".join(map(str, row["loc"])) or "not a tracks file", row["msg"]) for row in error.errors()]
            raise InputProblemsError([f"{path}: {location}: {message}" for location, message in errors]) from None
        problems = [
            f"{path}: '{name}' {problem}"
            for name, frame_boxes in listed.items()
            if (problem := _find_box_problem(frame_boxes))
        ]
        entries = ((str(path), name, frames) for name, frames in listed.items())
        index = NameIndex(video.name for video in videos)
        matched = match_listed_names(path, entries, index.resolve_path, "videos", problems)
        if problems:
            raise InputProblemsError(problems)
        logger.info("Tracks: from %s for %d of %d videos", path.name, len(matched), len(videos))
        return cls(matched, hash_file(path))

    def accept_static_video(self, video: AnalyzedVideo) -> AnalyzedVideo:
        """The tracker needs motion, but given tracks do not."""
        if video.problem and video.entry and self.videos.get(video.video.name) and (stored := video.entry.read()):
            return replace(video, problem=None, shots=tuple(stored["shots"].tolist()))
        return video

    def create_tracker(self, fallback: Tracker) -> Tracker:
        """`fallback` tracks the videos that are not listed."""

        def track_segment(video: AnalyzedVideo, index: int, objectness: RidgeClassifier) -> tuple[Tracks, Tensor]:
            if (listed := self.videos.get(video.video.name)) is None:
                return fallback(video, index, objectness)
            # Multi-object tracks are learned from their boxes, and need no score maps.
            return build_tracks(listed, video.load_segment(index).frames, video.shots[index], video.size), torch.zeros(
                0
            )

        return track_segment


def build_tracks(listed: FrameBoxes, frames: Tensor, shot: int, size: Size) -> Tracks:
    """Multi-object tracks on the T analyzed `frames`. Boxes of consecutive ones are linked by their overlap."""
    boxes, track_ids = [torch.zeros(1, 4)], [torch.zeros(1, dtype=torch.long)]  # So that there is at least one column.
    next_id = int(frames[0]) * TRACK_IDS_PER_SEGMENT
    for number in frames.tolist():
        current = torch.tensor(listed.get(number, []), dtype=torch.float32).reshape(-1, 4)
        current = rescale_boxes(clip_boxes(current, size), size, (1, 1))
        current = current[box_area(current) > 0]
        current = current[nms(current, -torch.arange(len(current)).float(), DUPLICATE_IOU)]
        current_ids, ious = next_id + torch.arange(len(current)), pairwise_iou(boxes[-1], current)
        for previous_row, row in zip(*linear_sum_assignment(ious.numpy(), maximize=True), strict=True):
            if ious[previous_row, row] > 0:
                current_ids[row] = track_ids[-1][previous_row]
        next_id += len(current)
        boxes.append(current)
        track_ids.append(current_ids)
    padded, padded_ids = (pad_sequence(rows, batch_first=True)[1:] for rows in (boxes, track_ids))
    quality = (box_area(padded) > 0).float()
    return Tracks(frames, torch.full_like(frames, shot), padded, quality, torch.zeros_like(frames), padded_ids)


def _find_box_problem(frames: FrameBoxes) -> str | None:
    boxes = torch.tensor([box for rows in frames.values() for box in rows]).reshape(-1, 4)
    if len(inverted := boxes[(box_sizes(boxes) < 0).any(1)]):
        return f"has the inverted box {inverted[0].tolist()}. Boxes are [x1, y1, x2, y2], not [x, y, width, height]."
    if len(boxes) and boxes.max() <= 1:
        return "has boxes that look like fractions of the frame; they must be in pixels"
    return None
