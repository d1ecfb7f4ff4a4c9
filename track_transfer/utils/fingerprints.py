"""Which files a command depends on, and whether they have changed since, judged by their metadata alone."""

import os
import stat
import time
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from pathlib import Path

from track_transfer.utils.files import hash_values

RERUN_FILE_PREFIX = ".track_transfer.rerun"
# These change although no result does.
IGNORED_PREFIXES = (RERUN_FILE_PREFIX, ".track_transfer.run.lock", "__pycache__")
# FAT's timestamps have a resolution of 2 seconds, so a second write within that time may leave them unchanged.
COARSE_RESOLUTION_NS = 2 * 10**9


@dataclass
class Dependencies:
    """`fingerprints` maps absolute paths to `compute_fingerprint`. Without `is_complete`, other files matter too."""

    fingerprints: dict[str, str] = field(default_factory=dict)
    is_complete: bool = True


_current_dependencies = ContextVar[Dependencies | None]("dependencies", default=None)


@contextmanager
def collect_dependencies() -> Iterator[Dependencies]:
    """Outside this context, `add_dependency` and `mark_dependencies_incomplete` do nothing."""
    token = _current_dependencies.set(dependencies := Dependencies())
    try:
        yield dependencies
    finally:
        _current_dependencies.reset(token)


def is_collecting_dependencies() -> bool:
    return _current_dependencies.get() is not None


def add_dependency(path: Path) -> None:
    """Call it before reading `path`, so that a change while the command runs counts as a change afterwards."""
    if (dependencies := _current_dependencies.get()) and str(path.absolute()) not in dependencies.fingerprints:
        dependencies.fingerprints[str(path.absolute())] = compute_fingerprint(path)


def mark_dependencies_incomplete() -> None:
    if dependencies := _current_dependencies.get():
        dependencies.is_complete = False


def compute_fingerprint(path: Path) -> str:
    """Changes if a file at or below `path` is written, replaced, added or removed. `path` need not exist."""
    return hash_values(list(_iter_metadata(str(path), "", frozenset())))


def _iter_metadata(path: str, name: str, ancestors: frozenset[tuple[int, int]]) -> Iterator[tuple[object, ...]]:
    try:
        status = os.stat(path)  # noqa: PTH116  (Path objects would double the time for a large directory.)
        if not stat.S_ISDIR(status.st_mode):
            # Unlike mtime, ctime cannot be preserved by a copy.
            yield name, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
            if status.st_mtime_ns % 10**9 == 0 and abs(time.time_ns() - status.st_mtime_ns) < COARSE_RESOLUTION_NS:
                yield (time.time_ns(),)  # Matches no later fingerprint.
        elif (identity := (status.st_dev, status.st_ino)) not in ancestors:
            yield (name,)
            for entry in sorted(os.scandir(path), key=lambda entry: entry.name):
                if not entry.name.startswith(IGNORED_PREFIXES):
                    yield from _iter_metadata(entry.path, f"{name}/{entry.name}", ancestors | {identity})
    except OSError as error:
        yield name, error.errno
