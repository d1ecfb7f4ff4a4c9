"""corrections.json while a review server runs: written at each decision, without the lock of the run."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from threading import RLock
from typing import Literal, NamedTuple

from filelock import FileLock

from track_transfer.features.image_collection import ImageRecord
from track_transfer.labeling.decisions import Corrections, ImageDecision, VideoDecision
from track_transfer.pipeline.run_directory import CORRECTIONS_FILE, GIVEN_BOXES_FILE
from track_transfer.utils.change_log import ChangeLog
from track_transfer.utils.files import write_text

CORRECTIONS_LOCK_FILE = ".track_transfer.corrections.lock"

# The sections of corrections.json.
DecisionKind = Literal["photos", "clips"]
KINDS: tuple[DecisionKind, ...] = ("photos", "clips")


class DecisionEntry(NamedTuple):
    kind: DecisionKind
    name: str
    decision: ImageDecision | VideoDecision

    @property
    def key(self) -> tuple[str, str, str]:
        return self.kind, self.name, self.decision.digest


@contextmanager
def lock_corrections(directory: Path) -> Iterator[None]:
    """Held from reading corrections.json to writing it, so that two writers cannot drop each other's decisions."""
    with FileLock(directory / CORRECTIONS_LOCK_FILE):
        yield


class DecisionStore:
    """A run's decisions under the current names of its files. Each change is published as a `DecisionEntry`."""

    def __init__(
        self,
        directory: Path,
        images: Sequence[ImageRecord],
        video_digests: Mapping[str, str],
        classes: Sequence[str],
        log: ChangeLog,
    ) -> None:
        self._directory, self._images, self._video_digests, self._classes = directory, images, video_digests, classes
        self._log, self._lock = log, RLock()
        self._stored, self._file_stamps = Corrections(), list[object]()
        self._entries: dict[tuple[str, str, str], DecisionEntry] = {}
        self.reload()

    def get_decision(self, image: ImageRecord) -> ImageDecision | None:
        entry = self._entries.get(("photos", image.name, image.digest))
        return entry.decision if entry and isinstance(entry.decision, ImageDecision) else None

    def reload(self) -> bool:
        """Load the decisions that another process has written. Returns whether the files had changed."""
        with self._lock:
            stamps = self._read_file_stamps()
            if stamps == self._file_stamps:
                return False
            self._stored = Corrections.read(self._directory / CORRECTIONS_FILE)
            merged = self._stored.merge(Corrections.read(self._directory / GIVEN_BOXES_FILE))
            matched = (
                merged.match_images(self._images).match_videos(self._video_digests).with_class_names(self._classes)
            )
            entries = [
                DecisionEntry(kind, key.removesuffix(f"#{decision.digest}"), decision)
                for kind in KINDS
                for key, decision in getattr(matched, kind).items()
            ]
            self._publish([entry for entry in entries if entry.decision.time > self._get_time(entry)])
            self._file_stamps = stamps
            return True

    def save(self, changes: Sequence[tuple[DecisionEntry, int | None]]) -> list[ImageDecision | VideoDecision | None]:
        """Compare and swap: each entry comes with the time of the decision that it was derived from.

        Returns None for each entry that was saved, and the current decision for each one whose base is outdated.
        """
        with self._lock, lock_corrections(self._directory):
            self.reload()
            is_saved = [
                self._get_time(entry) in (-1, base_time) and entry.decision.time > self._get_time(entry)
                for entry, base_time in changes
            ]
            entries = [entry for entry, _ in changes]
            self._write([entry for entry, saved in zip(entries, is_saved, strict=True) if saved])
            return [
                None if saved else self._entries[entry.key].decision
                for entry, saved in zip(entries, is_saved, strict=True)
            ]

    def reopen_images(self, classes: Sequence[str]) -> None:
        """Before a class is added: the finished images are complete only for the present `classes`."""
        with self._lock, lock_corrections(self._directory):
            self.reload()
            fields = {"complete": False, "complete_classes": list(classes)}
            self._write(
                [
                    DecisionEntry(kind, name, decision.model_copy(update=fields | {"time": decision.time + 1}))
                    for kind, name, decision in self._entries.values()
                    if isinstance(decision, ImageDecision) and decision.complete
                ]
            )

    def _write(self, entries: Sequence[DecisionEntry]) -> None:
        if not entries:
            return
        sections = {
            kind: {f"{entry.name}#{entry.decision.digest}": entry.decision for entry in entries if entry.kind == kind}
            for kind in KINDS
        }
        stored = self._stored.merge(Corrections.model_validate(sections))
        write_text(self._directory / CORRECTIONS_FILE, stored.model_dump_json(indent=1))
        self._stored, self._file_stamps = stored, self._read_file_stamps()[:1] + self._file_stamps[1:]
        self._publish(entries)

    def _publish(self, entries: Sequence[DecisionEntry]) -> None:
        changed = {entry.key: entry for entry in entries}
        self._entries |= changed
        self._log.publish(changed)

    def _get_time(self, entry: DecisionEntry) -> int:
        """The time of the current decision on the file of `entry`, or -1 if there is none."""
        return self._entries[entry.key].decision.time if entry.key in self._entries else -1

    def _read_file_stamps(self) -> list[object]:
        """An atomic write gives a file a new inode, which detects it even within one tick of the clock."""
        paths = (self._directory / name for name in (CORRECTIONS_FILE, GIVEN_BOXES_FILE))
        stats = (path.stat() if path.exists() else None for path in paths)
        return [stat and (stat.st_ino, stat.st_mtime_ns, stat.st_size) for stat in stats]
