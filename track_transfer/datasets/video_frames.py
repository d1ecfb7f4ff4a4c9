"""Videos as the source of images: sampling their frames, and clips of their intervals, in one streaming pass."""

import math
import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image
from pydantic import BaseModel

from track_transfer.datasets.annotations import FrameOrigin
from track_transfer.datasets.frame_sampling import TIMESTAMP_TOLERANCE_SECONDS, read_extent, sample_frames
from track_transfer.datasets.interval_tags import VideoTags, read_interval_tags
from track_transfer.datasets.names import OUTPUT_MARKERS, is_output_directory
from track_transfer.datasets.tag_names import interpret_tags
from track_transfer.datasets.tag_options import TagOptions
from track_transfer.datasets.tags import TaggedImage, TagTable
from track_transfer.datasets.video_discovery import find_videos
from track_transfer.datasets.videos import Frame, Video, read_frame_rate
from track_transfer.errors import InputProblemsError, UnreadableFileError
from track_transfer.structures.sizes import limit_long_side
from track_transfer.utils.files import hash_values, write_text
from track_transfer.utils.progress import show_progress
from track_transfer.utils.skipped_inputs import skip_logger
from track_transfer.utils.versioned_json import read_versioned_json

INDEX_FILE, CLIP_DIRECTORY = ".index.json", ".clips"
DEFAULT_FPS, MIN_FRAMES_PER_VIDEO = 1.0, 8
# A frame is a near-duplicate of the last one kept if no pixel of its thumbnail differs by more than this, of 255.
THUMBNAIL_SIZE, DUPLICATE_DIFFERENCE = (64, 48), 8
CLIPS_PER_CLASS, CLIP_FRAMES, CLIP_SIDE = 8, 150, 640
JPEG_QUALITY = 92


class _SampledVideo(BaseModel):
    """`frames` holds each image's name, seconds and labels, and `clips` each clip's name and class."""

    key: str
    group: str
    frames: list[tuple[str, float, list[str] | None]] = []
    clips: list[tuple[str, str]] = []


class _FrameIndex(BaseModel):
    format: int = 1
    description: str = ""
    videos: dict[str, _SampledVideo] = {}


@dataclass(frozen=True)
class _Clip:
    """`start` and `end` are in the unit of the video's intervals."""

    video_name: str
    class_name: str
    start: float
    end: float


def read_video_tags(videos: Path, tags: Path | None, options: TagOptions) -> tuple[list[VideoTags], str]:
    """From a table of intervals, or else from each video's directory. Also returns a description of the source."""
    video_files = find_videos(videos)
    if tags:
        return read_interval_tags(tags, video_files, options)
    depth, result = options.class_depth or 1, []
    for video in video_files:
        is_frame_directory = video.path.is_dir() and video.path != videos  # It may be the class directory itself.
        directories = video.name.split("/")[: None if is_frame_directory else -1]
        try:
            labels = interpret_tags([directories[depth - 1]], options) if len(directories) >= depth else None
        except ValueError as error:
            raise InputProblemsError([f"{video.path}: {error}"]) from None
        result.append(VideoTags(video, gap_labels=labels))
    return result, f"the directory names in {videos.name}/"


def write_frames(directory: Path, videos: Sequence[VideoTags], description: str, fps: float | None) -> None:
    """Bring `directory` up to date. A video is decoded only if its content or its tags have changed."""
    if not is_output_directory(directory) and any(directory.glob("*")):
        raise InputProblemsError([f"{directory}: holds files that track_transfer did not write. Move it away."])
    directory.mkdir(parents=True, exist_ok=True)
    (directory / OUTPUT_MARKERS).touch()
    index, clips = _read_index(directory), _select_clips(videos)
    index.description, names = description, {tags.video.name for tags in videos}

    def remove_video(name: str) -> None:
        if sampled := index.videos.pop(name, None):
            write_text(directory / INDEX_FILE, index.model_dump_json())
            for frame_name, *_ in sampled.frames:
                (directory / frame_name).unlink(missing_ok=True)
        shutil.rmtree(directory / CLIP_DIRECTORY / name, ignore_errors=True)

    for name in index.videos.keys() - names:
        remove_video(name)
    for tags in videos:
        name, video_clips = tags.video.name, [clip for clip in clips if clip.video_name == tags.video.name]
        spans = [(span.start, span.end, _list_labels(span.labels)) for span in tags.intervals]
        inputs = spans, _list_labels(tags.gap_labels), tags.in_frames, tags.group, list(map(vars, video_clips)), fps
        try:
            key = hash_values(tags.video.digest(), inputs)
            known = index.videos.get(name)
            if not (known and known.key == key and all((directory / row[0]).is_file() for row in known.frames)):
                remove_video(name)
                index.videos[name] = _sample_video(directory, tags, video_clips, fps, key)
        except UnreadableFileError as error:
            skip_logger.warning("Skipping %s", error)
        write_text(directory / INDEX_FILE, index.model_dump_json())


def read_frame_table(directory: Path) -> TagTable:
    """What `write_frames` wrote. A frame's group is that of its video, or else the video itself."""
    index = _read_index(directory)
    images = tuple(
        TaggedImage(name, None if labels is None else frozenset(labels), entry.group or video, FrameOrigin(video, time))
        for video, entry in sorted(index.videos.items())
        for name, time, labels in entry.frames
    )
    if not images:
        raise InputProblemsError([f"{directory}: no frames, since none of the videos can be read"])
    classes = tuple(sorted({label for image in images for label in image.labels or ()}))
    return TagTable(directory, classes, images, description=index.description)


def list_clips(directory: Path) -> list[Video]:
    """The clips that `write_frames` cut from the intervals, each a directory of frames."""
    videos = sorted(_read_index(directory).videos.items())
    return [Video(name, directory / CLIP_DIRECTORY / name, label) for _, entry in videos for name, label in entry.clips]


def _read_index(directory: Path) -> _FrameIndex:
    path = directory / INDEX_FILE
    return read_versioned_json(path, _FrameIndex) if path.is_file() else _FrameIndex()


def _list_labels(labels: frozenset[str] | None) -> list[str] | None:
    return None if labels is None else sorted(labels)


def _select_clips(videos: Sequence[VideoTags]) -> list[_Clip]:
    """A few clips for each class, from the middle of its intervals. Those that show no other class come first."""
    ranked: dict[str, list[tuple[int, str, _Clip]]] = {}
    for tags in videos:
        try:
            length = CLIP_FRAMES / (1 if tags.in_frames else float(read_frame_rate(tags.video)))
        except UnreadableFileError:  # It is reported when it is decoded.
            continue
        for interval in tags.intervals:
            margin = max(0, interval.end - interval.start - length) / 2 if interval.end < math.inf else 0
            start = interval.start + margin
            for label in interval.labels or ():
                clip = _Clip(tags.video.name, label, start, min(interval.end, start + length))
                class_count = len(tags.get_labels((clip.start + clip.end) / 2) or ()) or len(interval.labels or ())
                ranked.setdefault(label, []).append((class_count, hash_values(vars(clip)), clip))
    return [
        clip
        for label in sorted(ranked)
        for *_, clip in sorted(set(ranked[label]), key=lambda row: row[:2])[:CLIPS_PER_CLASS]
    ]


def _sample_video(
    directory: Path, tags: VideoTags, clips: Sequence[_Clip], fps: float | None, key: str
) -> _SampledVideo:
    video, sampled = tags.video, _SampledVideo(key=key, group=tags.group)
    frame_count, duration = read_extent(video) or (None, math.inf)
    fps = fps or max(DEFAULT_FPS, MIN_FRAMES_PER_VIDEO / duration)
    clip_classes, last_step, last_labels, last_thumbnail = {}, -1, None, None
    for frame, seconds in show_progress(sample_frames(video), f"Frames of {video.name}", frame_count):
        position = frame.index if tags.in_frames else seconds + TIMESTAMP_TOLERANCE_SECONDS
        for number, clip in enumerate(clips):
            if clip.start <= position < clip.end:
                clip_classes[clip_name := f"{video.name}/clip_{number}"] = clip.class_name
                _write_frame(directory / CLIP_DIRECTORY / clip_name / f"{frame.index:07}.jpg", frame, CLIP_SIDE)
        step = math.floor((seconds + TIMESTAMP_TOLERANCE_SECONDS) * fps)
        if step == last_step:
            continue
        last_step, labels = step, tags.get_labels(position)
        thumbnail = frame.read_pixels(THUMBNAIL_SIZE).astype(np.int16)
        is_duplicate = last_thumbnail is not None and np.abs(thumbnail - last_thumbnail).max() <= DUPLICATE_DIFFERENCE
        if labels != last_labels or not is_duplicate:
            name = f"{video.name}/{frame.index:06}_{seconds:.3f}s.jpg"
            _write_frame(directory / name, frame, max(frame.size))
            sampled.frames.append((name, round(seconds, 3), _list_labels(labels)))
            last_labels, last_thumbnail = labels, thumbnail
    sampled.clips = sorted(clip_classes.items())
    return sampled


def _write_frame(path: Path, frame: Frame, long_side: int) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(frame.read_pixels(limit_long_side(frame.size, long_side))).save(path, quality=JPEG_QUALITY)
