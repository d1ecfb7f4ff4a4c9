"""Published video datasets whose videos are not filed by class name: YouTube-BB and YouTube-Objects 2."""

import csv
from collections import defaultdict
from dataclasses import replace
from pathlib import Path, PurePosixPath

from scipy.io import loadmat
from scipy.io.matlab import MatReadError

from track_transfer.datasets.images import find_images
from track_transfer.datasets.text_files import open_text
from track_transfer.datasets.videos import Video
from track_transfer.errors import InputProblemsError
from track_transfer.utils.fingerprints import add_dependency
from track_transfer.utils.skipped_inputs import skip_logger

YOUTUBE_BB_TABLES = ("yt_bb_*.csv", "youtube_boundingboxes_*.csv")


def find_youtube_bb_tables(root: Path) -> list[Path]:
    """The tables inside `root`, or the one beside it that shares its name, as the usual downloader leaves them."""
    directory = root.absolute()
    add_dependency(directory.parent / f"{directory.name}.csv")
    inside = sorted(path for pattern in YOUTUBE_BB_TABLES for path in directory.glob(pattern))
    return inside or [
        path for pattern in YOUTUBE_BB_TABLES for path in directory.parent.glob(pattern) if path.stem == directory.name
    ]


def tag_youtube_bb(video_records: list[Video], tables: list[Path]) -> list[Video]:
    """Give each video its class. Videos are named `<video>+<class id>+<object id>`, whole videos just `<video>`."""
    stems = {video_record: PurePosixPath(video_record.name).stem for video_record in video_records}
    videos = {stem.partition("+")[0] for stem in stems.values()}
    classes = defaultdict[str, dict[str, str]](dict)
    for table in tables:
        with open_text(table) as file:
            for number, row in enumerate(csv.reader(file), 1):
                if row and len(row) < 5:
                    raise InputProblemsError(
                        [f"{table}, row {number}: not a row of YouTube-BB, which has 5 or 10 cells"]
                    )
                if row and row[0] in videos and "present" in row[4:6]:
                    video, _, class_id, class_name = row[:4]
                    classes[video][class_id] = class_name

    tagged = []
    for video_record, stem in stems.items():
        video, *ids = stem.split("+")
        names = [name for class_id, name in classes[video].items() if not ids or class_id == ids[0]]
        if len(names) == 1:
            tagged.append(replace(video_record, class_name=names[0]))
    if untagged := len(video_records) - len(tagged):
        skip_logger.warning("Leaving out %d videos for which %s gives no single class", untagged, tables[0].name)
    return tagged


def find_youtube_objects_shots(root: Path) -> list[Video]:
    """Version 2 keeps all frames of a class in one directory, and each shot's first and last number in `Ranges`."""
    videos = []
    for table in sorted(root.glob("Ranges/ranges_*.mat")):
        class_name = table.stem.removeprefix("ranges_")
        directory = next((path for path in (root / class_name, root / "videos" / class_name) if path.is_dir()), None)
        if directory is None:  # Each class is a separate download.
            continue
        try:
            ranges = loadmat(table)["ranges"][:2].T.astype(int).tolist()
        except (MatReadError, OSError, ValueError, KeyError) as error:
            raise InputProblemsError([f"{table}: not a table of YouTube-Objects shots ({error})"]) from None
        frames = {int(stem): name for name in find_images(directory) if (stem := PurePosixPath(name).stem).isdecimal()}
        for shot, (first, last) in enumerate(ranges, 1):
            if names := tuple(frames[number] for number in range(first, last + 1) if number in frames):
                videos.append(Video(f"{class_name}/shot{shot:04}", directory, class_name, names))
    return videos
