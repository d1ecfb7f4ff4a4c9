"""The second stage: from videos and mined regions to boxes on the images."""

from collections.abc import Sequence

from track_transfer.errors import TrackTransferError
from track_transfer.label_sources.video_evidence import VideoEvidence
from track_transfer.labeling.evidence import Evidence
from track_transfer.labeling.fusion import fuse_masks_and_votes
from track_transfer.labeling.storage import deserialize_labels, serialize_labels
from track_transfer.labeling.weights import assign_weights
from track_transfer.pipeline.mine_stage import run_mine_stage
from track_transfer.pipeline.ratings import record_ratings
from track_transfer.pipeline.region_source import RegionLabels, label_with_regions
from track_transfer.pipeline.results import write_boxes
from track_transfer.pipeline.run_directory import EVIDENCE_FILE, PSEUDO_GT_FILE, TRACKS_FILE, RunDirectory
from track_transfer.pipeline.transfer_sources import (
    get_tracking_key,
    load_mask_transfer,
    load_tracked_videos,
    load_window_transfer,
)
from track_transfer.pipeline.workspace import Workspace
from track_transfer.structures.boxes import Detections
from track_transfer.structures.image_labels import ImageLabels
from track_transfer.structures.summary import ClassSummary, Summary
from track_transfer.tracking.tracks import write_tracks
from track_transfer.utils.files import hash_values


def run_transfer_stage(workspace: Workspace) -> Summary:
    run, config = workspace.run, workspace.config
    if not (config.candidates.enabled or config.masks.enabled or run.record.videos):
        raise TrackTransferError("With candidates.enabled and masks.enabled off, boxes need videos. Pass --videos.")
    if run.record.source_keys and not config.candidates.enabled:
        raise TrackTransferError("Custom sources rank candidate boxes, so they need candidates.enabled=true.")
    run_mine_stage(workspace)
    dataset, key = workspace.labeled_dataset, get_transfer_key(workspace)
    if stored_summary := run.get_finished_summary("transfer", key):
        return record_ratings(run, Summary.model_validate(stored_summary | {"path": run / PSEUDO_GT_FILE}))
    workspace.begin_stage("transfer")

    tracked = load_tracked_videos(workspace)
    videos, windows = tracked.evidence, load_window_transfer(workspace, tracked)
    masks = load_mask_transfer(workspace, tracked) if config.masks.enabled and dataset.has_positives else None
    labels = [
        fuse_masks_and_votes(dataset, index, windows.modes, masks.masks[index] if masks else {})
        for index in range(len(workspace.dataset.images))
    ]
    regions = label_with_regions(workspace, tracked, windows, masks, labels) if config.candidates.enabled else None
    labels = assign_weights(regions.labels if regions else labels)

    boxes = dataset.to_annotation_set([image.instances.to_detections() for image in labels])
    final = write_boxes(run, PSEUDO_GT_FILE, boxes, workspace.review_statuses)
    with run.replace_output(TRACKS_FILE) as path:
        write_tracks(path, ((row.video, row.tracks) for row in videos))
    evidence = Evidence.from_labels(windows.votes, labels).to_tensors() | serialize_labels(labels)
    run.write_tensors(EVIDENCE_FILE, evidence | (regions.to_tensors() if regions else {}))
    detections = Detections.join([image.detections for image in final.images])
    rows = [_build_summary(workspace, index, detections, videos, regions) for index in range(len(dataset.classes))]
    summary = Summary(path=run / PSEUDO_GT_FILE, classes=rows, skipped=list(dataset.skipped), notes=windows.notes)
    run.finish_stage("transfer", key, summary)
    return record_ratings(run, summary)


def get_transfer_key(workspace: Workspace) -> str:
    """Needs a finished mine stage."""
    config, source_keys = workspace.config, workspace.run.record.source_keys
    key = hash_values(get_tracking_key(workspace), workspace.methods.modes_key, workspace.corrections.key)
    if config.candidates.enabled:
        key = hash_values(key, config.dump_sections("candidates"), config.detector.nms)
    return hash_values(key, source_keys) if source_keys else key


def read_transferred_labels(run: RunDirectory) -> list[ImageLabels]:
    """The stage's labels, before corrections, for each image of `Workspace.labeled_dataset`."""
    return deserialize_labels(run.read_tensors(EVIDENCE_FILE))


def _build_summary(
    workspace: Workspace,
    index: int,
    detections: Detections,
    videos: Sequence[VideoEvidence],
    regions: RegionLabels | None,
) -> ClassSummary:
    name = workspace.dataset.classes[index]
    rejections = {video.video.video.name: video.rejection for video in videos if video.video.video.class_name == name}
    used = [video for video, rejection in rejections.items() if not rejection]
    note = ""
    if workspace.dataset.has_positives and not workspace.dataset.get_positives(index):
        note = "none of its images can be read"
    elif regions and regions.teacher.classes[index]:
        note = "" if used else "no usable video" if rejections else "no videos"
    elif not used:
        source = "the other classes' videos" if any(not video.rejection for video in videos) else "the images alone"
        note = f"no videos: boxes come from {source}" if workspace.config.masks.enabled else "no videos, so no boxes"
    return ClassSummary(
        name=name,
        images=len(workspace.dataset.get_positives(index)),
        boxes=int((detections.classes == index).sum()),
        clips_used=used,
        clips_rejected={video: rejection for video, rejection in rejections.items() if rejection},
        note=note,
        source_weights=regions.diagnostics[index].source_weights if regions and regions.teacher.classes[index] else {},
        tag_auc=regions.diagnostics[index].tag_auc if regions else None,
        quality=regions.quality[index] if regions else None,
        wrong_tags=regions.wrong_tags[index] if regions else [],
        missing_tags=regions.missing_tags[index] if regions else [],
    )
