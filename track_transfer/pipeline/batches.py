"""The command that adds a batch of images or videos to a run, and labels it with the run's detector."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import torch

from track_transfer.datasets.coco import AnnotationSet, ImageDetections, read_coco
from track_transfer.datasets.names import match_class
from track_transfer.detectors.detector import MIN_SCORE
from track_transfer.errors import TrackTransferError
from track_transfer.features.image_collection import ImageRecord, read_image_records
from track_transfer.label_sources.window_transfer.box_transfer import Votes
from track_transfer.labeling.evidence import Evidence
from track_transfer.labeling.predicted_labels import select_labels
from track_transfer.labeling.thresholds import OperatingPoints
from track_transfer.mining.clusters import MinedRegions
from track_transfer.parallel.cluster import connect_cluster
from track_transfer.pipeline.batch_sources import BatchRequest, register_batch
from track_transfer.pipeline.detector_files import read_detector
from track_transfer.pipeline.detectors import detect_in_images
from track_transfer.pipeline.given_boxes import update_given_boxes
from track_transfer.pipeline.image_catalog import update_catalog
from track_transfer.pipeline.image_list import read_image_list, write_image_list
from track_transfer.pipeline.input_sources import read_inputs
from track_transfer.pipeline.mine_stage import read_mined_regions, write_mined_regions
from track_transfer.pipeline.ratings import warn_of_poor_ratings
from track_transfer.pipeline.results import write_boxes
from track_transfer.pipeline.run_directory import (
    DETECTOR_DIRECTORY,
    EVIDENCE_FILE,
    PSEUDO_GT_FILE,
    REFINED_GT_FILE,
    STAGES,
    RunDirectory,
    get_uncorrected_path,
    open_run,
)
from track_transfer.pipeline.run_inputs import (
    AnyPath,
    separate_videos,
    to_absolute_path,
)
from track_transfer.pipeline.run_status import record_activity
from track_transfer.pipeline.workspace import log_input_summary
from track_transfer.structures.boxes import Detections
from track_transfer.structures.image_labels import ImageLabels, LabelSource
from track_transfer.structures.summary import ClassSummary, Summary

# The key of a stage whose files also hold a batch. It matches no inputs, so the stage runs when it is next asked for.
EXTENDED_KEY = "extended"
NEW_CLASS_NOTE = "a new class, which gets boxes from `tt train`. The earlier tagged images count as lacking it."


def add_images(
    run: AnyPath,
    images: AnyPath | None = None,
    tags: AnyPath | None = None,
    videos: AnyPath | None = None,
    *,
    boxes: AnyPath | None = None,
    partial_boxes: bool | None = None,
    device: str | None = None,
    cluster: str | None = None,
    **tag_options: str | float | None,
) -> Summary:
    """Add a batch to a trained run, and label it under its tags. No earlier label changes until the next training.

    The arguments are those of `run`. The summary counts the new images and boxes.
    """
    image_path, video_path = separate_videos(images, videos)
    request = BatchRequest(
        image_path, to_absolute_path(tags), video_path, to_absolute_path(boxes), partial_boxes, tag_options
    )
    with connect_cluster(cluster, device), open_run(Path(run)) as directory, record_activity(directory.directory):
        if not directory.is_current("train"):
            raise TrackTransferError(f"{run} has no up-to-date detector to label a batch. Run `tt train {run}` first.")
        directory.require_intact("train")
        return _add_batch(directory, request, device)


def _add_batch(run: RunDirectory, request: BatchRequest, device: str | None) -> Summary:
    earlier = read_coco(run / get_uncorrected_path(REFINED_GT_FILE))
    earlier_names = {image.name for image in earlier.images}
    register_batch(run, request, earlier_names)
    inputs = read_inputs(run.record)
    log_input_summary(inputs)
    # The stored results refer to the classes by index.
    known_classes = [match_class(name, inputs.tags.classes) or name for name in earlier.classes]
    table = replace(inputs.tags, classes=tuple(dict.fromkeys([*known_classes, *inputs.tags.classes])))
    stored = [
        record for record in read_image_list(run.directory, table.root, table.mounts) if record.name in earlier_names
    ]

    unseen = replace(table, images=tuple(image for image in table.images if image.name not in earlier_names))
    current_names = {image.name for image in table.images}
    renamed_digests = {image.digest for image in stored if image.name not in current_names}
    readable = read_image_records(unseen)
    candidates = [image for image in readable if image.digest not in renamed_digests]
    labeled = _label_images(run, candidates, len(table.classes), device) if candidates else {}
    skipped = {image.name for image in unseen.images} - {image.name for image in readable}
    skipped |= {image.name for image in candidates if image not in labeled}

    update_catalog(run, [*stored, *labeled], table)
    update_given_boxes(run, inputs.boxes, [*stored, *labeled], table.classes)
    summary = run.record.stages["train"].summary
    summary["skipped"] = sorted({*summary["skipped"], *skipped})
    run.save()
    added_boxes = (
        _append_results(run, stored, labeled, table.classes, len(earlier.classes)) if labeled else Detections()
    )
    warn_of_poor_ratings(Summary.model_validate(summary))
    rows = [
        ClassSummary(
            name=name,
            images=sum(index in image.tags for image in labeled),
            boxes=int((added_boxes.classes == index).sum()),
            note=NEW_CLASS_NOTE if index >= len(known_classes) else "",
        )
        for index, name in enumerate(table.classes)
    ]
    note = f"Added {len(labeled)} images. `tt train {run.directory}` learns from them, and may change earlier labels."
    return Summary(path=run / REFINED_GT_FILE, classes=rows, skipped=sorted(skipped), notes=[note])


def _label_images(
    run: RunDirectory, images: Sequence[ImageRecord], class_count: int, device: str | None
) -> dict[ImageRecord, Detections]:
    """The boxes of the images that decode, chosen under their tags and the detector's thresholds as in training."""
    detector, records = read_detector(run / DETECTOR_DIRECTORY, device), {str(record.path): record for record in images}
    if not (detected := detect_in_images(detector, Path(), list(records), MIN_SCORE).images):
        return {}
    thresholds = torch.tensor(detector.score_thresholds)
    points = OperatingPoints(thresholds, torch.zeros_like(thresholds))
    tags = [ImageLabels.from_tags(image.size, records[image.name].classes, class_count) for image in detected]
    labels = select_labels(tags, [points.calibrate(image.detections) for image in detected], LabelSource.DETECTOR)
    return {records[image.name]: row.instances.to_detections() for image, row in zip(detected, labels, strict=True)}


def _append_results(
    run: RunDirectory,
    stored: Sequence[ImageRecord],
    labeled: Mapping[ImageRecord, Detections],
    classes: tuple[str, ...],
    earlier_class_count: int,
) -> Detections:
    """Returns the new images' boxes, with corrections. The refined boxes come last, so a killed command can repeat."""
    for stage in filter(run.is_current, STAGES):
        run.record.stages[stage].key = EXTENDED_KEY
    run.save()
    if len(classes) > earlier_class_count:
        _append_empty_classes(run, earlier_class_count, len(classes) - earlier_class_count)
    write_image_list(run, [*stored, *labeled])
    statuses = run.corrections.resolve_review_statuses([*stored, *labeled], classes)
    added = {image.name: ImageDetections(image.name, image.size, boxes) for image, boxes in labeled.items()}
    for name in (PSEUDO_GT_FILE, REFINED_GT_FILE) if run.is_current("transfer") else (REFINED_GT_FILE,):
        images = {image.name: image for image in read_coco(run / get_uncorrected_path(name)).images} | added
        final = write_boxes(run, name, AnnotationSet(classes, tuple(images.values())), statuses)
    return Detections.join([image.detections for image in final.images if image.name in added])


def _append_empty_classes(run: RunDirectory, class_count: int, new_count: int) -> None:
    """The review page reads regions and votes for every class."""
    write_mined_regions(run, [*read_mined_regions(run, class_count), *(MinedRegions() for _ in range(new_count))])
    if run.is_current("transfer"):
        stored = run.read_tensors(EVIDENCE_FILE)
        evidence = Evidence.from_tensors(stored, class_count)
        padded = replace(evidence, votes=[*evidence.votes, *(Votes() for _ in range(new_count))])
        run.write_tensors(EVIDENCE_FILE, stored | padded.to_tensors())
