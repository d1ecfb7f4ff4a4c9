"""Combining a command's arguments with those that the run has stored."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from os import PathLike
from pathlib import Path

from pydantic import ValidationError

from track_transfer.config import Overrides
from track_transfer.datasets.images import IMAGE_SUFFIXES
from track_transfer.datasets.names import has_suffix, list_files
from track_transfer.datasets.tag_options import TagOptions
from track_transfer.datasets.video_discovery import VIDEO_SUFFIXES, find_videos
from track_transfer.errors import InputProblemsError, TrackTransferError
from track_transfer.labeling.decisions import Corrections, hash_videos
from track_transfer.pipeline.custom_sources import CustomSource, get_source_keys
from track_transfer.pipeline.image_list import read_image_list
from track_transfer.pipeline.input_sources import RunInputs, read_inputs
from track_transfer.pipeline.run_directory import (
    FRAME_DIRECTORY,
    GIVEN_BOXES_FILE,
    IMAGE_LIST_FILE,
    OUTPUT_STAGES,
    make_unfinished_record,
)
from track_transfer.pipeline.run_record import (
    RECORD_FILE,
    STAGES,
    InputSource,
    RunRecord,
    Stage,
    StageRecord,
    read_run_record,
)
from track_transfer.pipeline.stored_settings import Recipe, StoredSettings
from track_transfer.utils.extras import require_extra
from track_transfer.utils.files import back_up_file, hash_file
from track_transfer.utils.versioned_json import DamagedFileError

AnyPath = str | PathLike[str]


@dataclass(frozen=True)
class CustomInputs:
    """The user's own tracks, proposals and label sources. None keeps what the run has stored."""

    tracks: AnyPath | None = None
    proposals: AnyPath | None = None
    sources: Sequence[CustomSource] | None = None


@dataclass(frozen=True)
class RunRequest:
    """The arguments of `tt run` and `tt mine`. None keeps what an existing run has stored, unless `replace` is set."""

    images: AnyPath | None
    tags: AnyPath | None = None
    videos: AnyPath | None = None
    recipe: Recipe | None = None
    settings: Overrides = ()
    cache: AnyPath | None = None
    replace: bool = False
    tag_options: Mapping[str, object] = field(default_factory=dict)
    boxes: AnyPath | None = None
    partial_boxes: bool | None = None
    custom: CustomInputs = field(default_factory=CustomInputs)


def resolve_request(directory: Path, request: RunRequest) -> RunInputs:
    """The inputs that the run in `directory` gets. If its images are frames of videos, this writes them."""
    record, previous = resolve_record(directory, request)
    if previous and not request.replace:
        reject_dropped_videos(directory, previous, record)  # First, since sampling deletes their frames.
    inputs = read_inputs(record)
    if previous and not request.replace:
        _reject_dropped_images(directory, previous, inputs)
        reject_dropped_boxes(directory, previous, inputs)
    return inputs


def resolve_record(directory: Path, request: RunRequest) -> tuple[RunRecord, RunRecord | None]:
    """The new record and the stored one. The stages' records are kept, so stages that still apply are too."""
    stages: dict[Stage, StageRecord] = {}
    try:
        previous = read_run_record(directory) if (directory / RECORD_FILE).exists() else None
    except DamagedFileError:
        if not request.replace:
            raise
        back_up_file(directory / RECORD_FILE, "damaged")
        previous, stages = None, {stage: make_unfinished_record(stage, {}) for stage in STAGES}
    images, videos = separate_videos(request.images, request.videos)
    if previous and not request.replace:
        record = previous.model_copy(deep=True)
        if images and not is_same_path(previous.images, images):
            record.images, record.samples_frames = images, False
            record.tags = None if previous.images.exists() else previous.tags
    elif images or videos:
        frames = directory.absolute() / FRAME_DIRECTORY
        record = RunRecord(images=images or frames, samples_frames=images is None, stages=stages)
        if previous:
            record.stages, record.cache, record.tile_estimate = previous.stages, previous.cache, previous.tile_estimate
    else:
        raise TrackTransferError("A new run needs IMAGES, --videos, or both.")
    record.tags = to_absolute_path(request.tags) or record.tags
    record.tag_options = merge_tag_options(record.tag_options, request.tag_options)
    update_record(record, videos, request.recipe, request.settings, request.cache)
    update_boxes(record, request.boxes, request.partial_boxes)
    update_custom_inputs(directory, record, request.custom)
    if previous:
        given = {"tags": request.tags, "videos": videos, "boxes": request.boxes}
        require_inputs_present(directory, record, *(name for name, path in given.items() if path is None))
    return record, previous


def separate_videos(images: AnyPath | None, videos: AnyPath | None) -> tuple[Path | None, Path | None]:
    """Absolute paths. `images` that are a video, or a directory with videos and no images, are the videos."""
    if images is not None and videos is None and (path := Path(images)).exists():
        names = list_files(path, IMAGE_SUFFIXES | VIDEO_SUFFIXES) if path.is_dir() else [path.name]
        if names and all(has_suffix(name, VIDEO_SUFFIXES - IMAGE_SUFFIXES) for name in names):
            images, videos = None, images
    return to_absolute_path(images), to_absolute_path(videos)


def update_record(
    record: RunRecord, videos: AnyPath | None, recipe: Recipe | None, settings: Overrides, cache: AnyPath | None
) -> None:
    """A `recipe` replaces the stored settings, and `settings` are applied on top."""
    record.settings = (StoredSettings.from_recipe(recipe) if recipe else record.settings).with_overrides(settings)
    record.videos, record.cache = to_absolute_path(videos) or record.videos, to_absolute_path(cache) or record.cache
    if record.config.proposals.method == "selectivesearch_package":
        require_extra("selectivesearch", "proposals.method=selectivesearch_package")


def update_boxes(record: InputSource, boxes: AnyPath | None, is_partial: bool | None) -> None:
    """`is_partial` describes one file, so another file does not inherit it."""
    if boxes is not None and not is_same_path(record.boxes, Path(boxes)):
        record.boxes, record.partial_boxes = Path(boxes).absolute(), False
    if is_partial is not None:
        record.partial_boxes = is_partial


def update_custom_inputs(directory: Path, record: RunRecord, custom: CustomInputs) -> None:
    record.tracks = to_absolute_path(custom.tracks) or record.tracks
    record.proposals = to_absolute_path(custom.proposals) or record.proposals
    for option, path in {"--tracks": record.tracks, "--proposals": record.proposals}.items():
        if path and not path.exists():
            raise InputProblemsError([f"{path}: no such file. Give its path with {option}."])
        if any(is_same_path(path, directory / name) for name in OUTPUT_STAGES):
            raise InputProblemsError([f"{path}: the run overwrites this file. Pass a copy of it to {option}."])
    if custom.sources is not None:
        record.source_keys = get_source_keys(custom.sources)


def require_inputs_present(directory: Path, record: RunRecord, *fields: str) -> None:
    """Raise an error that says how to relocate them, if the stored paths in these `fields` no longer exist."""
    if missing := [f"{name} ({path})" for name in fields if (path := getattr(record, name)) and not path.exists()]:
        raise TrackTransferError(
            f"The run's {' and '.join(missing)} no longer exist. If they have moved, give the new paths with "
            f"`tt run IMAGES --tags FILE --videos VIDEOS --out {directory}` (and --boxes), or edit them in "
            f"{directory / RECORD_FILE}."
        )


def reject_inputs_in_output(output_directory: Path, input_paths: Iterable[Path]) -> None:
    """Raise an error if a command that replaces the contents of `output_directory` could delete one of the inputs."""
    resolved_directory = output_directory.resolve()
    for path in input_paths:
        if path.resolve().is_relative_to(resolved_directory):
            raise TrackTransferError(f"{output_directory} holds the input {path}. Choose another --out.")


def to_absolute_path(path: AnyPath | None) -> Path | None:
    return None if path is None else Path(path).absolute()


def merge_tag_options(stored: TagOptions, requested: Mapping[str, object]) -> TagOptions:
    try:
        given = {name: value for name, value in requested.items() if value is not None}
        return TagOptions.model_validate(stored.model_dump() | given)
    except ValidationError as error:
        problems = [f"{problem['loc'][0]}: {problem['msg']}; got {problem['input']!r}." for problem in error.errors()]
        raise InputProblemsError(problems) from None


def _reject_dropped_images(directory: Path, previous: RunRecord, inputs: RunInputs) -> None:
    """Files are compared by content. Removing one from the run's own directories or table is a deliberate change."""
    record = inputs.record
    has_same_tags = record.samples_frames or is_same_path(previous.tags, record.tags)
    if not (is_same_path(previous.images, record.images) and has_same_tags) and (directory / IMAGE_LIST_FILE).is_file():
        paths = {inputs.tags.get_path(image.name): image.labels is not None for image in inputs.tags.images}
        current = {(hash_file(path), is_tagged) for path, is_tagged in paths.items() if path.is_file()}
        dropped = [
            image.name
            for image in read_image_list(directory, previous.images)
            if not current & {(image.digest, True), (image.digest, not image.is_untagged)}  # Tags must stay too.
        ]
        _reject_dropped(directory, "images", dropped)


def reject_dropped_videos(directory: Path, previous: RunRecord, record: RunRecord) -> None:
    if (
        previous.videos
        and record.videos
        and previous.videos.exists()
        and not is_same_path(previous.videos, record.videos)
    ):
        digests = set(hash_videos(find_videos(record.videos)).values())
        earlier = hash_videos(find_videos(previous.videos))
        _reject_dropped(directory, "videos", [name for name, digest in earlier.items() if digest not in digests])


def reject_dropped_boxes(directory: Path, previous: RunRecord, inputs: RunInputs) -> None:
    """A new `--boxes` file replaces the earlier one, so it must list the same images. Editing a file is deliberate."""
    if previous.boxes is None or is_same_path(previous.boxes, inputs.record.boxes):
        return
    listed = {image.name for source in inputs.boxes for image in source.boxes.images}
    unlisted = {image.name for image in inputs.tags.images} - listed
    if dropped := sorted(unlisted.intersection(Corrections.read(directory / GIVEN_BOXES_FILE).photos)):
        raise TrackTransferError(
            f"{inputs.record.boxes} lacks {len(dropped)} of the images that {previous.boxes.name} lists, such as "
            f"{dropped[0]}. Add it to the earlier boxes with `tt review {directory} --corrections FILE`, put all "
            "boxes in one file, or pass --replace to `tt run` to drop the earlier inputs and settings."
        )


def _reject_dropped(directory: Path, kind: str, names: list[str]) -> None:
    if names:
        raise TrackTransferError(
            f"These inputs lack {len(names)} of the run's {kind}, such as {names[0]}. Add new files with `tt add`, "
            f"choose another --out than {directory}, or pass --replace to drop the earlier inputs and settings."
        )


def is_same_path(first: Path | None, second: Path | None) -> bool:
    return (first and first.resolve()) == (second and second.resolve())
