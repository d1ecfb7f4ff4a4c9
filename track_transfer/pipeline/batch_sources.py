"""Recording the arguments of `tt add` as a source of the run, with a prefix that keeps its names distinct."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from itertools import count
from pathlib import Path

from track_transfer.datasets.names import match_class
from track_transfer.datasets.tag_names import is_negative_tag
from track_transfer.errors import TrackTransferError
from track_transfer.pipeline.run_directory import FRAME_DIRECTORY, RunDirectory
from track_transfer.pipeline.run_inputs import is_same_path, merge_tag_options, update_boxes
from track_transfer.pipeline.run_record import Batch, InputSource, RunRecord


@dataclass(frozen=True)
class BatchRequest:
    """The arguments of `tt add`, with absolute paths."""

    images: Path | None
    tags: Path | None
    videos: Path | None
    boxes: Path | None
    partial_boxes: bool | None
    tag_options: Mapping[str, object]


def register_batch(run: RunDirectory, request: BatchRequest, image_names: Collection[str]) -> None:
    """Append a batch to the record, unless a source has these paths already: files may have been added there."""
    if (origin := request.images or request.videos) is None:
        raise TrackTransferError("A batch needs IMAGES, --videos, or both.")
    same_origin = [source for source in run.record.sources if is_same_path(_get_origin(source), origin)]
    source = next((source for source in same_origin if _has_paths(source, request)), None)
    if source is None:
        if same_origin and request.images is None:
            raise TrackTransferError(
                f"{origin} is already an input of the run, with other tags or boxes. Add the new rows to those, "
                "or put the new videos in a directory of their own."
            )
        source = _create_batch(run, request, origin, same_origin, image_names)
        run.record.batches.append(source)
    source.tag_options = merge_tag_options(source.tag_options, request.tag_options)
    update_boxes(source, request.boxes, request.partial_boxes)


def _get_origin(source: InputSource) -> Path | None:
    return source.videos if source.samples_frames else source.images


def _has_paths(source: InputSource, request: BatchRequest) -> bool:
    pairs = (request.tags, source.tags), (request.videos, source.videos), (request.boxes, source.boxes)
    return all(given is None or is_same_path(given, stored) for given, stored in pairs)


def _create_batch(
    run: RunDirectory, request: BatchRequest, origin: Path, same_origin: list[InputSource], image_names: Collection[str]
) -> Batch:
    record, root = run.record, (run.record.image_root or run.record.images).resolve()
    is_inside = request.images is not None and origin.resolve().is_relative_to(root)
    if is_inside:
        prefix = "/".join(origin.resolve().relative_to(root).parts)
    elif same_origin:
        prefix = same_origin[0].prefix if isinstance(same_origin[0], Batch) else ""
    else:
        used_prefixes = {name.partition("/")[0] for name in (*record.mounts, *image_names)}
        candidates = (origin.resolve().name + (f"-{number}" if number > 1 else "") for number in count(1))
        prefix = next(name for name in candidates if name not in used_prefixes and not (root / name).exists())
    return Batch(
        images=request.images or run.directory.absolute() / f"{FRAME_DIRECTORY}-{prefix}",
        samples_frames=request.images is None,
        tags=request.tags,
        tag_options=record.tag_options.model_copy(update={"class_depth": None, "unlisted_images": None}),
        videos=request.videos,
        prefix=prefix,
        is_mounted=bool(prefix) and not is_inside,
        is_excluded=is_inside and _would_become_class(record, prefix, image_names),
    )


def _would_become_class(record: RunRecord, prefix: str, image_names: Collection[str]) -> bool:
    """Whether the run's first images are tagged by their directories, and `prefix` is none of those."""
    if record.tags or not prefix or any(name.startswith(f"{prefix}/") for name in image_names):
        return False
    parts = prefix.split("/")
    return not any(match_class(part, record.class_names) or is_negative_tag(part, record.tag_options) for part in parts)
