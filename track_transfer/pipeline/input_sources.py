"""Reading a run's inputs: those of its first command and of each added batch, as one table."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from track_transfer.datasets.class_list import is_class_list, read_untagged_table
from track_transfer.datasets.coco import AnnotationSet
from track_transfer.datasets.image_sources import add_boxes, read_image_tags
from track_transfer.datasets.names import match_class
from track_transfer.datasets.tags import TagTable, select_classes
from track_transfer.datasets.video_discovery import find_videos
from track_transfer.datasets.video_frames import list_clips, read_frame_table, read_video_tags, write_frames
from track_transfer.datasets.videos import Video
from track_transfer.errors import InputProblemsError
from track_transfer.pipeline.run_record import Batch, InputSource, RunRecord
from track_transfer.pipeline.stored_settings import NAMED_WEIGHTS
from track_transfer.utils.files import hash_file
from track_transfer.utils.fingerprints import add_dependency


@dataclass(frozen=True)
class GivenBoxes:
    """The boxes of one file. With `is_partial`, the images that it lists may show further objects."""

    boxes: AnnotationSet
    is_partial: bool


@dataclass(frozen=True)
class RunInputs:
    """A record, and the tags, videos and boxes at its paths."""

    record: RunRecord
    tags: TagTable
    videos: list[Video]
    boxes: list[GivenBoxes]


def read_inputs(record: RunRecord) -> RunInputs:
    """Samples frames where they are out of date. Reports the problems of the tags and of the videos together."""
    _add_input_dependencies(record)
    for source in record.sources:
        if source.samples_frames and source.videos:
            tagged, description = read_video_tags(source.videos, source.tags, source.tag_options)
            write_frames(source.images, tagged, description, source.tag_options.fps)
    tags, boxes, videos, problems = None, list[GivenBoxes](), [], []
    try:
        tags, boxes = read_run_images(record)
    except InputProblemsError as error:
        problems += error.problems
    try:
        videos = find_run_videos(record, tags)
    except InputProblemsError as error:
        problems += error.problems
    if problems or tags is None:
        raise InputProblemsError(problems)
    for source in record.sources:
        source.tags_digest = hash_tags_file(source)
    known = [match_class(name, tags.classes) or name for name in record.class_names]
    record.class_names = list(dict.fromkeys([*known, *tags.classes]))
    return RunInputs(record, tags, videos, boxes)


def read_run_images(record: RunRecord) -> tuple[TagTable, list[GivenBoxes]]:
    """The classes keep the order of `record.class_names`, and new ones follow. Sets each source's `image_root`."""
    selected_classes, given_boxes = record.config.data.classes, []
    nested = [(record.image_root or record.images) / batch.prefix for batch in record.batches if batch.is_excluded]
    table = _read_table(record, selected_classes, (), nested)
    if record.boxes:
        table, boxes = add_boxes(table, record.boxes, record.partial_boxes, selected_classes)
        given_boxes.append(GivenBoxes(boxes, record.partial_boxes))
    if not table.classes and not is_class_list(record.tags):
        raise InputProblemsError(
            [f"{record.videos}: no class. Put the videos in a directory for each, or pass --tags or --boxes."]
        )
    for batch in record.batches:
        batch_table = _adopt_classes(_read_table(batch, (), table.classes, ()), table, not selected_classes)
        if batch.boxes:
            _, boxes = add_boxes(batch_table, batch.boxes, batch.partial_boxes, ())
            images = tuple(replace(image, name=_add_prefix(batch, image.name)) for image in boxes.images)
            given_boxes.append(GivenBoxes(replace(boxes, images=images), batch.partial_boxes))
        table = _append_batch(table, batch_table, batch)
    known = filter(None, (match_class(name, table.classes) for name in record.class_names))
    return replace(table, classes=tuple(dict.fromkeys([*known, *table.classes])), mounts=record.mounts), given_boxes


def find_run_videos(record: RunRecord, table: TagTable | None) -> list[Video]:
    """The videos to track. Without `table`, their directories are not checked against the classes."""
    videos: dict[tuple[Path, tuple[str, ...]], Video] = {}
    for source_index, source in enumerate(record.sources):
        if source.videos is None:
            continue
        if source.samples_frames:
            source_videos = _list_tagged_videos(source, source.videos)
            if table:
                source_videos = [
                    replace(video, class_name=match_class(video.class_name or "", table.classes))
                    for video in source_videos
                ]
                source_videos = [video for video in source_videos if video.class_name]
        else:
            source_videos = find_videos(source.videos, *((table.classes, table.other_classes) if table else (None, ())))
        for video in source_videos:  # A batch may name the run's own directory of videos.
            name = f"batch-{source_index}/{video.name}" if source_index else video.name
            videos.setdefault((video.path, video.frame_names), replace(video, name=name))
    return list(videos.values())


def hash_tags_file(source: InputSource) -> str | None:
    return hash_file(source.tags) if source.tags and source.tags.is_file() else None


def _add_input_dependencies(record: RunRecord) -> None:
    paths = [record.tracks, record.proposals]
    for source in record.sources:
        paths += [None if source.samples_frames else source.images, source.tags, source.boxes, source.videos]
    if (weights := record.config.features.weights) not in NAMED_WEIGHTS:
        paths.append(Path(weights))
    for path in filter(None, paths):
        add_dependency(path)


def _read_table(
    source: InputSource, selected_classes: Sequence[str], known_classes: Sequence[str], excluded: Sequence[Path]
) -> TagTable:
    if source.tags and is_class_list(source.tags):
        table = read_untagged_table(source.images, source.tags, excluded)
    elif not source.samples_frames:
        table = read_image_tags(
            source.images, source.tags, source.boxes, source.tag_options, selected_classes, known_classes, excluded
        )
    elif (table := read_frame_table(source.images)).classes and selected_classes:
        problems: list[str] = []
        kept = select_classes(list(table.classes), selected_classes, problems)
        if problems:
            raise InputProblemsError(problems)
        selection = TagTable(table.root, tuple(sorted(kept)), ())
        table = _adopt_classes(table, selection, allows_new=False)
    source.image_root = table.root
    return table


def _adopt_classes(table: TagTable, earlier: TagTable, allows_new: bool) -> TagTable:
    """`table` with the classes of `earlier`, in their spelling, followed by its new ones if `allows_new`."""
    spelling = {name: match_class(name, earlier.classes) or name for name in table.classes}
    new_classes = [name for name in dict.fromkeys(spelling.values()) if name not in earlier.classes]
    classes = (*earlier.classes, *(new_classes if allows_new else ()))
    images = (
        replace(image, labels=image.labels and frozenset(map(spelling.__getitem__, image.labels)).intersection(classes))
        for image in table.images
    )
    other_classes = (*earlier.other_classes, *(() if allows_new else new_classes))
    return replace(table, classes=classes, other_classes=other_classes, images=tuple(images))


def _append_batch(table: TagTable, batch_table: TagTable, batch: Batch) -> TagTable:
    """An image that both list takes the batch's tags, if it has any there."""
    images, skipped = {image.name: image for image in table.images}, dict(table.skipped)
    for image in batch_table.images:
        if (name := _add_prefix(batch, image.name)) not in images or image.labels is not None:
            images[name] = replace(image, name=name)
    for cause, names in batch_table.skipped.items():
        skipped[cause] = [*skipped.get(cause, ()), *(_add_prefix(batch, name) for name in names)]
    return replace(
        table,
        classes=batch_table.classes,
        other_classes=batch_table.other_classes,
        images=tuple(images.values()),
        description=f"{table.description}\nTags of {batch.prefix or 'a batch'}: {batch_table.description}",
        skipped=skipped,
    )


def _list_tagged_videos(source: InputSource, videos: Path) -> list[Video]:
    """For a source whose images are frames: the segments cut from its intervals, or its videos in class directories."""
    if source.tags:
        return list_clips(source.images)
    tagged, _ = read_video_tags(videos, None, source.tag_options)
    return [replace(tags.video, class_name=min(tags.gap_labels)) for tags in tagged if tags.gap_labels]


def _add_prefix(batch: Batch, name: str) -> str:
    return f"{batch.prefix}/{name}" if batch.prefix else name
