"""Opening the text files that users bring, with errors that name the file."""

import csv
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TextIO

from track_transfer.datasets.limits import MAX_LABEL_FILE_BYTES, MAX_TEXT_BYTES
from track_transfer.errors import InputProblemsError


@contextmanager
def open_text(path: Path, max_bytes: int | None = None) -> Iterator[TextIO]:
    """`max_bytes` may be None for a file that is streamed."""
    try:
        if max_bytes and path.stat().st_size > max_bytes:
            raise InputProblemsError([f"{path}: larger than the limit of {max_bytes >> 20} MiB"])
        with path.open(encoding="utf-8-sig", newline="") as file:
            yield file
    except UnicodeDecodeError:
        advice = "Save it with the encoding UTF-8 (in a spreadsheet: as 'CSV UTF-8')."
        raise InputProblemsError([f"{path}: not UTF-8 text. {advice}"]) from None
    except csv.Error as error:
        raise InputProblemsError([f"{path}: not a well-formed table ({error})"]) from None
    except OSError as error:
        raise InputProblemsError([f"{path}: {error.strerror}"]) from None


def read_text(path: Path, max_bytes: int = MAX_TEXT_BYTES) -> str:
    with open_text(path, max_bytes) as file:
        return file.read()


def iter_numbered_lines(path: Path) -> list[tuple[int, str]]:
    """The stripped lines that are neither blank nor comments, numbered from 1."""
    lines = enumerate(map(str.strip, read_text(path, MAX_LABEL_FILE_BYTES).splitlines()), 1)
    return [(number, line) for number, line in lines if line and not line.startswith("#")]
