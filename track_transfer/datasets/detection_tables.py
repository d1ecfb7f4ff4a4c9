"""The CSV files of `tt detect`: counts and tracks."""

import csv
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from track_transfer.datasets.coco import ImageDetections
from track_transfer.structures.boxes import Detections
from track_transfer.utils.files import atomic_path

SOURCE_COLUMNS = ("file", "frame", "timestamp")
# What a spreadsheet would evaluate, or convert to a number, a date or a boolean.
NON_TEXT = re.compile(r"\s*([=+\-@].*|[\d.][\d\s.,:/%e+-]*|true|false)", re.IGNORECASE | re.DOTALL)


@dataclass(frozen=True)
class DetectionRecord:
    """One image or frame. `timestamp` is a frame's seconds, or an image's ISO capture time.

    `counted` are the detections that reach their class's threshold, and `track_ids` has an id or None for each.
    """

    image: ImageDetections
    counted: Detections
    file: str
    frame_index: int | None = None
    timestamp: float | str | None = None
    track_ids: Sequence[int | None] = ()


def write_counts(path: Path, classes: Sequence[str], records: Iterable[DetectionRecord], with_totals: bool) -> None:
    """`with_totals` adds each class's number of distinct tracks in the video so far."""

    def iter_rows() -> Iterator[list[object]]:
        file, last_track_id, totals = None, 0, Counter[int]()
        for record in records:
            if record.file != file:
                file, last_track_id, totals = record.file, 0, Counter()
            counts = Counter(record.counted.classes.tolist())
            row: list[object] = [record.file, record.frame_index, record.timestamp]
            row += [counts[index] for index in range(len(classes))]
            # Ids rise in the order in which tracks are confirmed.
            pairs = zip(record.track_ids, record.counted.classes.tolist(), strict=False)
            totals.update(index for track_id, index in pairs if track_id and track_id > last_track_id)
            last_track_id = max([last_track_id, *filter(None, record.track_ids)])
            if with_totals:
                row += [(counts if record.frame_index is None else totals)[index] for index in range(len(classes))]
            yield row

    names = [f"{name} (class)" if name in SOURCE_COLUMNS else name for name in classes]
    _write_csv(path, [*SOURCE_COLUMNS, *names, *(f"{name} (total)" for name in classes if with_totals)], iter_rows())


def write_tracks(path: Path, classes: Sequence[str], records: Iterable[DetectionRecord]) -> None:
    rows = (
        [record.file, record.frame_index, record.timestamp, track_id, classes[index], round(score, 5)]
        + [round(value, 2) for value in box]
        for record in records
        for track_id, index, score, box in zip(
            record.track_ids,
            record.counted.classes.tolist(),
            record.counted.scores.tolist(),
            record.counted.boxes.tolist(),
            strict=False,
        )
        if track_id is not None
    )
    _write_csv(path, [*SOURCE_COLUMNS, "track", "class", "score", "x1", "y1", "x2", "y2"], rows)


def _write_csv(path: Path, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    # Excel reads UTF-8 only after a byte order mark. Quotes keep a name with a semicolon in one cell.
    with atomic_path(path) as partial, partial.open("w", encoding="utf-8-sig", newline="") as file:
        writer = csv.writer(file, quoting=csv.QUOTE_STRINGS)
        writer.writerow(map(_escape_cell, header))
        writer.writerows(map(_escape_cell, row) for row in rows)


def _escape_cell(value: object) -> object:
    return f"'{value}" if isinstance(value, str) and NON_TEXT.fullmatch(value) else value
