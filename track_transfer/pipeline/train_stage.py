"""The third stage: from boxes, or from tags alone, to a detector and refined boxes."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from track_transfer.config import Config
from track_transfer.detectors.storage import write_metadata
from track_transfer.features.image_dataset import ImageDataset
from track_transfer.label_sources.window_transfer.box_matching import find_matched_tracks
from track_transfer.labeling.corrections import ReviewStatus
from track_transfer.motion.video_flow import get_flow_path
from track_transfer.pipeline.detector_files import read_metadata
from track_transfer.pipeline.label_changes import read_previous_boxes, record_changes
from track_transfer.pipeline.mine_stage import run_mine_stage
from track_transfer.pipeline.ratings import record_ratings, warn_of_poor_ratings
from track_transfer.pipeline.region_source import read_region_teacher
from track_transfer.pipeline.results import write_boxes
from track_transfer.pipeline.run_directory import (
    DETECTOR_DIRECTORY,
    DETECTOR_FILES,
    EVIDENCE_FILE,
    REFINED_GT_FILE,
)
from track_transfer.pipeline.transfer_sources import create_matcher, load_tracked_videos
from track_transfer.pipeline.transfer_stage import read_transferred_labels, run_transfer_stage
from track_transfer.pipeline.workspace import Workspace
from track_transfer.structures.boxes import Detections
from track_transfer.structures.image_labels import ImageLabels
from track_transfer.structures.summary import Summary
from track_transfer.training.hallucination import HallucinationMetrics
from track_transfer.training.motion_pairs import MotionPair, make_motion_pairs
from track_transfer.training.track_examples import build_track_examples
from track_transfer.training.training_module import TrainingExample
from track_transfer.utils.files import hash_file, hash_values

SECTIONS = ("seed", "detector", "crowds", "mist", "rcnn", "motion", "training")
# Keys of the `detector` section that training does not read.
INFERENCE_SETTINGS = {"enlarge"}


def run_train_stage(workspace: Workspace) -> Summary:
    run, config = workspace.run, workspace.config
    from_boxes = config.detector.labels == "transferred"
    earlier = run_transfer_stage(workspace) if from_boxes else run_mine_stage(workspace)
    rejected = {video for row in earlier.classes for video in row.clips_rejected}
    videos = [
        video
        for video in workspace.video_files
        if video.name not in rejected and not workspace.corrections.is_video_rejected(video)
    ]
    all_images = workspace.dataset.images + workspace.dataset.reserve_negatives
    flows = [
        (image_record.name, hash_file(path))
        for image_record in all_images
        if (path := get_flow_path(image_record.path)).is_file()
    ]
    motion = [(video.name, workspace.video_digests.get(video.name)) for video in videos], flows, config.tracking.flow
    key = hash_values(
        run.record.stages["transfer" if from_boxes else "mine"].key,
        motion,
        workspace.corrections.key,
        config.model_dump(mode="json", include=set(SECTIONS), exclude={"detector": INFERENCE_SETTINGS}),
    )
    if done := run.get_finished_summary("train", key):
        summary = Summary.model_validate(done | {"path": run / REFINED_GT_FILE})
        if _update_inference_settings(run / DETECTOR_DIRECTORY, config):
            run.finish_stage("train", key, summary)
        return record_ratings(run, summary)
    warn_of_poor_ratings(earlier)
    workspace.begin_stage("train")

    uses_untagged = from_boxes and workspace.methods.trains_on_untagged
    dataset = (workspace.labeled_dataset if uses_untagged else workspace.dataset).with_reserve_negatives()
    checkpoint = partial(run.get_checkpoint_entry, key)
    pairs, error = make_motion_pairs(dataset, videos, config, checkpoint)
    initial_labels, review_statuses = load_initial_labels(workspace, dataset, from_boxes)
    teacher = read_region_teacher(workspace, run.read_tensors(EVIDENCE_FILE)) if from_boxes else None
    if teacher and config.motion.add_frames:
        teacher = replace(teacher, track_examples=_load_track_examples(workspace, earlier, initial_labels))
    trained = workspace.methods.create_trainer(teacher)(dataset, initial_labels, review_statuses, pairs, checkpoint)

    labels = [image.instances.to_detections() for image in trained.labels]
    with run.replace_output(DETECTOR_FILES[0]), run.replace_output(DETECTOR_FILES[1]):
        trained.detector.save(run / DETECTOR_DIRECTORY)
    previous = read_previous_boxes(run)
    final = write_boxes(run, REFINED_GT_FILE, dataset.to_annotation_set(labels), workspace.review_statuses)
    labels = [image.detections for image in final.images]
    counts = Detections.join(labels).classes.bincount(minlength=len(dataset.classes)).tolist()
    rows = [row.model_copy(update={"boxes": count}) for row, count in zip(earlier.classes, counts, strict=True)]
    notes = [] if from_boxes else ["MIST trained from tags alone, as a baseline. Transferred boxes are much better."]
    if config.motion.source != "none":
        notes += _format_motion_notes(pairs, trained.selected, error)
    summary = Summary(
        path=run / REFINED_GT_FILE,
        classes=rows,
        skipped=earlier.skipped,
        notes=[*notes, f"The detector is in the run's {DETECTOR_DIRECTORY}/ directory."],
    )
    run.finish_stage("train", key, summary)
    run.remove_checkpoints()
    if previous:
        summary.notes.append(record_changes(run, previous, final))
    return record_ratings(run, summary)


def load_initial_labels(
    workspace: Workspace, dataset: ImageDataset, from_boxes: bool
) -> tuple[list[ImageLabels], list[ReviewStatus]]:
    """Each image's uncorrected labels and its review status. Images that the transfer stage left out have only tags."""
    labels = read_transferred_labels(workspace.run) if from_boxes else []
    if dataset.untagged:  # They are not among its images, and their labels come last.
        labels = labels[: len(workspace.dataset.images)]
    labels += [
        ImageLabels.from_tags(image.size, image.classes, len(dataset.classes))
        for image in dataset.images[len(labels) :]
    ]
    return labels, workspace.list_review_statuses(dataset)


def _load_track_examples(
    workspace: Workspace, transfer: Summary, labels: Sequence[ImageLabels]
) -> list[TrainingExample]:
    weights = [row.source_weights.get("tracks", 0.0) for row in transfer.classes]
    dataset = workspace.labeled_dataset
    user_boxes = [status.checked for status in workspace.list_review_statuses(dataset)]
    has_boxes = any(map(len, user_boxes))
    if not workspace.video_files or not (has_boxes or any(weights)):
        return []
    videos = load_tracked_videos(workspace).evidence
    matched = {}
    if has_boxes and not all(video.rejection for video in videos):
        matched = find_matched_tracks(dataset, user_boxes, videos, create_matcher(workspace))
    frame_count = workspace.config.motion.frames_per_clip
    return build_track_examples(videos, dataset.classes, weights, matched, labels, frame_count)


def _update_inference_settings(directory: Path, config: Config) -> bool:
    """Write the settings that training does not read into detector.json. Returns whether that changed it."""
    metadata = read_metadata(directory)
    spec = metadata.spec | {name: getattr(config.detector, name) for name in INFERENCE_SETTINGS & metadata.spec.keys()}
    if spec != metadata.spec:
        write_metadata(directory, metadata.model_copy(update={"spec": spec}))
    return spec != metadata.spec


def _format_motion_notes(
    pairs: Sequence[MotionPair], selected: int | None, error: HallucinationMetrics | None
) -> list[str]:
    if not pairs:
        return ["No videos, so no motion loss."]
    notes = [f"Motion pairs: {len(pairs)}" + ("" if selected is None else f", of which {selected} were selected")]
    if error:
        notes.append(
            f"Hallucinated flow on {error.video_count} unseen videos finds the moving pixels with AP "
            f"{error.moving_precision:.1f}, against {error.center_precision:.1f} for the image's center. Its end-point "
            f"error is {error.endpoint_error:.2f}% of the width, against {error.zero_flow_error:.2f}% for no motion."
        )
    return notes
