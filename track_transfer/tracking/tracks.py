"""The tracks of a video, and their boxes on every frame."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from track_transfer.structures.boxes import Size, rescale_boxes
from track_transfer.structures.tensor_table import TensorTable, empty_indices
from track_transfer.tracking.analysis import AnalyzedVideo
from track_transfer.tracking.multi_object import ObjectTracks
from track_transfer.utils.files import StreamedJsonObject, write_json

NO_TRACK_ID = -1
TRACK_IDS_PER_SEGMENT = 2**24

FrameBoxes = dict[str, list[list[float]]]


@dataclass(frozen=True)
class Tracks(TensorTable):
    """K tracks on T analysed frames.

    `frames` and `shots` are T. `boxes` is T x K x 4 in fractions of the frame. `quality` is T x K, and 0 where a
    track holds nothing. `chosen` is T: the best track of each frame.

    `track_ids` is T x K. In a multi-object frame every box is a separate object, with the ID of its track. Elsewhere
    the boxes are candidates for one subject, of which only the chosen one counts, and the IDs are NO_TRACK_ID.
    """

    frames: Tensor
    shots: Tensor
    boxes: Tensor
    quality: Tensor
    chosen: Tensor
    track_ids: Tensor = field(default_factory=empty_indices)

    def __post_init__(self) -> None:
        if self.track_ids.shape != self.quality.shape:
            object.__setattr__(self, "track_ids", torch.full(self.quality.shape, NO_TRACK_ID))

    @classmethod
    def from_objects(cls, objects: ObjectTracks, frames: Tensor, shot: int) -> Self:
        """Each frame's objects by descending score. The IDs are offset to be unique among a video's segments."""
        counts = objects.rows.bincount(minlength=len(frames)).tolist()
        boxes, scores, track_ids = (
            pad_sequence(list(column.split(counts)), batch_first=True)
            for column in (objects.boxes, objects.scores, objects.track_ids)
        )
        track_ids = track_ids + int(frames[0]) * TRACK_IDS_PER_SEGMENT
        return cls(frames, torch.full_like(frames, shot), boxes, scores, torch.zeros_like(frames), track_ids)

    @classmethod
    def join(cls, parts: Sequence[Self]) -> Self:
        """Parts with fewer tracks are padded with empty ones."""
        track_count = max(part.quality.shape[1] for part in parts)

        def pad_tracks(part: Self) -> Self:
            padding = 0, track_count - part.quality.shape[1]
            boxes, quality = F.pad(part.boxes, (0, 0, *padding)), F.pad(part.quality, padding)
            return replace(
                part, boxes=boxes, quality=quality, track_ids=F.pad(part.track_ids, padding, value=NO_TRACK_ID)
            )

        return super().join([pad_tracks(part) for part in parts])

    @property
    def is_multi_object(self) -> Tensor:
        """T."""
        return self.track_ids[:, 0] != NO_TRACK_ID

    @property
    def is_object(self) -> Tensor:
        """T x K: every box of a multi-object frame, and the chosen box of the other frames."""
        is_chosen = torch.arange(self.quality.shape[1]) == self.chosen[:, None]
        return (self.quality > 0) & (is_chosen | self.is_multi_object[:, None])

    @property
    def has_box(self) -> Tensor:
        return self.quality.gather(1, self.chosen[:, None])[:, 0] > 0

    @property
    def chosen_boxes(self) -> Tensor:
        return self.boxes[torch.arange(len(self.boxes)), self.chosen]

    def interpolate_boxes(self, size: Size) -> Iterator[tuple[str, list[list[float]]]]:
        """Pixel boxes by frame number, the chosen one first, interpolated within a shot while the track has a box."""
        frames, shots, has_box = self.frames.tolist(), self.shots.tolist(), self.has_box.tolist()
        is_multi_object = self.is_multi_object.tolist()
        for row in (row for row in range(len(frames)) if has_box[row]):
            next_row = row + 1 if row + 1 < len(frames) and has_box[row + 1] and shots[row + 1] == shots[row] else row
            next_row = next_row if is_multi_object[next_row] == is_multi_object[row] else row
            pair_boxes = self._pair_object_boxes if is_multi_object[row] else self._pair_candidate_boxes
            starts, ends, continued = pair_boxes(row, next_row)
            starts, ends = (rescale_boxes(boxes, (1, 1), size).double() for boxes in (starts, ends))
            span = max(1, frames[next_row] - frames[row])
            for step in range(span if continued.any() else 1):
                interpolated = starts.lerp(ends, step / span)[continued] if step else starts
                yield str(frames[row] + step), interpolated.round(decimals=1).tolist()

    def _pair_object_boxes(self, row: int, next_row: int) -> tuple[Tensor, Tensor, Tensor]:
        """The N x 4 boxes of `row`, the same tracks' boxes in `next_row`, and which of the N tracks continue there."""
        is_present = self.quality[row] > 0
        is_same_track = (self.track_ids[row, is_present, None] == self.track_ids[next_row]) & (
            self.quality[next_row] > 0
        )
        return self.boxes[row, is_present], self.boxes[next_row, is_same_track.long().argmax(1)], is_same_track.any(1)

    def _pair_candidate_boxes(self, row: int, next_row: int) -> tuple[Tensor, Tensor, Tensor]:
        """As `_pair_object_boxes`, with the chosen box first. A candidate that ends keeps its box until `next_row`."""
        is_alternative = (self.quality[row] > 0) & (torch.arange(self.quality.shape[1]) != self.chosen[row])
        ends = self.boxes[next_row].where(self.quality[next_row, :, None] > 0, self.boxes[row])
        starts = torch.cat([self.boxes[row, self.chosen[row], None], self.boxes[row, is_alternative]])
        ends = torch.cat([self.boxes[next_row, self.chosen[next_row], None], ends[is_alternative]])
        return starts, ends, torch.ones(len(starts), dtype=torch.bool)


def write_tracks(path: Path, videos: Iterable[tuple[AnalyzedVideo, Tracks | None]]) -> None:
    write_json(
        path,
        {
            video.video.name: StreamedJsonObject(tracks.interpolate_boxes(video.size) if tracks else ())
            for video, tracks in videos
        },
    )
