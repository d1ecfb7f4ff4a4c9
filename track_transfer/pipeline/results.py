"""A run's boxes on disk: writing them with a user's corrections in place, and reading them back without a backbone."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from track_transfer.datasets.coco import AnnotationSet, read_coco, write_coco
from track_transfer.datasets.images import find_images
from track_transfer.datasets.tags import TagTable, resolve_image_path
from track_transfer.datasets.videos import Video
from track_transfer.errors import InputProblemsError, TrackTransferError
from track_transfer.features.image_collection import ImageRecord
from track_transfer.labeling.corrections import ReviewStatuses, apply_corrections
from track_transfer.labeling.decisions import Corrections, hash_videos
from track_transfer.pipeline.given_boxes import update_given_boxes
from track_transfer.pipeline.image_catalog import read_catalog, update_catalog
from track_transfer.pipeline.image_list import get_tag_names, locate_images, read_image_list
from track_transfer.pipeline.input_sources import GivenBoxes, find_run_videos, hash_tags_file, read_run_images
from track_transfer.pipeline.run_directory import (
    CATALOG_FILE,
    PSEUDO_GT_FILE,
    REFINED_GT_FILE,
    STAGE_VERSIONS,
    RunDirectory,
    get_uncorrected_path,
)
from track_transfer.pipeline.run_inputs import require_inputs_present
from track_transfer.pipeline.run_record import InputSource, RunRecord, Stage
from track_transfer.structures.summary import Summary
from track_transfer.utils.skipped_inputs import skip_logger

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class RunResults:
    """The newest boxes of a run, before corrections, under the images' current names.

    `changed` names the images that were deleted, edited or retagged since. `videos` are those still on disk.
    """

    stage: Stage
    boxes: AnnotationSet
    root: Path
    images: list[ImageRecord]
    changed: frozenset[str]
    corrections: Corrections
    summary: Summary
    videos: list[Video]


def write_boxes(run: RunDirectory, name: str, boxes: AnnotationSet, review_statuses: ReviewStatuses) -> AnnotationSet:
    """Also writes the uncorrected boxes, so that a correction can be withdrawn. Returns the corrected ones."""
    boxes = read_catalog(run).annotate(boxes)
    final = apply_corrections(boxes, review_statuses)
    for output_name, annotation_set in (name, final), (get_uncorrected_path(name), boxes):
        with run.replace_output(output_name) as path:
            write_coco(path, annotation_set)
    return final


def read_results(run: RunDirectory) -> RunResults:
    """Refined boxes if they are current, and otherwise transferred ones. Never those of an outdated stage."""
    stage = run.get_newest_stage()
    run.require_intact(stage)
    if stage == "transfer" and "train" in run.record.stages:
        logger.warning("The refined boxes are outdated, so the transferred ones are used. `tt train` renews them.")
    boxes = read_coco(run / get_uncorrected_path(REFINED_GT_FILE if stage == "train" else PSEUDO_GT_FILE))
    if run.record.stages[stage].version < STAGE_VERSIONS[stage]:
        logger.info("An earlier release computed these boxes. `tt %s` recomputes them and keeps corrections.", stage)
    summary = Summary.model_validate(run.record.stages[stage].summary)

    require_inputs_present(run.directory, run.record, "images")
    tags, given_boxes = _read_current_images(run.record)
    root = tags.root if tags else run.record.image_root or run.record.images
    stored = read_image_list(run.directory, root, run.record.mounts)
    labels = {image.name: image.labels for image in tags.images} if tags else {}
    names = labels if tags else [*find_images(root), *(image.name for image in stored)]
    paths = {name: resolve_image_path(name, root, run.record.mounts) for name in names}
    images, changed = _match_current_files(stored, paths)
    if len(changed) == len(stored):
        raise TrackTransferError(
            f"{root} holds none of the run's images. Give their location with `tt run IMAGES --out {run.directory}`."
        )
    changed |= {
        image.name for image in images if tags and labels.get(image.name) != get_tag_names(image, boxes.classes)
    }
    if differing := changed | (labels.keys() - {image.name for image in images} - set(summary.skipped)):
        message = "Leaving out %d images, such as %s, that were added, removed, changed or retagged. `tt %s` updates."
        skip_logger.warning(message, len(differing), min(differing), stage)
    new_names = {old.name: new.name for old, new in zip(stored, images, strict=True)}
    boxes = replace(boxes, images=tuple(replace(image, name=new_names[image.name]) for image in boxes.images))

    if tags and all(set(source.boxes.classes) <= set(boxes.classes) for source in given_boxes):
        update_given_boxes(run, given_boxes, images, boxes.classes)
    if tags and (run / CATALOG_FILE).is_file():
        update_catalog(run, images, tags)
    if any(source.samples_frames and _has_edited_tags(source) for source in run.record.sources):
        logger.warning("The intervals were edited after these boxes were made. `tt %s` updates them.", stage)
    videos = _find_current_videos(run.record)
    corrections = run.corrections.match_images(images)
    if corrections.clips:
        corrections = corrections.match_videos(hash_videos(videos))
    return RunResults(stage, boxes, root, images, frozenset(changed), corrections, summary, videos)


def _read_current_images(record: RunRecord) -> tuple[TagTable | None, list[GivenBoxes]]:
    """None if the tags or boxes cannot be read, as when a row names a deleted image, so the stored ones apply."""
    try:
        return read_run_images(record)
    except InputProblemsError as error:
        if any(map(_has_edited_tags, record.sources)):
            raise  # The file was edited too, so the stored tags may be wrong.
        logger.warning("Using the tags stored in the run, since the current ones cannot be read: %s", error.problems[0])
        return None, []


def _has_edited_tags(source: InputSource) -> bool:
    return source.tags_digest is not None and hash_tags_file(source) not in (None, source.tags_digest)


def _match_current_files(
    stored: Sequence[ImageRecord], paths: Mapping[str, Path]
) -> tuple[list[ImageRecord], set[str]]:
    """The images under their current names, and the names of those whose content is no longer there."""
    located = locate_images(stored, paths)
    used_names = {image.name for image in located if image}
    images = [
        new or (replace(old, name=f"{old.name}#{old.digest}") if old.name in used_names else old)
        for old, new in zip(stored, located, strict=True)
    ]
    return images, {image.name for image in images} - used_names


def _find_current_videos(record: RunRecord) -> list[Video]:
    """Boxes can be reviewed and exported without the videos."""
    try:
        return find_run_videos(record, None)
    except InputProblemsError as error:
        skip_logger.warning("Continuing without the videos: %s", error)
        return []
