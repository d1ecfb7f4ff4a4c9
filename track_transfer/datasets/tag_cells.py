"""The values in a table's cells: lists of tags, booleans and numbers."""

import ast
import json
import math
import re
from collections.abc import Collection
from contextlib import suppress

from track_transfer.datasets.names import normalize_name
from track_transfer.datasets.tag_names import UNTAGGED_MARK, split_tags

TRUE_VALUES = {"1", "x", "y", "yes", "true", "✓", "✔"}
FALSE_VALUES = {"", "0", "-", "-1", "n", "no", "false"}
BOOLEAN_VALUES = {*TRUE_VALUES, *FALSE_VALUES, UNTAGGED_MARK}
DEFAULT_SEPARATOR = re.compile(r"[;,|\n\t]")
# A list as JSON, Python, NumPy, R or PostgreSQL prints it.
LIST_LITERAL = re.compile(r"\[(.*)\]|\{(.*)\}|c?\((['\"].*)\)", re.DOTALL)
QUOTED_ITEM = re.compile(r"""'([^']*)'|"([^"]*)\"""")
TAG_KEY = re.compile(r"choices|\w*labels?|tags?|class(es)?|name")
MIN_TAXONOMY_DEPTH = 3


def parse_tag_cell(cell: str, separator: str | None) -> list[str]:
    """The tags in `cell`, in order. Raises ValueError for a structure whose tags cannot be identified."""
    if separator != "none" and (literal := LIST_LITERAL.fullmatch(cell)):
        with suppress(json.JSONDecodeError, RecursionError):
            return _extract_tags(json.loads(cell))
        content = literal[literal.lastindex or 0]
        # Not `literal_eval`, which would concatenate the items of NumPy's ['cat' 'dog'].
        if not QUOTED_ITEM.sub("", content).strip(", \n"):
            return [single or double for single, double in QUOTED_ITEM.findall(content)]
        if "{" in cell and ":" in content:
            try:
                mapping = ast.literal_eval(cell)
            except SyntaxError, ValueError, TypeError:
                raise ValueError(f"cannot parse the structure in the cell: {cell[:60]}") from None
            return _extract_tags(mapping)
        cell = QUOTED_ITEM.sub(r"\1\2", content)
    return split_tags(cell, separator) if separator else DEFAULT_SEPARATOR.split(cell)


def is_taxonomy(tag_lists: Collection[tuple[str, ...]]) -> bool:
    """Whether these distinct lists of tags look like paths in one tree, such as `mammalia;canidae;red fox`."""
    if len(tag_lists) < 2 or any(len(tags) < MIN_TAXONOMY_DEPTH for tags in tag_lists):
        return False
    edges = {edge for tags in tag_lists for edge in zip(("", *tags), tags, strict=False)}
    has_unique_parents = len(edges) == len({child for _, child in edges})
    return has_unique_parents and len(edges) < sum(map(len, tag_lists))


def parse_number(cell: str) -> float | None:
    """The finite number in `cell`, with either decimal mark. A percentage is returned as a fraction."""
    try:
        number = float(cell.removesuffix("%").replace(",", ".").replace("\u2212", "-"))
    except ValueError:
        return None
    return number / (100 if cell.endswith("%") else 1) if math.isfinite(number) else None


def normalize_boolean(cell: str) -> str:
    """`cell` in the spelling of `BOOLEAN_VALUES`, however its number was formatted."""
    return normalize_name(cell) if (number := parse_number(cell)) is None else f"{number:g}"


def _extract_tags(value: object) -> list[str]:
    if isinstance(value, list | tuple):
        return [tag for item in value for tag in _extract_tags(item)]
    if isinstance(value, dict):
        keys = [key for key in value if TAG_KEY.fullmatch(str(key).lower())]
        if value and (len(keys) != 1 or {"score", "confidence"} & value.keys()):
            raise ValueError(f"cannot tell which tags apply in a cell with the keys {list(value)}. List only the tags.")
        return _extract_tags([value[key] for key in keys])
    return [] if value is None else [str(value)]
