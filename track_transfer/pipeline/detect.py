"""The command that applies a detector to images and videos."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

from track_transfer.datasets.coco import GENERATOR_NAME, AnnotationSet, write_coco
from track_transfer.datasets.detection_tables import write_counts, write_tracks
from track_transfer.datasets.images import find_images, get_image_directory
from track_transfer.datasets.names import has_suffix, list_files
from track_transfer.datasets.output_directory import replace_directory_contents, replace_file
from track_transfer.datasets.video_discovery import VIDEO_SUFFIXES
from track_transfer.datasets.video_writer import read_video_comment
from track_transfer.datasets.videos import Video
from track_transfer.detectors.detector import MIN_SCORE
from track_transfer.errors import TrackTransferError, UnreadableFileError
from track_transfer.parallel.cluster import connect_cluster
from track_transfer.pipeline.detection_job import DetectionJob
from track_transfer.pipeline.detection_tracker import require_tracker
from track_transfer.pipeline.detectors import open_detector
from track_transfer.pipeline.workspace import AnyPath
from track_transfer.utils.skipped_inputs import skip_logger

DRAWN_VIDEO_SUFFIX, TRACKS_SUFFIX = ".boxes.mp4", ".tracks.csv"
DETECTED_VIDEO_SUFFIXES = VIDEO_SUFFIXES - {".gif"}  # A GIF counts as an image.


@dataclass(frozen=True, kw_only=True)
class DetectionResult(AnnotationSet):
    """`counts` holds each class's number of boxes that reach its threshold, summed over all images and frames."""

    counts: dict[str, int]


def detect(
    detector: AnyPath,
    images: AnyPath,
    *,
    out: AnyPath | None = None,
    min_score: float = MIN_SCORE,
    draw: AnyPath | None = None,
    draw_score: float | None = None,
    draw_video: bool = True,
    fps: float | None = None,
    track: bool = False,
    device: str | None = None,
    cluster: str | None = None,
) -> DetectionResult:
    """Apply a run's detector, or a detector directory, to an image, a video, or a directory of both.

    `out` gets COCO JSON, or counts if it ends in `.csv`. Boxes that score `draw_score` (by default, their class's
    threshold) are counted, drawn into `draw`, and with `track` linked into tracks. `fps` samples the videos.
    """
    source, out_path = Path(images), None if out is None else Path(out)
    _validate_arguments(source, out_path, fps, track, cluster)
    root, (image_names, video_names) = get_image_directory(source).absolute(), _list_sources(source)
    inputs = [root / name for name in (*image_names, *video_names)]
    # Every output is checked before the work starts, and none is replaced unless all of it succeeds.
    with ExitStack() as stack:

        def stage_file(path: Path | None) -> Path | None:
            return path and stack.enter_context(replace_file(path, "detect", inputs))

        staged_out = stage_file(out_path)
        staged_tracks = stage_file(out_path.with_suffix(TRACKS_SUFFIX) if out_path and track else None)
        staged_video = staging = None
        if is_video(source):
            staged_video = stage_file(get_annotated_video_path(source, out, draw) if draw_video else None)
        elif draw is not None:
            staging = stack.enter_context(
                replace_directory_contents(Path(draw).absolute(), as_input=False, command="detect", inputs=inputs)
            )
        with connect_cluster(cluster, device):
            model = open_detector(detector, device)
            thresholds = model.score_thresholds if draw_score is None else [draw_score] * len(model.classes)
            job = DetectionJob(model, min_score, thresholds, fps, track)
            job.process_images(root, image_names, staging)
        for name in video_names:
            drawn_path = staging / f"{name}{DRAWN_VIDEO_SUFFIX}" if staging and draw_video else staged_video
            try:
                job.process_video(Video(name, root / name, None), drawn_path)
            except UnreadableFileError as error:
                if not source.is_dir():
                    raise
                skip_logger.warning("Skipping %s", error)
        if not job.spool:
            raise TrackTransferError(f"{source}: no image or video can be read, so nothing was written.")
        result = DetectionResult(
            model.classes, job.spool if video_names else tuple(job.spool), counts=job.count_objects()
        )
        if staged_out and staged_out.suffix.lower() == ".csv":
            write_counts(staged_out, model.classes, job.spool.iter_records(), with_totals=track)
        elif staged_out:
            write_coco(staged_out, result)
        if staged_tracks:
            write_tracks(staged_tracks, model.classes, job.spool.iter_records())
    return result


def is_video(path: Path) -> bool:
    return path.is_file() and has_suffix(path.name, DETECTED_VIDEO_SUFFIXES)


def get_annotated_video_path(source: Path, out: AnyPath | None, draw: AnyPath | None) -> Path | None:
    """For a single video: in the directory `draw` if there is one, and otherwise beside `out`."""
    if draw is not None:
        return Path(draw) / f"{source.stem}{DRAWN_VIDEO_SUFFIX}"
    return None if out is None else Path(out).with_suffix(DRAWN_VIDEO_SUFFIX)


def _validate_arguments(source: Path, out: Path | None, fps: float | None, track: bool, cluster: str | None) -> None:
    if out and out.suffix.lower() not in {".json", ".csv", ""}:
        raise TrackTransferError(f"{out}: the output's name must end in .json, for boxes, or .csv, for counts.")
    if fps is not None and not 0 < fps < float("inf"):
        raise TrackTransferError(f"fps must be a positive number; got {fps}.")
    if cluster and is_video(source):
        raise TrackTransferError("A video is read frame by frame, on one machine. Leave out --cluster.")
    if track:
        require_tracker()


def _list_sources(source: Path) -> tuple[Sequence[str], Sequence[str]]:
    """The names of the images and of the videos. A directory's drawn videos are not inputs."""
    if is_video(source):
        return [], [source.name]
    image_names = find_images(source)
    video_names = [
        name
        for name in (list_files(source, DETECTED_VIDEO_SUFFIXES) if source.is_dir() else ())
        if not (name.endswith(DRAWN_VIDEO_SUFFIX) and read_video_comment(source / name) == GENERATOR_NAME)
    ]
    if not image_names and not video_names:
        raise TrackTransferError(f"{source}: holds no images or videos")
    return image_names, video_names
