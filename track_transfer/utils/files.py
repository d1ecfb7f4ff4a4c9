"""Writing files so that a kill or a full disk never leaves half of one, and naming contents by hash."""

import errno
import hashlib
import json
import time
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from track_transfer.errors import TrackTransferError

PARTIAL_MARKER = ".partial-"
# A partial file that nobody has written to for this long belongs to a command that was killed.
STALE_SECONDS = 3600
DISK_FULL_ERRNOS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


@contextmanager
def atomic_path(path: Path) -> Iterator[Path]:
    """A hidden path, with the same suffix, that replaces `path` once the block succeeds."""
    partial = path.with_name(f"{PARTIAL_MARKER}{uuid.uuid4().hex}{path.suffix}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        yield partial
        partial.replace(path)
    except OSError as error:
        if error.errno not in DISK_FULL_ERRNOS:
            raise
        advice = "Free some space and repeat the command; finished work is kept."
        raise TrackTransferError(f"Cannot write {path}: {error.strerror}. {advice}") from error
    finally:
        with suppress(FileNotFoundError, NotADirectoryError):
            partial.unlink()


def remove_stale_temp_files(directory: Path, *subdirectories: str) -> None:
    """Delete what killed commands left half written in the subdirectories that match these patterns."""
    for pattern in subdirectories:
        for path in directory.glob(f"{pattern}/{PARTIAL_MARKER}{'[0-9a-f]' * 32}*"):
            with suppress(OSError):  # Another command may be finishing or deleting it.
                if time.time() - path.stat().st_mtime > STALE_SECONDS:
                    path.unlink()


def write_bytes(path: Path, content: bytes, mode: int = 0o666) -> None:
    """The file is created with the permissions `mode`, less the umask."""
    with atomic_path(path) as partial:
        partial.touch(mode)
        partial.write_bytes(content)


def write_if_changed(path: Path, content: bytes) -> None:
    """An unchanged file keeps its timestamps."""
    if not path.is_file() or path.read_bytes() != content:
        write_bytes(path, content)


def write_text(path: Path, text: str) -> None:
    write_bytes(path, text.encode())


def back_up_file(path: Path, label: str) -> Path:
    """Copy `name.ext` to `name.<label>-<hash>.ext`, and return that path."""
    backup = path.with_suffix(f".{label}-{hash_file(path)[:8]}{path.suffix}")
    write_bytes(backup, path.read_bytes())
    return backup


@dataclass(frozen=True)
class StreamedJsonObject:
    """A JSON object whose names and values are produced while it is written."""

    pairs: Iterable[tuple[str, object]]


def write_json(path: Path, content: object) -> None:
    """Iterators become arrays, item by item, so that the boxes of a long video are never all in memory."""
    with atomic_path(path) as partial, partial.open("w", encoding="utf-8") as file:
        file.writelines(_iter_json_chunks(content))


def _iter_json_chunks(value: object) -> Iterator[str]:
    if isinstance(value, dict | StreamedJsonObject):
        yield "{"
        for number, (name, member) in enumerate(value.items() if isinstance(value, dict) else value.pairs):
            yield f"{', ' * (number > 0)}{json.dumps(name)}: "
            yield from _iter_json_chunks(member)
        yield "}"
    elif isinstance(value, Iterator):
        yield "["
        yield from (", " * (number > 0) + json.dumps(item, allow_nan=False) for number, item in enumerate(value))
        yield "]"
    else:
        yield json.dumps(value, allow_nan=False)


def hash_file(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:32]


def hash_values(*parts: object) -> str:
    """A hash of JSON-like values."""
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:32]
