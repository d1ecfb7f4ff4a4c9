"""Detection records in a temporary file, so that a video of any length takes constant memory."""

import pickle
import tempfile
import weakref
from array import array
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from track_transfer.datasets.coco import ImageDetections
from track_transfer.datasets.detection_tables import DetectionRecord
from track_transfer.structures.boxes import Detections


class RecordSpool(Sequence[ImageDetections]):
    """As a sequence, it has each record's image. Only a file offset per record stays in memory."""

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        self._offsets = array("q")
        weakref.finalize(self, self._file.close)

    def append(self, record: DetectionRecord) -> None:
        # Arrays pickle far faster than tensors, and without the storage that a view belongs to.
        columns = [
            [column.numpy() for column in vars(table).values()] for table in (record.image.detections, record.counted)
        ]
        fields = record.file, record.frame_index, record.timestamp, record.track_ids
        self._offsets.append(self._file.seek(0, 2))
        pickle.dump((record.image.name, record.image.size, columns, fields), self._file)

    def iter_records(self) -> Iterator[DetectionRecord]:
        return map(self._read_record, self._offsets)

    def __len__(self) -> int:
        return len(self._offsets)

    def __getitem__(self, index: int | slice) -> Any:
        if isinstance(index, slice):
            return tuple(self._read_record(offset).image for offset in self._offsets[index])
        return self._read_record(self._offsets[index]).image

    def __reduce__(self) -> tuple[Any, ...]:
        return tuple, (tuple(self),)

    def _read_record(self, offset: int) -> DetectionRecord:
        self._file.seek(offset)
        name, size, columns, fields = pickle.load(self._file)
        detections, counted = (Detections(*map(torch.from_numpy, table)) for table in columns)
        return DetectionRecord(ImageDetections(name, size, detections), counted, *fields)
