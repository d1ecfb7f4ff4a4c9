import shutil
from fractions import Fraction

import av
import numpy as np
import pytest
from PIL import Image
from scipy.io import savemat

from track_transfer.datasets.video_discovery import find_videos
from track_transfer.datasets.video_writer import write_video
from track_transfer.datasets.videos import Video, read_frame_rate, read_frames
from track_transfer.errors import InputProblemsError, UnreadableFileError

LEVELS = list(range(20, 220, 20))


def make_numbered_frames(width=64, height=48):
    """Each frame has its own grey level, and a red top left corner."""
    for level in LEVELS:
        pixels = np.full((height, width, 3), level, np.uint8)
        pixels[:16, :16] = (255, 0, 0)
        yield pixels


def encode_video(
    path,
    frames,
    codec="libx264",
    pix_fmt="yuv420p",
    times=range(999),
    rotation=0,
    aspect=None,
    options=None,
    flips=None,
):
    frames = list(frames)
    with av.open(path, "w", options=options) as container:
        stream = container.add_stream(codec, 24)
        stream.codec_context.height, stream.codec_context.width = frames[0].shape[:2]
        stream.codec_context.pix_fmt = pix_fmt
        if rotation or flips:
            stream.set_display_rotation(rotation, **flips or {})
        if aspect:
            stream.codec_context.sample_aspect_ratio = aspect
        for pixels, time in zip(frames, times, strict=False):
            frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(pixels), format="rgb24")
            frame.pts, frame.time_base = time, Fraction(1, 24)
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return Video(path.name, path, None)


def assert_numbered(video, size):
    frames = list(read_frames(video))  # Pixels are asked for only after the file has been closed.
    assert [(frame.index, frame.size) for frame in frames] == [(index, size) for index in range(len(LEVELS))]
    for frame, level in zip(frames, LEVELS, strict=True):
        full, small = frame.read_pixels(), frame.read_pixels((20, 14))
        assert (full.shape, small.shape) == ((size[1], size[0], 3), (14, 20, 3))
        assert full.flags.writeable and full.flags.c_contiguous
        for pixels in (full, small):
            assert pixels[1, 1].tolist() == pytest.approx([255, 0, 0], abs=25)
            assert pixels[-2, -2].tolist() == pytest.approx([level] * 3, abs=6)


def create_files(root, *names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).touch()


def get_classes(videos):
    return {video.name: video.class_name for video in videos}


@pytest.mark.parametrize(
    ("name", "size", "settings"),
    [
        ("12:30 plain.mp4", (64, 48), {}),
        ("100%d odd.mp4", (67, 49), {"pix_fmt": "yuv444p"}),
        ("ten_bits.mov", (64, 48), {"pix_fmt": "yuv420p10le"}),
        ("vp9.webm", (64, 48), {"codec": "libvpx-vp9"}),
        ("variable.mp4", (64, 48), {"times": [0, 1, 2, 3, 9, 15, 21, 22, 40, 41]}),
        ("gaps.avi", (64, 48), {"codec": "mjpeg", "pix_fmt": "yuvj420p", "times": range(0, 30, 3)}),
    ],
)
def test_frames_are_decoded_once_and_in_order(tmp_path, caplog, name, size, settings):
    assert_numbered(encode_video(tmp_path / name, make_numbered_frames(*size), **settings), size)
    assert not caplog.text


@pytest.mark.parametrize("turns", [1, 2, -1])
def test_video_rotation_is_applied(tmp_path, turns):
    stored = (np.rot90(pixels, -turns) for pixels in make_numbered_frames())
    assert_numbered(encode_video(tmp_path / "phone.mp4", stored, rotation=90 * turns), (64, 48))


def test_sample_aspect_ratio_is_applied(tmp_path):
    assert_numbered(encode_video(tmp_path / "dv.mp4", make_numbered_frames(), aspect=Fraction(3, 2)), (96, 48))


def test_gif_is_decoded_as_video(tmp_path):
    first, *rest = map(Image.fromarray, make_numbered_frames())
    first.save(tmp_path / "a.gif", save_all=True, append_images=rest, duration=100, loop=0)
    assert_numbered(*find_videos(tmp_path / "a.gif"), (64, 48))


def test_frame_directory_is_decoded_as_video(tmp_path):
    (directory := tmp_path / "shot").mkdir()
    for index, pixels in enumerate(make_numbered_frames(), 1):
        Image.fromarray(pixels).save(directory / f"{index}.png")
    (video,) = find_videos(directory)
    assert video.name == "shot"
    assert_numbered(video, (64, 48))

    (copy,) = find_videos(shutil.copytree(directory, tmp_path / "copy"))
    assert copy.digest() == video.digest()
    (copy.path / "3.png").write_bytes(b"")
    assert copy.digest() != video.digest()
    assert [frame.index for frame in read_frames(copy)] == [0, 1, 3, 4, 5, 6, 7, 8, 9]


@pytest.mark.parametrize(
    ("name", "options"), [("cut.mp4", {"movflags": "faststart"}), ("cut.mkv", {}), ("cut.avi", {})]
)
def test_truncated_video_yields_leading_frames_and_warns(tmp_path, caplog, name, options):
    noise = np.random.default_rng(0).integers(0, 255, (60, 48, 64, 3), np.uint8)
    video = encode_video(tmp_path / name, noise, options=options)
    video.path.write_bytes(video.path.read_bytes()[: video.path.stat().st_size * 2 // 3])
    assert 20 < len(list(read_frames(video))) < 50
    assert f"{name} is damaged or cut short" in caplog.text


def test_file_without_frames_raises_error_with_path(tmp_path):
    create_files(tmp_path, "empty.mp4", "frames/1.jpg")
    with av.open(str(tmp_path / "sound.mp4"), "w") as container:
        stream = container.add_stream("aac", 8000)
        silence = av.AudioFrame.from_ndarray(np.zeros((1, 2048), np.float32), "fltp", "mono")
        silence.sample_rate = 8000
        container.mux(stream.encode(silence) + stream.encode())
    for video, cause in zip(find_videos(tmp_path), ["not a readable", "no frame", "no video stream"], strict=True):
        with pytest.raises(UnreadableFileError, match=f"{video.name}: .*{cause}"):
            list(read_frames(video))


def test_written_video_preserves_frames_and_frame_rate(tmp_path):
    write_video(tmp_path / "out.mp4", make_numbered_frames(63, 47), Fraction(30000, 1001))
    (video,) = find_videos(tmp_path)
    assert_numbered(video, (64, 48))
    assert read_frame_rate(video) == Fraction(30000, 1001)


def test_video_with_legacy_metadata_encoding_is_decoded(tmp_path):
    write_video(path := tmp_path / "old.mp4", make_numbered_frames(), comment="cafe au lait")
    path.write_bytes(path.read_bytes().replace(b"cafe au lait", "café au lait".encode("latin-1")))
    assert_numbered(Video(path.name, path, None), (64, 48))


def test_directory_names_match_classes_after_normalization(tmp_path):
    create_files(
        tmp_path, "CAT/10.mp4", "CAT/2.MOV", "CAT/cover.jpg", "CAT/._2.MOV", "red_fox/a/1.jpg", "dog/a.mp4", "x.txt"
    )
    videos = find_videos(tmp_path, ["Red fox", "cat"], other_classes=["dog"])
    assert list(get_classes(videos).items()) == [("CAT/2.MOV", "cat"), ("CAT/10.mp4", "cat"), ("red_fox/a", "Red fox")]
    assert {video.class_name for video in find_videos(tmp_path)} == {None}


def test_video_layout_errors_are_aggregated(tmp_path):
    create_files(tmp_path, "cats/a.mp4", "cats/b.mp4", "loose.mp4")
    with pytest.raises(InputProblemsError) as raised:
        find_videos(tmp_path, ["cat", "dog"])
    misspelled_problem, unclassified_problem = raised.value.problems
    assert "Did you mean 'cat'?" in misspelled_problem
    assert "loose.mp4: not in a class directory" in unclassified_problem


@pytest.mark.parametrize("subdirectory", ["", "yt_bb_detection_train"])
def test_youtube_bb_layout_is_parsed(tmp_path, subdirectory):
    names = ["19/AAB6lO-XiKE+19+0.mp4", "7/AAB6lO-XiKE+7+0.mp4", "0/b_c+0+1.mp4", "whole.mp4", "unlisted.mp4"]
    create_files(tmp_path / "yt_bb_detection_train", *names)
    (tmp_path / "yt_bb_detection_train.csv").write_text(
        "AAB6lO-XiKE,238000,19,dog,0,present,0.4,0.5,0.3,0.6\n"
        "AAB6lO-XiKE,238000,7,cat,0,present,0.1,0.2,0.3,0.6\n"
        "b_c,1000,0,person,1,present,0.1,0.2,0.3,0.6\n"
        "whole,0,13,airplane,0,present,0.1,0.2,0.3,0.6\n"
        "whole,0,7,cat,0,absent,-1,-1,-1,-1\n"
    )
    videos = find_videos(tmp_path / subdirectory, ["aeroplane", "cat", "dog"])
    actual = {video.path.name: video.class_name for video in videos}
    assert actual == {"AAB6lO-XiKE+7+0.mp4": "cat", "AAB6lO-XiKE+19+0.mp4": "dog", "whole.mp4": "aeroplane"}


def test_youtube_objects_v1_layout_is_parsed(tmp_path):
    shots = ["cow/data/0001/shots/001", "cow/data/0001/shots/002"]
    create_files(tmp_path, "cow/sets/train.txt", *(f"{shot}/frame0001.jpg" for shot in shots))
    assert get_classes(find_videos(tmp_path, ["cow"])) == dict.fromkeys(shots, "cow")


def test_youtube_objects_v2_layout_is_parsed(tmp_path):
    create_files(
        tmp_path, "Ranges/readme.txt", *(f"{name}/{index:08}.jpg" for name in ("cow", "dog") for index in range(1, 6))
    )
    for name in ("cow", "dog", "train"):
        savemat(tmp_path / "Ranges" / f"ranges_{name}.mat", {"ranges": [[1, 3], [2, 5], [1, 1]]})
    videos = find_videos(tmp_path, ["cow"])
    assert get_classes(videos) == {"cow/shot0001": "cow", "cow/shot0002": "cow"}
    assert [[int(path.stem) for path in video.list_frame_paths()] for video in videos] == [[1, 2], [3, 4, 5]]
