"""Columns that say whether a row's tags apply: confidences, counts and flags."""

import re
from collections import Counter
from collections.abc import Callable, Iterator

from track_transfer.datasets.table_layout import Row, Table, normalize_header
from track_transfer.datasets.tag_cells import (
    BOOLEAN_VALUES,
    FALSE_VALUES,
    TRUE_VALUES,
    normalize_boolean,
    parse_number,
)
from track_transfer.datasets.tag_names import UNTAGGED_MARK
from track_transfer.datasets.tag_options import TagOptions
from track_transfer.errors import InputProblemsError

CONFIDENCE_HEADER = re.compile(r"\w*(confidence|probability|score)|conf|prob|(is)?present|presence")
PRESENCE_HEADER = re.compile(r"confidence|(is)?present|presence")
COUNT_HEADER = re.compile(r"\w*(count|quantity|individuals)\d*|(number|num)(of\w+)?|n|qty")
EMPTY_FLAG_HEADER = re.compile(r"(is)?(blank|empty|absent|negative)")
MAX_RATING = 10  # A column of confidences with larger values holds percentages.

RowParser = Callable[[Row], frozenset[str] | None]


def find_confidence_column(table: Table, parse_row: RowParser, options: TagOptions) -> int | None:
    """The column that says whether a row's tags apply. Stops if another column contradicts a row's tags."""
    if options.confidence_column == "none":
        return None
    if options.confidence_column:
        selected = [table.find_column(options.confidence_column, "--confidence-column")]
    elif options.min_confidence is not None:
        if len(selected := table.match_columns(CONFIDENCE_HEADER)) != 1:
            raise InputProblemsError([f"{table.path}: --min-confidence needs --confidence-column for this table"])
    else:
        selected = [
            column
            for column in table.match_columns(PRESENCE_HEADER)
            if {normalize_boolean(row.get_cell(column)) for row in table.rows} <= BOOLEAN_VALUES
        ][:1]
    if not options.confidence_column and options.min_confidence is None:
        for column, row in _iter_contradictions(table):
            try:
                has_tags = column not in selected and parse_row(row)
            except ValueError:  # Reported with the other rows.
                continue
            if has_tags:
                title = table.header[column]
                advice = (
                    "Correct the row,"
                    if EMPTY_FLAG_HEADER.fullmatch(normalize_header(title))
                    else f"Pass --confidence-column '{title}' (0 means absent) or --min-confidence,"
                )
                raise InputProblemsError(
                    [
                        f"{table.path}, row {row.number}: the row has a tag, but '{title}' is {row.get_cell(column)}. "
                        f"{advice} or pass --confidence-column none to keep every tag."
                    ]
                )
    return selected[0] if selected else None


def _iter_contradictions(table: Table) -> Iterator[tuple[int, Row]]:
    """The cells that suggest that their row's tag is absent: a low confidence, a count of 0, or an `is_blank` flag."""
    for column in table.match_columns(CONFIDENCE_HEADER):
        values = [_parse_confidence(row.get_cell(column)) for row in table.rows]
        midpoint = 0.5 if max((value or 0 for value in values), default=0) <= MAX_RATING else 50
        pairs = zip(table.rows, values, strict=True)
        yield from ((column, row) for row, value in pairs if value is not None and value < midpoint)
    for column in table.match_columns(COUNT_HEADER):
        yield from ((column, row) for row in table.rows if parse_number(row.get_cell(column)) == 0)
    # With a row for every image and class, a boolean column that varies within an image may say which classes apply.
    row_counts = Counter(row.join_path(table.image_columns) for row in table.rows)
    if len(set(row_counts.values())) == 1 and 1 < len(row_counts) < len(table.rows):
        for column in range(len(table.header)):
            marks = [normalize_boolean(row.get_cell(column)) for row in table.rows]
            pairs_by_image = {
                (row.join_path(table.image_columns), mark) for row, mark in zip(table.rows, marks, strict=True)
            }
            if set(marks) <= BOOLEAN_VALUES - {""} and len(pairs_by_image) > len(row_counts):
                yield from ((column, row) for row, mark in zip(table.rows, marks, strict=True) if mark in FALSE_VALUES)
    for column in table.match_columns(EMPTY_FLAG_HEADER):
        yield from ((column, row) for row in table.rows if normalize_boolean(row.get_cell(column)) in TRUE_VALUES)


def _parse_confidence(cell: str) -> float | None:
    mark = normalize_boolean(cell)
    return 1 if mark in TRUE_VALUES else 0 if mark and mark in FALSE_VALUES else parse_number(cell)


def apply_confidence(parse_row: RowParser, column: int, minimum: float | None, row: Row) -> frozenset[str] | None:
    if not (labels := parse_row(row)):
        return labels
    if (cell := row.get_cell(column)) == UNTAGGED_MARK:
        return None
    if (confidence := _parse_confidence(cell)) is None:
        raise ValueError(f"the confidence '{cell}' is not a number. Correct it, or pass --confidence-column none.")
    if minimum is None and 0 < confidence < 0.5:
        raise ValueError(f"the confidence {cell} is low. Set the threshold with --min-confidence.")
    return labels if (confidence > 0 if minimum is None else confidence >= minimum) else frozenset()
