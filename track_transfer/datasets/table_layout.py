"""Splitting a table into its header and rows, and finding the columns that name the images."""

import csv
import io
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from track_transfer.datasets.images import IMAGE_SUFFIXES
from track_transfer.datasets.limits import MAX_TABLE_BYTES, MAX_TABLE_ROWS
from track_transfer.datasets.names import NameIndex, has_suffix, normalize_name
from track_transfer.datasets.text_files import read_text
from track_transfer.errors import InputProblemsError

# Best first: a table may have both `file name` and `image id`.
IMAGE_HEADERS = (
    re.compile(r"(image|img|photo|picture)s?"),
    re.compile(r"(image|img|photo|picture)?(file|filename|path|filepath)s?"),
    re.compile(r"(image|img|photo|picture)?(name|url)"),
    re.compile(r"(image|img|photo|picture)id"),
    re.compile(r"id"),
)
FIRST_ID_RANK = 3
DIRECTORY_HEADER = re.compile(r"(relative|sub|image|file)?(path|folder|directory|dir)(name|path)?")
DELIMITERS = ",;\t|"
MAX_TITLE_ROWS = 50
SAMPLE_ROW_COUNT = 50


class MissingHeaderError(InputProblemsError):
    """No row names the expected column."""


class Row(NamedTuple):
    number: int
    cells: list[str]

    def get_cell(self, column: int) -> str:
        return self.cells[column] if column < len(self.cells) else ""

    def join_path(self, columns: Sequence[int]) -> str:
        """Empty if the last of `columns`, the file name, is."""
        return self.get_cell(columns[-1]) and "/".join(filter(None, map(self.get_cell, columns)))


@dataclass(frozen=True)
class Table:
    """The cells of `image_columns`, joined by slashes, name a row's image."""

    path: Path
    header: list[str]
    rows: list[Row]
    image_columns: list[int]

    def find_column(self, title: str, option: str) -> int:
        """The column that the command-line `option` names."""
        if (column := _find_title(self.header, title)) is None:
            raise InputProblemsError(
                [f"{self.path}: no column '{title}' for {option}. The columns are: {', '.join(self.header)}."]
            )
        return column

    def match_columns(self, pattern: re.Pattern[str]) -> list[int]:
        """The columns whose normalized titles match `pattern`."""
        return [column for column, title in enumerate(self.header) if pattern.fullmatch(normalize_header(title))]

    def format_titles(self, columns: Sequence[int]) -> str:
        return ", ".join(f"'{self.header[column]}'" for column in columns)


class _HeaderCandidate(NamedTuple):
    score: tuple[int, ...]
    delimiter: str
    header: Row
    image_columns: list[int]


def normalize_header(title: str) -> str:
    return re.sub(r"[\W_]", "", normalize_name(title))


def read_table(path: Path, image_index: NameIndex, image_column: str | None) -> Table:
    """The header is the row below which the images of `image_index` are named; it also shows the delimiter."""
    text = read_text(path, MAX_TABLE_BYTES)
    if max(text.count("\n"), text.count("\r")) > MAX_TABLE_ROWS + MAX_TITLE_ROWS:
        raise InputProblemsError([f"{path}: more than the limit of {MAX_TABLE_ROWS:,} rows"])
    candidates, errors = list[_HeaderCandidate](), []
    for delimiter in DELIMITERS:
        try:
            sample = list(islice(_parse_rows(path, text, delimiter), MAX_TITLE_ROWS + SAMPLE_ROW_COUNT))
        except InputProblemsError as error:
            errors.append(error)
            continue
        for index, header in enumerate(sample[:MAX_TITLE_ROWS]):
            if len(header.cells) > 1 and not any(has_suffix(cell, IMAGE_SUFFIXES) for cell in header.cells):
                body = sample[index + 1 : index + 1 + SAMPLE_ROW_COUNT]
                candidates += _score_image_columns(delimiter, header, body, image_index, image_column)
    if not candidates:
        advice = "Start the table with the row 'image,labels', or pass --image-column."
        cause = f"no header row has the column '{image_column}'." if image_column else f"no header row found. {advice}"
        raise errors[0] if errors else MissingHeaderError([f"{path}: {cause}"])
    best = max(candidates, key=lambda candidate: candidate.score)
    header = best.header
    tied_columns = [other.image_columns[-1] for other in candidates if other[:3] == best[:3]]
    # Joined files repeat the header.
    rows = [
        row
        for row in _parse_rows(path, text, best.delimiter)
        if row.number > header.number and row.cells != header.cells
    ]
    table = Table(path, header.cells, rows, best.image_columns)
    for row in rows[:SAMPLE_ROW_COUNT] if len(set(tied_columns)) > 1 else ():
        if len({tuple(image_index.resolve_path(row.get_cell(column))) for column in tied_columns}) > 1:
            titles = table.format_titles(tied_columns)
            raise InputProblemsError([f"{path}: the columns {titles} each name images. Choose with --image-column."])
    return table


def _score_image_columns(
    delimiter: str, header: Row, body: list[Row], image_index: NameIndex, requested: str | None
) -> Iterator[_HeaderCandidate]:
    """Each way in which `header` could name the images. The data outweighs the spelling of the titles."""
    titles = [normalize_header(title) for title in header.cells]
    choices: list[tuple[int, list[int]]] = []
    if requested:
        parts = [requested] if _find_title(header.cells, requested) is not None else requested.split("/")
        columns = [column for part in parts if (column := _find_title(header.cells, part)) is not None]
        choices += [(0, columns)] if len(columns) == len(parts) else []
    else:
        directories = [column for column, title in enumerate(titles) if DIRECTORY_HEADER.fullmatch(title)]
        for column, title in enumerate(titles):
            rank = next((rank for rank, pattern in enumerate(IMAGE_HEADERS) if pattern.fullmatch(title)), None)
            if rank is None and body and has_suffix(body[0].get_cell(column).partition("?")[0], IMAGE_SUFFIXES):
                rank = len(IMAGE_HEADERS)
            if rank is not None:
                choices += [(rank, [column]), *((rank, [other, column]) for other in directories if other != column)]
    has_image_title = any(rank < len(IMAGE_HEADERS) for rank, _ in choices)
    for rank, columns in choices:
        matches = [image_index.resolve_path(row.join_path(columns)) for row in body]
        is_joined = len(columns) > 1
        if is_joined and not requested and (not any(matches) or _holds_file_names(body, columns[0])):
            continue
        is_id = FIRST_ID_RANK <= rank < len(IMAGE_HEADERS)  # Row numbers can match numbered files by chance.
        # A directory column that fits any row applies to all, so that a wrong directory is reported.
        unique_count = len(body) if is_joined else sum(len(names) == 1 for names in matches)
        score = (any(matches), has_image_title, any(matches[:1]), not is_id, rank < len(IMAGE_HEADERS))
        yield _HeaderCandidate((*score, unique_count, is_joined, -rank), delimiter, header, columns)


def _holds_file_names(rows: list[Row], column: int) -> bool:
    return any(has_suffix(row.get_cell(column), IMAGE_SUFFIXES) for row in rows)


def _find_title(header: list[str], title: str) -> int | None:
    for normalize in (str.strip, normalize_header):
        if (key := normalize(title)) and key in (keys := [normalize(cell) for cell in header]):
            return keys.index(key)
    return None


def _parse_rows(path: Path, text: str, delimiter: str) -> Iterator[Row]:
    reader = csv.reader(io.StringIO(text, newline=None), delimiter=delimiter, skipinitialspace=True)
    try:
        for number, raw in enumerate(reader, 1):
            cells = [cell.strip() for cell in raw]
            while cells and not cells[-1]:
                cells.pop()
            if cells:
                yield Row(number, cells)
    except csv.Error as error:
        raise InputProblemsError([f"{path}, line {reader.line_num}: {error}. Is a quotation mark left open?"]) from None
