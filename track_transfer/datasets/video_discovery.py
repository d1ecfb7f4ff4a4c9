"""Finding the videos in a directory and the class of each."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path, PurePosixPath

from track_transfer.datasets.images import IMAGE_SUFFIXES
from track_transfer.datasets.names import (
    SIDECAR_SUFFIXES,
    format_examples,
    format_suggestion,
    has_suffix,
    list_files,
    match_class,
    natural_sort_key,
)
from track_transfer.datasets.video_datasets import find_youtube_bb_tables, find_youtube_objects_shots, tag_youtube_bb
from track_transfer.datasets.videos import Video
from track_transfer.errors import InputProblemsError
from track_transfer.utils.skipped_inputs import skip_logger

VIDEO_SUFFIXES = frozenset(
    {".mp4", ".m4v", ".mov", ".avi", ".mkv", ".webm", ".gif", ".mpg", ".mpeg"}
    | {".wmv", ".asf", ".flv", ".3gp", ".mts", ".m2ts", ".ts", ".ogv", ".mxf"}
    | {".3g2", ".f4v", ".qt", ".vob", ".mod", ".tod", ".m2t", ".divx", ".rm", ".rmvb", ".nut", ".dav"}
    # Raw streams, as security cameras and single-board computers record them.
    | {".h264", ".264", ".avc", ".h265", ".265", ".hevc", ".mjpeg", ".mjpg", ".m1v", ".m2v", ".mpv"}
    | {".dv", ".ivf", ".obu", ".y4m"}
)


def find_videos(root: Path, classes: Sequence[str] | None = None, other_classes: Sequence[str] = ()) -> list[Video]:
    """The videos below `root`, in natural order.

    With `classes`, each must lie in the directory of one, or of one of the `other_classes`, whose videos are left out.
    Without, videos get no class, and `root` may itself be a video.
    """
    if not root.exists():
        raise InputProblemsError([f"{root}: no such file or directory"])
    videos = find_youtube_objects_shots(root) or _list_videos(root)
    if not videos:
        raise InputProblemsError([f"{root}: holds no video files or directories of frames"])
    if classes is None:
        return [replace(video, class_name=None) for video in videos]
    if tables := find_youtube_bb_tables(root):
        videos = tag_youtube_bb(videos, tables)
    if all(video.class_name for video in videos):
        return _from_class(root, videos, classes)
    return _assign_directory_classes(root, videos, classes, other_classes)


def _list_videos(root: Path) -> list[Video]:
    if not root.is_dir():
        return [Video(root.name, root, None)]
    files, media_suffixes = [], VIDEO_SUFFIXES | IMAGE_SUFFIXES
    unsupported = []
    for name in list_files(root):
        if has_suffix(name, media_suffixes):
            files.append(name)
        elif not has_suffix(name, SIDECAR_SUFFIXES):
            unsupported.append(name)
    if unsupported:
        skip_logger.warning(
            "Skipping files in %s that have no known video suffix: %s", root, format_examples(unsupported)
        )
    videos = {PurePosixPath(name) for name in files if has_suffix(name, VIDEO_SUFFIXES)}
    directories = {PurePosixPath(name).parent for name in files if not has_suffix(name, VIDEO_SUFFIXES)}
    # Images that lie beside videos are covers or thumbnails, not frames.
    directories -= {parent for video in videos | directories for parent in video.parents}
    if PurePosixPath() in directories:
        return [Video(root.resolve().name, root, None)]
    return [Video(name, root / name, None) for name in sorted(map(str, videos | directories), key=natural_sort_key)]


def _from_class(root: Path, videos: list[Video], classes: Sequence[str]) -> list[Video]:
    """A published dataset makes no typing errors, so its further classes are simply left out."""
    spelling = {name: match_class(name, classes) for name in {video.class_name for video in videos} if name}
    kept = [replace(video, class_name=name) for video in videos if (name := spelling.get(video.class_name or ""))]
    if not kept:
        raise InputProblemsError([f"{root}: no video shows any of the classes: {', '.join(classes)}"])
    return kept


def _assign_directory_classes(
    root: Path, videos: list[Video], classes: Sequence[str], others: Sequence[str]
) -> list[Video]:
    known = [*classes, *others]
    tagged, problems = [], []
    for video in videos:
        directory, slash, _ = video.name.partition("/")
        if video.path == root or not (slash or video.path.is_dir()):
            problems.append(
                f"{video.path}: not in a class directory. Videos go in VIDEOS/<class>/: {', '.join(classes)}."
            )
        elif (class_name := match_class(directory, known)) is None:
            hint = format_suggestion(directory, known) or f" The classes are: {', '.join(classes)}."
            problems.append(f"{root / directory}: no image is tagged '{directory}'.{hint}")
        elif class_name in classes:
            tagged.append(replace(video, class_name=class_name))
    if problems:
        raise InputProblemsError(list(dict.fromkeys(problems)))
    return tagged
