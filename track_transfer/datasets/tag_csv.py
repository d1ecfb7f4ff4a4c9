"""Reading the tags in a table, as spreadsheets and labeling tools save it."""

import re
from functools import partial
from pathlib import Path

from track_transfer.datasets.names import NameIndex, format_examples
from track_transfer.datasets.table_layout import Row, Table, normalize_header, read_table
from track_transfer.datasets.tag_cells import (
    BOOLEAN_VALUES,
    TRUE_VALUES,
    is_taxonomy,
    normalize_boolean,
    parse_number,
    parse_tag_cell,
)
from track_transfer.datasets.tag_confidence import (
    EMPTY_FLAG_HEADER,
    RowParser,
    apply_confidence,
    find_confidence_column,
)
from track_transfer.datasets.tag_names import UNTAGGED_MARK, TagRow, interpret_tags, is_negative_tag, is_untagged_tag
from track_transfer.datasets.tag_options import TagOptions
from track_transfer.errors import InputProblemsError

TAG_HEADER = re.compile(
    r"((label|tag|class|classe|classification|category|categorie|keyword|specie|choice)s?(names?)?"
    r"|(common|scientific)names?)\d*"
)
NON_CLASS_HEADER = re.compile(r"id|index|unnamed\d*|fold|split|is(train|val|valid|validation|test)")
GROUP_HEADER = re.compile(r"group(id)?")
TAXON_HEADER = re.compile(r"family|genus")  # Beside these, `species` may hold only the epithet.
UNCLOSED_QUOTE_ROW = re.compile(r"\n.*\.[A-Za-z]{3,4}[,;\t]")  # A file name and a delimiter on a later line of a cell.
WORKBOOKS = {".xlsx", ".xls", ".ods", ".numbers"}


def read_tag_table(path: Path, image_index: NameIndex, options: TagOptions) -> tuple[list[TagRow], list[str], str]:
    """The rows that can be parsed, the problems of the rest, and a description of the columns used."""
    if path.is_dir():
        raise InputProblemsError([f"{path}: not a table of tags, or a COCO, VOC or YOLO dataset"])
    if path.suffix.lower() in WORKBOOKS:
        raise InputProblemsError([f"{path}: workbooks are not read. Save the sheet as 'CSV UTF-8'."])
    table = read_table(path, image_index, options.image_column)
    parse_row, description = _select_row_parser(table, options)
    tagged, problems, group_column = [], [], find_group_column(table, options)
    for row in table.rows:
        source = f"{path}, row {row.number}"
        try:
            if not (name := row.join_path(table.image_columns)):
                raise ValueError("the image's name is missing")
            if any(UNCLOSED_QUOTE_ROW.search(cell) for cell in row.cells):
                raise ValueError("a quotation mark is never closed, so the cell runs on into the next rows")
            group = "" if group_column is None else row.get_cell(group_column)
            tagged.append(TagRow(source, name, parse_row(row), group))
        except ValueError as error:
            problems.append(f"{source}: {error}")
    if {label for row in tagged for label in row.labels or ()} == {"0", "1"} and options.tag_separator is None:
        problems.append(f"{path}: the tags are just 0 and 1. Name the column after the class, or put names in it.")
    return tagged, problems, f"{path.name}: images in {table.format_titles(table.image_columns)}; {description}"


def find_group_column(table: Table, options: TagOptions) -> int | None:
    if options.group_column is None:
        return next(iter(table.match_columns(GROUP_HEADER)), None)
    return None if options.group_column == "none" else table.find_column(options.group_column, "--group-column")


def _select_row_parser(table: Table, options: TagOptions) -> tuple[RowParser, str]:
    """How to get a row's classes: from columns that list tags, or from a column for each class."""
    if options.tag_column:
        titles = [options.tag_column] if options.tag_column in table.header else options.tag_column.split(",")
        columns = [table.find_column(title, "--tag-column") for title in titles]
        is_one_hot = all(
            _is_class_column(table, column) and not TAG_HEADER.fullmatch(normalize_header(table.header[column]))
            for column in columns
        )
    else:
        columns = _find_tag_columns(table)
        if is_one_hot := not columns:
            columns = _find_class_columns(table, options)
    if is_one_hot:
        parse_row: RowParser = partial(_parse_one_hot, table, columns, options)
        description = f"a column for each class: {table.format_titles(columns)}"
    else:
        _check_taxonomy(table, columns, options)
        parse_row = partial(_parse_tag_lists, table, columns, options)
        description = f"tags in {table.format_titles(columns)}"
        if (confidence_column := find_confidence_column(table, parse_row, options)) is not None:
            parse_row = partial(apply_confidence, parse_row, confidence_column, options.min_confidence)
            description += f"; confidences in {table.format_titles([confidence_column])}"
            columns = [*columns, confidence_column]
    if (group_column := find_group_column(table, options)) is not None:
        description += f"; groups in {table.format_titles([group_column])}"
    used = {*table.image_columns, *columns, group_column}
    unused = [f"'{title}'" for column, title in enumerate(table.header) if title and column not in used]
    return parse_row, description + (f"; not used: {format_examples(unused)}" if unused else "")


def _find_tag_columns(table: Table) -> list[int]:
    """One column, or a numbered series such as `tag 1` and `tag 2`. Empty if no title suggests tags."""
    if not (columns := table.match_columns(TAG_HEADER)):
        return []
    distinct: dict[tuple[str, ...], int] = {}
    for column in sorted(columns + table.match_columns(TAXON_HEADER)):
        if any(cells := tuple(row.get_cell(column) for row in table.rows)):
            distinct.setdefault(cells, column)
    filled = list(distinct.values())
    if len({re.sub(r"s?\d*$", "", normalize_header(table.header[column]), count=1) for column in filled}) > 1:
        raise InputProblemsError(
            [
                f"{table.path}: the columns {table.format_titles(filled)} could each be the tags. "
                "Choose with --tag-column."
            ]
        )
    # Empty and repeated columns add no tag, and the last column of a series may be one of them.
    return sorted({*columns, *filled}) if len(filled) > 1 else filled or columns


def _parse_tag_lists(table: Table, columns: list[int], options: TagOptions, row: Row) -> frozenset[str] | None:
    # Tags joined by the table's own delimiter, without quotes, run on beyond the header.
    width = len(table.header)
    if len(row.cells) > width and max(columns) != width - 1:
        raise ValueError("more cells than the header has. Put quotation marks around a cell that holds several tags.")
    cells = [*map(row.get_cell, columns), *row.cells[width:]]
    return interpret_tags([tag for cell in cells for tag in parse_tag_cell(cell, options.tag_separator)], options)


def _check_taxonomy(table: Table, columns: list[int], options: TagOptions) -> None:
    if options.tag_separator:
        return
    cells = {row.get_cell(column) for row in table.rows for column in columns}
    paths = {cell: tuple(filter(None, re.split(r"\s*[;|]\s*", cell))) for cell in sorted(cells)}
    paths = {cell: tags for cell, tags in paths.items() if tags and not is_negative_tag(tags[-1], options)}
    paths = {cell: tags for cell, tags in paths.items() if not is_untagged_tag(tags[-1], options)}
    if is_taxonomy(set(paths.values())):
        raise InputProblemsError(
            [
                f"{table.path}: cells such as '{next(iter(paths))}' could be several tags or the ranks of one taxon. "
                "Pass --tag-separator with the separator, or with 'none' to take each cell as one class."
            ]
        )


def _is_class_column(table: Table, column: int) -> bool:
    """Whether the column mostly holds booleans, or holds counts or probabilities."""
    marks = [normalize_boolean(row.get_cell(column)) for row in table.rows if row.get_cell(column)]
    if 2 * sum(mark in BOOLEAN_VALUES for mark in marks) >= len(marks):
        return True
    numbers = [number for mark in marks if (number := parse_number(mark)) is not None]
    return len(numbers) == len(marks) and min(numbers) >= 0 and (numbers.count(0) > 1 or max(numbers) <= 1)


def _find_class_columns(table: Table, options: TagOptions) -> list[int]:
    non_classes = {*table.image_columns, *table.match_columns(NON_CLASS_HEADER), find_group_column(table, options)}
    non_classes |= {*table.match_columns(EMPTY_FLAG_HEADER)} if options.negative_tags is None else set()
    columns = [
        column
        for column, title in enumerate(table.header)
        if column not in non_classes and not is_negative_tag(title, options) and _is_class_column(table, column)
    ]
    if not any(row.get_cell(column) for column in columns for row in table.rows):
        raise InputProblemsError(
            [
                f"{table.path}: no column of tags among {format_examples(table.header)}. "
                "Pass --tag-column, name the column 'labels', or give each class a 0/1 column."
            ]
        )
    return columns


def _parse_one_hot(table: Table, columns: list[int], options: TagOptions, row: Row) -> frozenset[str] | None:
    labels, is_untagged = set(), False
    for column in columns:
        title, mark = table.header[column], normalize_boolean(row.get_cell(column))
        if options.min_confidence is not None and (number := parse_number(mark)) is not None:
            mark = "1" if number >= options.min_confidence else "0"
        if mark not in BOOLEAN_VALUES:
            raise ValueError(
                f"the column '{title}' holds '{mark}'. Put 1, 0, or ? for not looked at; "
                "or pass --min-confidence for counts and probabilities, or --tag-column to choose the columns."
            )
        # One class in doubt is enough: the image must not become a negative for it.
        is_untagged |= mark == UNTAGGED_MARK
        if mark in TRUE_VALUES:
            labels.add(title)
    return None if is_untagged else interpret_tags(labels, options)
