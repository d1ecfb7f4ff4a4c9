"""Tags as time intervals in videos: a table of `video, start, end, class`."""

import math
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

from track_transfer.datasets.frame_sampling import read_extent
from track_transfer.datasets.names import NameIndex, format_suggestion
from track_transfer.datasets.table_layout import MissingHeaderError, Row, Table, normalize_header, read_table
from track_transfer.datasets.tag_cells import parse_tag_cell
from track_transfer.datasets.tag_csv import TAG_HEADER, WORKBOOKS, find_group_column
from track_transfer.datasets.tag_names import find_ambiguous_classes, interpret_tags
from track_transfer.datasets.tag_options import TagOptions
from track_transfer.datasets.tags import canonicalize_labels
from track_transfer.datasets.videos import Video
from track_transfer.errors import InputProblemsError, UnreadableFileError

VIDEO_TITLES = ("video", "video name", "video file", "video id", "clip", "file", "file name", "path", "name")
_UNIT = r"(time|frame|frames|s|sec|secs|seconds?|ms|milliseconds?)*"
START_HEADER = re.compile(rf"{_UNIT}(start|begin|from|first|onset){_UNIT}")
END_HEADER = re.compile(rf"{_UNIT}(end|stop|to|last|offset){_UNIT}")
CLOCK_TIME = re.compile(r"(?:(\d+):)?(\d+):([0-5]\d(?:[.,]\d+)?)")
NUMBER = re.compile(r"\d+([.,]\d+)?([eE][+-]?\d{1,2})?")
# An interval may end this far past its video's end: people round up.
MAX_OVERRUN_RATIO, MAX_OVERRUN = 1.1, 2


@dataclass(frozen=True)
class Interval:
    """From `start` to before `end`. `labels` is None for a span that nobody has looked at."""

    start: float
    end: float
    labels: frozenset[str] | None


@dataclass(frozen=True)
class VideoTags:
    """A video's intervals, in seconds or `in_frames`. `gap_labels` apply outside them."""

    video: Video
    intervals: list[Interval] = field(default_factory=list)
    gap_labels: frozenset[str] | None = None
    in_frames: bool = False
    group: str = ""

    def get_labels(self, position: float) -> frozenset[str] | None:
        covering = [interval.labels for interval in self.intervals if interval.start <= position < interval.end]
        if None in covering:
            return None
        return frozenset[str]().union(*filter(None, covering)) if covering else self.gap_labels


def read_interval_tags(path: Path, videos: Sequence[Video], options: TagOptions) -> tuple[list[VideoTags], str]:
    """The tags of each of `videos`, and a description of the table. A video with no row is untagged."""
    index = NameIndex(video.name for video in videos)
    table = _read_table(path, index, options)
    start_column, end_column = (_find_column(table, *pair) for pair in [(START_HEADER, "start"), (END_HEADER, "end")])
    tag_column = (
        table.find_column(options.tag_column, "--tag-column")
        if options.tag_column
        else _find_column(table, TAG_HEADER, "class")
    )
    unit, group_column = options.time_unit or _infer_unit(table.header[start_column]), find_group_column(table, options)
    gap_labels = None if options.gaps == "unknown" else frozenset[str]()
    tagged, problems = {video.name: VideoTags(video) for video in videos}, []
    for row in table.rows:
        try:
            name = _find_video(row, table, index, list(tagged))
            start, end = _parse_span(row.get_cell(start_column), row.get_cell(end_column), unit)
            cells = [row.get_cell(tag_column), *row.cells[len(table.header) :]]
            tags = [tag for cell in cells for tag in parse_tag_cell(cell, options.tag_separator)]
            tagged[name].intervals.append(Interval(start, end, interpret_tags(tags, options)))
            group, earlier_group = "" if group_column is None else row.get_cell(group_column), tagged[name].group
            if group and earlier_group and group != earlier_group:
                raise ValueError(f"'{name}' is in the groups '{earlier_group}' and '{group}'; a video has one")
            tagged[name] = VideoTags(
                tagged[name].video, tagged[name].intervals, gap_labels, unit == "frames", group or earlier_group
            )
        except ValueError as error:
            problems.append(f"{path}, row {row.number}: {error}")
    spelling = canonicalize_labels(
        label for video_tags in tagged.values() for interval in video_tags.intervals for label in interval.labels or ()
    )
    problems += [f"{path}: {problem}" for problem in find_ambiguous_classes(set(spelling.values()), options)]
    problems += [f"{path}: {problem}" for video_tags in tagged.values() if (problem := _check_extent(video_tags, unit))]
    if problems:
        raise InputProblemsError(problems)
    for video_tags in tagged.values():
        video_tags.intervals[:] = [
            replace(interval, labels=interval.labels and frozenset(spelling[label] for label in interval.labels))
            for interval in video_tags.intervals
        ]
    gaps = "unknown" if gap_labels is None else "negatives"
    return list(tagged.values()), f"{path.name}: {len(table.rows)} intervals in {unit}; the gaps are {gaps}"


def _read_table(path: Path, index: NameIndex, options: TagOptions) -> Table:
    if not path.is_file() or path.suffix.lower() in WORKBOOKS:
        raise InputProblemsError([f"{path}: not a CSV file with the columns video, start, end and class"])
    for title in [options.image_column] if options.image_column else VIDEO_TITLES:
        with suppress(MissingHeaderError):
            table = read_table(path, index, title)
            if table.match_columns(START_HEADER):  # Or else it took a row whose class is `clip` for the header.
                return table
    raise InputProblemsError(
        [f"{path}: without IMAGES, the tags are intervals, under the header 'video,start,end,class'."]
    )


def _find_column(table: Table, pattern: re.Pattern[str], title: str) -> int:
    if len(columns := table.match_columns(pattern)) != 1:
        titles = table.format_titles(columns) or f"none among {', '.join(table.header)}"
        raise InputProblemsError([f"{table.path}: exactly one column must be the '{title}'; found {titles}."])
    return columns[0]


def _infer_unit(title: str) -> str:
    key = normalize_header(title)
    return "frames" if "frame" in key else "milliseconds" if re.search("ms$|milli", key) else "seconds"


def _find_video(row: Row, table: Table, index: NameIndex, names: list[str]) -> str:
    match index.resolve_path(typed := row.join_path(table.image_columns)):
        case [name]:
            return name
        case [first, second, *_]:
            raise ValueError(f"'{typed}' could be '{first}' or '{second}'. Give its whole path.")
    raise ValueError(f"there is no video '{typed}'.{format_suggestion(typed, names)}")


def _parse_span(start_cell: str, end_cell: str, unit: str) -> tuple[float, float]:
    """Two empty cells are the whole video. An end in frames includes that frame."""
    if not start_cell and not end_cell:
        return 0, math.inf
    start, end = _parse_time(start_cell, unit), _parse_time(end_cell, unit) + (unit == "frames")
    if end <= start:
        raise ValueError(f"the end ({end_cell}) must be after the start ({start_cell})")
    return start, end


def _parse_time(cell: str, unit: str) -> float:
    if unit == "seconds" and (clock := CLOCK_TIME.fullmatch(cell)):
        return 3600 * int(clock[1] or 0) + 60 * int(clock[2]) + float(clock[3].replace(",", "."))
    if not NUMBER.fullmatch(cell):
        raise ValueError(f"'{cell}' is not a number of {unit}" + ", mm:ss or h:mm:ss" * (unit == "seconds"))
    number = float(cell.replace(",", "."))
    # 1,500 frames or milliseconds could only be digit grouping, which would be misread as 1.5.
    if re.search(r",\d{3}$" if unit == "seconds" else r"[.,]\d{3}$", cell) and not cell.startswith("0"):
        raise ValueError(f"'{cell}' could be a decimal or thousands. Use a point for decimals, and no digit grouping.")
    return number / 1000 if unit == "milliseconds" else number


def _check_extent(tags: VideoTags, unit: str) -> str | None:
    """Times past a video's end usually mean the wrong unit."""
    if ends := [interval.end for interval in tags.intervals if interval.end < math.inf]:
        with suppress(UnreadableFileError):  # It is reported when it is decoded.
            length = (read_extent(tags.video) or (math.inf, math.inf))[0 if tags.in_frames else 1]
            if max(ends) > MAX_OVERRUN_RATIO * length + MAX_OVERRUN:
                return (
                    f"an interval of {tags.video.name} ends at {max(ends):g}, but the video has {length:g} "
                    f"{'frames' if tags.in_frames else 'seconds'}. If the times are not in {unit}, pass --time-unit."
                )
    return None
