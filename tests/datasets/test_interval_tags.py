"""Interval tables, and the frames and clips that are sampled under them."""

import numpy as np
import pytest
from PIL import Image

from track_transfer.datasets import video_frames
from track_transfer.datasets.tag_options import TagOptions
from track_transfer.datasets.video_frames import list_clips, read_frame_table, read_video_tags, write_frames
from track_transfer.datasets.video_writer import write_video
from track_transfer.errors import InputProblemsError

TABLE = "video,start,end,class\na.mp4,1,4,hook\na.mp4,3,5,clip\n"


@pytest.fixture(scope="module")
def videos(tmp_path_factory):
    """In a.mp4, 8 s at 5 frames a second, frame N has the gray level 6 N. still.mp4 never changes."""
    directory = tmp_path_factory.mktemp("videos")
    write_video(directory / "a.mp4", (np.full((48, 64, 3), 6 * index, np.uint8) for index in range(40)), 5)
    write_video(directory / "still.mp4", [np.full((48, 64, 3), 90, np.uint8)] * 40, 5)
    return directory


def sample(videos, directory, table=TABLE, **options):
    (directory / "tags.csv").write_text(table)
    tagged, description = read_video_tags(videos, directory / "tags.csv", TagOptions(**options))
    write_frames(directory / "frames", tagged, description, options.get("fps"))
    return read_frame_table(directory / "frames")


def list_labels(table, video="a.mp4"):
    return [image.labels and "+".join(sorted(image.labels)) for image in table.images if image.origin.video == video]


@pytest.mark.parametrize(
    "table",
    [
        TABLE,
        TABLE.replace(",4,", ",4.00E+00,"),
        "Video;Start time;End time;Label\nA;00:01;0:04;hook\na;0:00:03,0;00:05.000;clip\n",
        "clip,start_frame,end_frame,tags\na.mp4,5,19,hook\na.mp4,15,24,clip\n",
        'file,start (ms),end (ms),class\na.mp4,1000,3000,hook\na.mp4,3000,4000,"hook,clip"\na.mp4,4000,5000,clip\n',
    ],
)
def test_overlaps_give_several_tags_and_gaps_are_negatives(videos, tmp_path, table):
    actual = sample(videos, tmp_path, table)

    assert list_labels(actual) == [set(), "hook", "hook", "clip+hook", "clip", set(), set(), set()]
    assert list_labels(actual, "still.mp4") == [None]


def test_gaps_can_be_unknown(videos, tmp_path):
    assert list_labels(sample(videos, tmp_path, gaps="unknown", fps=0.5)) == [None, "hook", "clip", None]


def test_frames_and_clips_show_their_times(videos, tmp_path):
    table = sample(videos, tmp_path, "video,start,end,class,group\na.mp4,2,3,hook,patient 7\n")

    for image in table.images[:8]:
        assert np.mean(Image.open(table.get_path(image.name))) == pytest.approx(30 * image.origin.timestamp, abs=2.5)
    assert [image.group for image in table.images] == ["patient 7"] * 8 + ["still.mp4"]
    [clip] = list_clips(tmp_path / "frames")
    assert clip.class_name == "hook"
    assert [round(np.mean(Image.open(path)) / 6) for path in clip.list_frame_paths()] == [10, 11, 12, 13, 14]


def test_only_videos_with_changed_intervals_are_decoded_again(videos, tmp_path, monkeypatch):
    sample(videos, tmp_path)
    decoded, sample_frames = [], video_frames.sample_frames
    monkeypatch.setattr(video_frames, "sample_frames", lambda video: decoded.append(video.name) or sample_frames(video))

    table = sample(videos, tmp_path, TABLE + "still.mp4,2,4,saw\n")

    assert decoded == ["still.mp4"]
    assert list_labels(table, "still.mp4") == [set(), "saw", set()]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ("a.mp4,5,30,hook", "ends at 30, but the video has 8 seconds.*--time-unit"),
        ("a.mp4,4,2,hook", r"row 2: the end \(2\) must be after"),
        ("a.mp4,1:75,2,hook", "row 2: '1:75' is not a number of seconds"),
        ('a.mp4,1,"1,500",hook', "row 2: '1,500' could be a decimal or thousands"),
        ("aa.mp4,1,2,hook", "row 2: there is no video 'aa.mp4'. Did you mean 'a.mp4'"),
    ],
)
def test_bad_interval_is_named(videos, tmp_path, row, message):
    with pytest.raises(InputProblemsError, match=message):
        sample(videos, tmp_path, f"video,start,end,class\n{row}\n")
    assert not (tmp_path / "frames").exists()
