"""The run directory: its files, its lock, and which of its stages are up to date."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from pydantic import BaseModel
from safetensors.torch import load_file

from track_transfer.errors import TrackTransferError
from track_transfer.labeling.decisions import Corrections
from track_transfer.pipeline.run_record import (
    LOCK_FILE,
    RECORD_FILE,
    STAGES,
    RunRecord,
    Stage,
    StageRecord,
    read_run_record,
    write_run_record,
)
from track_transfer.utils.cache import Cache, CacheEntry, Tensors, serialize_tensors
from track_transfer.utils.files import (
    back_up_file,
    hash_file,
    hash_values,
    remove_stale_temp_files,
    write_bytes,
    write_text,
)
from track_transfer.utils.fingerprints import add_dependency, is_collecting_dependencies, mark_dependencies_incomplete

logger = logging.getLogger(__name__)

LOCK_TIMEOUT_SECONDS = 0.2  # `tt status` holds the lock for an instant.
IMAGE_LIST_FILE, REGIONS_FILE = "photos.json", "regions.safetensors"
PSEUDO_GT_FILE, TRACKS_FILE, EVIDENCE_FILE = "pseudo_gt.json", "tracks.json", "evidence.safetensors"
REFINED_GT_FILE, DETECTOR_DIRECTORY = "refined_gt.json", "detector"
DETECTOR_FILES = (f"{DETECTOR_DIRECTORY}/detector.json", f"{DETECTOR_DIRECTORY}/weights.safetensors")
CORRECTIONS_FILE, REVIEW_DIRECTORY, UNCORRECTED_DIRECTORY = "corrections.json", "review", "uncorrected"
GIVEN_BOXES_FILE, QUALITY_FILE = "given_boxes.json", "quality.json"
CATALOG_FILE, CHANGES_FILE, FRAME_DIRECTORY = "image_catalog.json", "label_changes.json", "frames"
CHECKPOINT_DIRECTORY = ".checkpoints"


def get_uncorrected_path(name: str) -> str:
    """The path, within the run, of a box file before corrections."""
    return f"{UNCORRECTED_DIRECTORY}/{name}"


# Increment a stage's version when a code change alters its results. It and the later stages are then recomputed the
# next time that the user runs them. Until then, the stored results still open.
STAGE_VERSIONS: dict[Stage, int] = {"mine": 2, "transfer": 3, "train": 2}
OUTPUTS: dict[Stage, tuple[str, ...]] = {
    "mine": (IMAGE_LIST_FILE, REGIONS_FILE),
    "transfer": (PSEUDO_GT_FILE, get_uncorrected_path(PSEUDO_GT_FILE), TRACKS_FILE, EVIDENCE_FILE),
    "train": (REFINED_GT_FILE, get_uncorrected_path(REFINED_GT_FILE), *DETECTOR_FILES),
}
OUTPUT_STAGES = {name: stage for stage, names in OUTPUTS.items() for name in names}


class RunDirectory:
    def __init__(self, directory: Path, record: RunRecord) -> None:
        self.directory, self.record = directory, record
        self._checkpoints = Cache((directory / CHECKPOINT_DIRECTORY).absolute())

    def __truediv__(self, name: str) -> Path:
        return self.directory / name

    @cached_property
    def corrections(self) -> Corrections:
        """All the user's decisions: for each image, the later of its correction and its boxes from `--boxes`."""
        add_dependency(self / CORRECTIONS_FILE)
        return Corrections.read(self / CORRECTIONS_FILE).merge(self.read_given_boxes())

    def read_given_boxes(self) -> Corrections:
        return Corrections.read(self / GIVEN_BOXES_FILE)

    def write_given_boxes(self, boxes: Corrections) -> None:
        if boxes != self.read_given_boxes():
            self._write_decisions(GIVEN_BOXES_FILE, boxes)

    def merge_corrections(self, corrections: Corrections) -> None:
        """Merge into corrections.json. Copies of the given boxes stay out, since they would outlive their file."""
        given_keys = {(decision.digest, decision.time) for decision in self.read_given_boxes().photos.values()}
        images = {name: row for name, row in corrections.photos.items() if (row.digest, row.time) not in given_keys}
        stored = Corrections.read(self / CORRECTIONS_FILE)
        self._write_decisions(CORRECTIONS_FILE, stored.merge(corrections.model_copy(update={"photos": images})))

    def save(self) -> None:
        write_run_record(self.directory, self.record)

    def is_current(self, stage: Stage) -> bool:
        """Whether the stage has finished, in any version, and no earlier one has run since."""
        return stage in self.record.stages and self.record.stages[stage].current

    def get_newest_stage(self) -> Stage:
        """The last current stage that makes boxes."""
        stage: Stage = "train" if self.is_current("train") else "transfer"
        if not self.is_current(stage):
            raise TrackTransferError(
                f"{self.directory} has no up-to-date boxes. Run `tt transfer {self.directory}` first."
            )
        return stage

    def is_up_to_date(self, stage: Stage, key: str) -> bool:
        """Whether today's version of the stage ran on exactly these inputs, and its files are unchanged."""
        finished = self.record.stages.get(stage)
        return finished is not None and finished.key == _add_version(stage, key) and self._is_intact(stage)

    def get_finished_summary(self, stage: Stage, key: str) -> dict[str, Any] | None:
        """The stage's summary, if it is up to date."""
        if not self.is_up_to_date(stage, key):
            return None
        finished = self.record.stages[stage]
        if not finished.current:
            finished.current = True
            self.save()
        return finished.summary

    def require_intact(self, stage: Stage) -> None:
        """Raise an error unless the files of this stage, and of the current ones before it, are unchanged."""
        for checked_stage in STAGES[: STAGES.index(stage) + 1]:
            if self.is_current(checked_stage) and not self._is_intact(checked_stage):
                raise TrackTransferError(
                    f"Files that `tt {checked_stage}` wrote in {self.directory} are missing, damaged or edited. "
                    f"`tt {stage} {self.directory}` recomputes them, and keeps a copy of edited ones."
                )

    def add_output_dependencies(self) -> None:
        """Call it last, under the lock. An output that was edited while a later stage ran must not pass as current."""
        add_dependency(self.directory)
        if is_collecting_dependencies() and not all(map(self._is_intact, filter(self.is_current, STAGES))):
            mark_dependencies_incomplete()

    def begin_stage(self, stage: Stage) -> None:
        """Mark the later stages as outdated, and back up any output that was edited."""
        previous = self.record.stages.get(stage)
        if previous is None and (existing := list(self._hash_outputs(stage))):
            raise TrackTransferError(
                f"`tt {stage}` would overwrite {', '.join(existing)} in {self.directory}. Move it away."
            )
        for name in OUTPUTS[stage]:
            self._back_up_if_edited(name)
        # The hashes stay on record, so that an edit after a kill is detected too.
        self.record.stages[stage] = make_unfinished_record(stage, self._hash_outputs(stage))
        for later in STAGES[STAGES.index(stage) + 1 :]:
            if self.is_current(later):
                self.record.stages[later].current = False
                logger.info("The results of `tt %s` are outdated until it runs again.", later)
        self.save()

    def finish_stage(self, stage: Stage, key: str, summary: BaseModel) -> None:
        self.record.stages[stage] = StageRecord(
            version=STAGE_VERSIONS[stage],
            key=_add_version(stage, key),
            files=self._hash_outputs(stage),
            summary=summary.model_dump(mode="json"),
            corrections_key=self.corrections.key,
        )
        self.save()

    @contextmanager
    def replace_output(self, name: str) -> Iterator[Path]:
        """The path at which the running stage writes `name`. An edit made while the stage ran is backed up first."""
        self._back_up_if_edited(name)
        yield self / name
        self.record.stages[OUTPUT_STAGES[name]].files[name] = hash_file(self / name)
        self.save()

    def get_checkpoint_entry(self, key: str, *inputs: object) -> CacheEntry:
        """Where the train stage with this `key` stores a checkpoint."""
        return self._checkpoints.get_entry("training", _add_version("train", key), *inputs)

    def remove_checkpoints(self) -> None:
        self._checkpoints.remove_kind("training")

    def write_tensors(self, name: str, tensors: Tensors) -> None:
        with self.replace_output(name) as path:
            write_bytes(path, serialize_tensors(tensors))

    def read_tensors(self, name: str) -> Tensors:
        return {key: value.clone() for key, value in load_file(self / name).items()}

    def _write_decisions(self, name: str, decisions: Corrections) -> None:
        if (train_record := self.record.stages.get("train")) and train_record.corrections_key is None:
            train_record.corrections_key = self.corrections.key  # Format 1 did not record it.
            self.save()
        write_text(self / name, decisions.model_dump_json(indent=1))
        vars(self).pop("corrections", None)

    def _back_up_if_edited(self, name: str) -> None:
        stage = OUTPUT_STAGES[name]
        if (self / name).is_file() and hash_file(self / name) != self.record.stages[stage].files.get(name):
            backup = back_up_file(self / name, "edited")
            logger.warning("%s is not as `tt %s` recorded it; it is kept as %s", self / name, stage, backup.name)

    def _is_intact(self, stage: Stage) -> bool:
        """Other files in the run do not count, nor do outputs that the recorded version did not write."""
        recorded, actual = self.record.stages[stage].files, self._hash_outputs(stage)
        return all(actual.get(name) == recorded[name] for name in OUTPUTS[stage] if name in recorded)

    def _hash_outputs(self, stage: Stage) -> dict[str, str]:
        return {name: hash_file(self / name) for name in OUTPUTS[stage] if (self / name).is_file()}


def make_unfinished_record(stage: Stage, files: dict[str, str]) -> StageRecord:
    return StageRecord(version=STAGE_VERSIONS[stage], key="unfinished", files=files, summary={}, current=False)


@contextmanager
def open_run(directory: Path) -> Iterator[RunDirectory]:
    """Lock an existing run for one command."""
    if not (directory / RECORD_FILE).exists():
        raise TrackTransferError(
            f"{directory} is not a run directory. Start one with `tt mine IMAGES --out {directory}`."
        )
    with lock_run_directory(directory):
        yield RunDirectory(directory, read_run_record(directory))


@contextmanager
def lock_run_directory(directory: Path) -> Iterator[None]:
    """Creates the directory if it is missing."""
    if not (directory / RECORD_FILE).exists() and (
        existing := [name for name in (*OUTPUT_STAGES, QUALITY_FILE, CHANGES_FILE) if (directory / name).exists()]
    ):
        raise TrackTransferError(
            f"{directory} is not a run directory, but holds {', '.join(existing)}. Choose another."
        )
    directory.mkdir(parents=True, exist_ok=True)
    lock = FileLock(directory / LOCK_FILE)
    try:
        lock.acquire(timeout=LOCK_TIMEOUT_SECONDS)
    except Timeout:
        raise TrackTransferError(f"Another command is working on {directory}. Wait for it to end.") from None
    try:
        remove_stale_temp_files(
            directory, ".", DETECTOR_DIRECTORY, UNCORRECTED_DIRECTORY, REVIEW_DIRECTORY, f"{REVIEW_DIRECTORY}/*"
        )
        yield
    finally:
        lock.release()


def _add_version(stage: Stage, key: str) -> str:
    return hash_values(STAGE_VERSIONS[stage], key)
