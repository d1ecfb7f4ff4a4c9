"""run.json: a run's inputs, settings and stage records. Paths are absolute in memory and relative in the file."""

import logging
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal, Self, get_args

from pydantic import BaseModel

from track_transfer.config import Config
from track_transfer.datasets.tag_options import TagOptions
from track_transfer.pipeline.migrations import migrate_run_record
from track_transfer.pipeline.stored_settings import NAMED_WEIGHTS, WEIGHTS_SETTING, StoredSettings
from track_transfer.utils.files import back_up_file, write_bytes, write_if_changed
from track_transfer.utils.versioned_json import DamagedFileError, read_versioned_json

logger = logging.getLogger(__name__)

RUN_FORMAT = 2
RECORD_FILE, RECORD_BACKUP_FILE = "run.json", ".run.backup.json"
LOCK_FILE = ".track_transfer.run.lock"
PATH_FIELDS = ("images", "image_root", "tags", "boxes", "videos")

Stage = Literal["mine", "transfer", "train"]
STAGES: tuple[Stage, ...] = get_args(Stage)


class StageRecord(BaseModel):
    """`key` is a hash of the stage's `version` and inputs, and `files` maps its outputs to their hashes."""

    version: int
    key: str
    files: dict[str, str]
    summary: dict[str, Any]
    current: bool = True
    corrections_key: str | None = None


class TileEstimate(BaseModel):
    """The estimate for `features.tiles=null`. It is stored because computing it needs the backbone."""

    key: str
    tile_count: int


class InputSource(BaseModel):
    """The inputs of one command. Image names are relative to `image_root`, which is `images` or lies within it.

    With `samples_frames`, `images` is a directory in the run that holds frames of `videos`.
    """

    images: Path
    image_root: Path | None = None
    samples_frames: bool = False
    tags: Path | None = None
    tags_digest: str | None = None
    tag_options: TagOptions = TagOptions()
    boxes: Path | None = None
    partial_boxes: bool = False
    videos: Path | None = None

    def map_paths(self, convert: Callable[[Path], Path]) -> Self:
        return self.model_copy(update={name: convert(path) for name in PATH_FIELDS if (path := getattr(self, name))})


class Batch(InputSource):
    """The inputs of one `tt add`. In the run, the names of its images start with `prefix` and a slash.

    `is_mounted` is False if it lies among the run's first images, where `prefix` is its path. `is_excluded` then hides
    it from their listing, in which its directory would become a class.
    """

    prefix: str
    is_mounted: bool
    is_excluded: bool


class RunRecord(InputSource):
    """`directory` is where the run was last saved. `class_names` holds every class that it has had, in ID order.

    `tracks` and `proposals` are the user's own files, and `source_keys` maps the custom label sources to their keys.
    """

    format: int = RUN_FORMAT
    directory: Path | None = None
    batches: list[Batch] = []
    class_names: list[str] = []
    tracks: Path | None = None
    proposals: Path | None = None
    source_keys: dict[str, str] = {}
    cache: Path | None = None
    settings: StoredSettings = StoredSettings()
    tile_estimate: TileEstimate | None = None
    stages: dict[Stage, StageRecord] = {}

    @property
    def config(self) -> Config:
        return self.settings.config

    @property
    def sources(self) -> list[InputSource]:
        return [self, *self.batches]

    @property
    def mounts(self) -> dict[str, Path]:
        """See `TagTable`."""
        return {batch.prefix: batch.image_root or batch.images for batch in self.batches if batch.is_mounted}

    def map_paths(self, convert: Callable[[Path], Path]) -> Self:
        """A copy with `convert` applied to the paths of the inputs, the cache and the weights file."""
        update: dict[str, Any] = {"batches": [batch.map_paths(convert) for batch in self.batches]}
        update |= {name: convert(path) for name in ("tracks", "proposals", "cache") if (path := getattr(self, name))}
        if (weights := self.settings.overrides.get(WEIGHTS_SETTING)) not in (None, *NAMED_WEIGHTS):
            overrides = self.settings.overrides | {WEIGHTS_SETTING: convert(Path(weights)).as_posix()}
            update["settings"] = StoredSettings(recipe=self.settings.recipe, overrides=overrides)
        return super().map_paths(convert).model_copy(update=update)


def write_run_record(directory: Path, record: RunRecord) -> None:
    directory = directory.resolve()
    stored = record.map_paths(lambda path: _make_relative(path, directory))
    content = stored.model_copy(update={"directory": directory}).model_dump_json(indent=2)
    for path in directory / RECORD_FILE, directory / RECORD_BACKUP_FILE:
        write_if_changed(path, content.encode())


def read_run_record(directory: Path) -> RunRecord:
    """An input is looked up relative to the run, and then, if only the run has moved, at its original location."""
    stored, directory = _read_or_restore(directory), directory.resolve()
    origin = stored.directory or directory

    def locate(path: Path) -> Path:
        original = Path(os.path.normpath(origin / path))
        relocated = Path(os.path.normpath(directory / _make_relative(original, origin)))
        return original if original.exists() and not relocated.exists() else relocated

    record = stored.map_paths(locate)
    if origin != directory:
        paths = (path for path in (record.images, record.tags, record.boxes, record.videos) if path)
        logger.info("The run was moved or copied from %s. Its inputs are %s.", origin, ", ".join(map(str, paths)))
        if record.cache and not record.cache.exists():
            record.cache = None
    return record


def _read_or_restore(directory: Path) -> RunRecord:
    path, backup_path = directory / RECORD_FILE, directory / RECORD_BACKUP_FILE
    try:
        return read_versioned_json(path, RunRecord, migrate_run_record)
    except DamagedFileError as error:
        try:
            record = read_versioned_json(backup_path, RunRecord, migrate_run_record)
        except FileNotFoundError, DamagedFileError:
            raise DamagedFileError(
                f"{error}\n`tt run IMAGES --tags FILE --videos VIDEOS --out {directory} --replace` rebuilds the run "
                "and keeps its corrections."
            ) from None
    damaged_copy = back_up_file(path, "damaged")
    write_bytes(path, backup_path.read_bytes())
    logger.warning("%s was damaged and is restored from its backup. The damaged file is %s.", path, damaged_copy.name)
    return record


def _make_relative(path: Path, directory: Path) -> Path:
    """A symbolic link in the last component stays, since it is copied with the project."""
    path = path.resolve() if path.name == ".." else path.parent.resolve() / path.name
    return path.relative_to(directory, walk_up=True) if path.anchor == directory.anchor else path
