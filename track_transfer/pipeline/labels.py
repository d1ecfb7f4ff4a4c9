"""The commands that make boxes and tracks."""

import logging
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from track_transfer.config import Config, Overrides
from track_transfer.datasets.output_directory import replace_file
from track_transfer.datasets.video_discovery import find_videos
from track_transfer.datasets.video_frames import read_video_tags
from track_transfer.parallel import parallel_map
from track_transfer.parallel.cluster import connect_cluster
from track_transfer.parallel.distributed import run_on_rank
from track_transfer.pipeline.custom_sources import CustomSource
from track_transfer.pipeline.methods import resolve_methods
from track_transfer.pipeline.mine_stage import run_mine_stage
from track_transfer.pipeline.run_inputs import CustomInputs, RunRequest, resolve_record, resolve_request
from track_transfer.pipeline.train_stage import run_train_stage
from track_transfer.pipeline.transfer_stage import run_transfer_stage
from track_transfer.pipeline.workspace import (
    AnyPath,
    Recipe,
    log_input_summary,
    make_extractor,
    resolve_config,
    resume_run,
    start_run,
)
from track_transfer.structures.summary import ClassSummary, Summary
from track_transfer.tracking.analysis import AnalyzedVideo, extract_video_features
from track_transfer.tracking.objectness import fit_objectness
from track_transfer.tracking.tracks import Tracks, write_tracks

logger = logging.getLogger(__name__)


def mine(
    images: AnyPath,
    tags: AnyPath | None = None,
    *,
    out: AnyPath,
    boxes: AnyPath | None = None,
    partial_boxes: bool | None = None,
    proposals: AnyPath | None = None,
    config: Recipe | None = None,
    settings: Overrides = (),
    replace: bool = False,
    dry_run: bool = False,
    device: str | None = None,
    cache: AnyPath | None = None,
    cluster: str | None = None,
    **tag_options: str | float | None,
) -> Summary:
    """Start a run in `out`: compute the images' features and proposals, and mine each class's regions.

    The other arguments are those of `run`.
    """
    custom = CustomInputs(proposals=proposals)
    request = RunRequest(
        images, tags, None, config, settings, cache, replace, tag_options, boxes, partial_boxes, custom
    )
    if dry_run:
        return _summarize_inputs(Path(out), request)
    with start_run(out, request, device, cluster) as workspace:
        return run_mine_stage(workspace)


def transfer(
    run: AnyPath,
    videos: AnyPath | None = None,
    *,
    boxes: AnyPath | None = None,
    partial_boxes: bool | None = None,
    tracks: AnyPath | None = None,
    proposals: AnyPath | None = None,
    sources: Sequence[CustomSource] | None = None,
    config: Recipe | None = None,
    settings: Overrides = (),
    device: str | None = None,
    cache: AnyPath | None = None,
    cluster: str | None = None,
) -> Summary:
    """Find the images' boxes from all label sources: writes `pseudo_gt.json` and `tracks.json` in `run`."""
    custom = CustomInputs(tracks, proposals, sources)
    with resume_run(run, videos, config, settings, device, cache, cluster, boxes, partial_boxes, custom) as workspace:
        return run_transfer_stage(workspace)


def run(
    images: AnyPath | None = None,
    tags: AnyPath | None = None,
    videos: AnyPath | None = None,
    *,
    out: AnyPath,
    train: bool = True,
    boxes: AnyPath | None = None,
    partial_boxes: bool | None = None,
    tracks: AnyPath | None = None,
    proposals: AnyPath | None = None,
    sources: Sequence[CustomSource] | None = None,
    config: Recipe | None = None,
    settings: Overrides = (),
    replace: bool = False,
    dry_run: bool = False,
    device: str | None = None,
    cache: AnyPath | None = None,
    cluster: str | None = None,
    **tag_options: str | float | None,
) -> Summary:
    """Mine, transfer and train in one go.

    Without `images`, they are frames of the `videos`, tagged by their directories or by the intervals in `tags`.
    `boxes` is a COCO, YOLO or VOC dataset. The images that it lists are fully annotated, unless `partial_boxes` is set.
    `tracks` (in the format of tracks.json), `proposals` (COCO boxes) and the label `sources` are the user's own.
    An existing run in `out` keeps its inputs and settings where none are given, and refuses inputs that lack its
    earlier images or videos, unless `replace` is set. `dry_run` only reads the inputs and returns their counts.
    `tag_options`, such as `tag_column`, are the fields of `TagOptions`; the run stores them.
    """
    custom = CustomInputs(tracks, proposals, sources)
    request = RunRequest(
        images, tags, videos, config, settings, cache, replace, tag_options, boxes, partial_boxes, custom
    )
    if dry_run:
        return _summarize_inputs(Path(out), request)

    def run_stages() -> Summary:
        with start_run(out, request, device, cluster) as workspace:
            return run_train_stage(workspace) if train else run_transfer_stage(workspace)

    return run_on_rank(run_stages, device)


def track(
    videos: AnyPath,
    *,
    out: AnyPath,
    config: Recipe = "default",
    settings: Overrides = (),
    device: str | None = None,
    cache: AnyPath | None = None,
    cluster: str | None = None,
) -> dict[str, bool]:
    """Track what moves in each video, with no images, into `out`. Returns whether each video has a track."""
    recipe, video_files = resolve_config(config, settings), find_videos(Path(videos).absolute())
    with connect_cluster(cluster, device), replace_file(Path(out), "track") as partial_path:
        video_records = extract_video_features(video_files, make_extractor(recipe, device, cache), recipe.tracking)
        tracks = _track_videos([video for video in video_records if not video.problem], recipe)
        write_tracks(partial_path, ((video, tracks.get(video.video.name)) for video in video_records))
    return {video.name: video.name in tracks and bool(tracks[video.name].has_box.any()) for video in video_files}


def _summarize_inputs(directory: Path, request: RunRequest) -> Summary:
    record, _ = resolve_record(directory, request)
    if record.samples_frames and record.videos:  # Counting their frames would take a whole pass over the videos.
        videos, description = read_video_tags(record.videos, record.tags, record.tag_options)
        spans = [labels for tags in videos for labels in (tags.gap_labels, *(span.labels for span in tags.intervals))]
        classes = sorted({label for labels in spans for label in labels or ()})
        logger.info("Tags: %s\nClasses: %s\nVideos: %d", description, ", ".join(classes), len(videos))
        return Summary(path=directory, classes=[ClassSummary(name=name, images=0, boxes=0) for name in classes])
    inputs = resolve_request(directory, request)
    log_input_summary(inputs)
    image_counts = Counter(label for image in inputs.tags.images for label in image.labels or ())
    rows = [ClassSummary(name=name, images=image_counts[name], boxes=0) for name in inputs.tags.classes]
    return Summary(path=directory, classes=rows)


def _track_videos(videos: list[AnalyzedVideo], config: Config) -> dict[str, Tracks]:
    if not videos:
        return {}
    objectness, tracker = fit_objectness(videos), resolve_methods(config).tracker

    def track_video(video: AnalyzedVideo) -> tuple[str, Tracks]:
        parts = [tracker(video, index, objectness)[0] for index in range(len(video.shots))]
        return video.video.name, Tracks.join(parts)

    return dict(parallel_map(track_video, videos, "Tracks"))
