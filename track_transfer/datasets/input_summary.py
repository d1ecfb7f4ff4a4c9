"""A summary of the parsed inputs, printed before the long work so that a misread shows at once."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path

from track_transfer.datasets.images import read_image_size
from track_transfer.datasets.names import format_examples
from track_transfer.datasets.tags import TagTable
from track_transfer.datasets.videos import Video, read_frames
from track_transfer.errors import UnreadableFileError


def format_input_summary(tag_table: TagTable | None, videos: Sequence[Video]) -> tuple[str, list[str]]:
    """The counts of the readable inputs, and a line for each cause of skipped ones, as plain text.

    Reads each image's header and each video's first frame.
    """
    skipped = defaultdict[str, list[str]](list)
    image_labels = []
    if tag_table:
        skipped.update({cause: list(names) for cause, names in tag_table.skipped.items()})
        for image in tag_table.images:
            try:
                read_image_size(tag_table.get_path(image.name))
                image_labels.append(image.labels)
            except UnreadableFileError as error:
                skipped[_get_cause(error, tag_table.get_path(image.name))].append(image.name)
    video_counts = Counter[str | None]()
    for video in videos:
        try:
            next(read_frames(video))
            video_counts[video.class_name] += 1
        except UnreadableFileError as error:
            skipped[_get_cause(error, video.path)].append(video.name)

    lines = []
    if tag_table:
        image_counts = Counter(label for labels in image_labels for label in labels or ())
        lines += [f"Tags: {tag_table.description}"] if tag_table.description else []
        lines.append(f"Classes: {len(tag_table.classes)}")
        for name in tag_table.classes:
            video_text = f", {_format_count(video_counts[name], 'video')}" if videos else ""
            lines.append(f"  {name}: {_format_count(image_counts[name], 'image')}{video_text}")
        if tag_table.other_classes:
            lines.append(f"Classes not selected: {', '.join(tag_table.other_classes)}")
        lines.append(f"Negatives: {_format_count(image_labels.count(frozenset()), 'image')}")
        lines.append(f"Untagged: {_format_count(image_labels.count(None), 'image')}")
    if videos:
        lines.append(f"Videos: {video_counts.total()}")
    return "\n".join(lines), [
        f"Skipped {_format_count(len(names), 'file')} ({cause}): {format_examples(names)}"
        for cause, names in skipped.items()
    ]


def _get_cause(error: UnreadableFileError, path: Path) -> str:
    return str(error).removeprefix(f"{path}: ")


def _format_count(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"
