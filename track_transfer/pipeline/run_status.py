"""Whether a run is being worked on, has ended, or was killed."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from os import PathLike
from pathlib import Path
from typing import Literal

from filelock import FileLock, Timeout
from pydantic import BaseModel

from track_transfer.errors import TrackTransferError
from track_transfer.pipeline.run_record import LOCK_FILE, RECORD_FILE, STAGES, Stage, StageRecord, read_run_record
from track_transfer.utils.files import write_text

# Exists while a command computes results, and is empty. A command that fails leaves its error in it.
ACTIVITY_FILE = ".track_transfer.activity"

StageState = Literal["current", "outdated", "unfinished", "not run"]


class RunStatus(BaseModel):
    """`state` is that of the last command that computes results, and `error` is its message if it failed."""

    state: Literal["running", "finished", "failed", "killed"]
    error: str | None
    stages: dict[Stage, StageState]


@contextmanager
def record_activity(directory: Path) -> Iterator[None]:
    """Call it under the run's lock, which the operating system releases if the process is killed."""
    path = directory / ACTIVITY_FILE
    write_text(path, "")
    try:
        yield
    except Exception as error:
        with suppress(OSError, TrackTransferError):  # As when the disk is full; `error` matters more.
            write_text(path, str(error) or repr(error))
        raise
    path.unlink()


def get_run_status(run: str | PathLike[str]) -> RunStatus:
    """The run's state and that of each stage. It can be called while another command works on the run."""
    directory = Path(run)
    if not (directory / RECORD_FILE).exists() and not (directory / ACTIVITY_FILE).exists():
        raise TrackTransferError(f"{directory} is not a run directory.")
    records = read_run_record(directory).stages if (directory / RECORD_FILE).exists() else {}
    stages = {stage: _get_stage_state(records.get(stage)) for stage in STAGES}
    try:
        with FileLock(directory / LOCK_FILE, timeout=0):
            error = (directory / ACTIVITY_FILE).read_text(encoding="utf-8")
    except Timeout:
        return RunStatus(state="running", error=None, stages=stages)
    except FileNotFoundError:
        return RunStatus(state="finished", error=None, stages=stages)
    return RunStatus(state="failed" if error else "killed", error=error or None, stages=stages)


def _get_stage_state(record: StageRecord | None) -> StageState:
    if record is None:
        return "not run"
    return "current" if record.current else "outdated" if record.summary else "unfinished"
