from fractions import Fraction

import av
import numpy as np
import pytest
from test_videos import assert_numbered, create_files, encode_video, make_numbered_frames

from track_transfer.datasets.video_discovery import find_videos
from track_transfer.datasets.videos import Video, read_frame_rate, read_frames
from track_transfer.errors import UnreadableFileError


def encode_planes(path, planes, pixel_format, codec, **context_attributes):
    frame = av.VideoFrame.from_ndarray(planes, format=pixel_format)
    with av.open(path, "w") as container:
        stream = container.add_stream(codec, 24, width=frame.width, height=frame.height, pix_fmt=pixel_format)
        for name, value in context_attributes.items():
            setattr(stream.codec_context, name, value)
            setattr(frame, name, value)
        container.mux(stream.encode(frame) + stream.encode())
    return Video(path.name, path, None)


@pytest.mark.parametrize(
    ("name", "codec", "pixel_format"),
    [
        ("a.h264", "libx264", "yuv420p"),
        ("a.264", "libx264", "yuv420p"),
        ("a.hevc", "libx265", "yuv420p"),
        ("a.mjpeg", "mjpeg", "yuvj420p"),
        ("a.m2v", "mpeg2video", "yuv420p"),
        ("a.ivf", "libvpx", "yuv420p"),
        ("a.y4m", "rawvideo", "yuv420p"),
    ],
)
def test_raw_stream_is_discovered_and_decoded(tmp_path, name, codec, pixel_format):
    encode_video(tmp_path / name, make_numbered_frames(), codec, pixel_format)
    (video,) = find_videos(tmp_path)
    assert_numbered(video, (64, 48))
    assert codec == "mjpeg" or read_frame_rate(video) == Fraction(24)  # Motion JPEG stores no rate.


def test_files_of_unknown_type_are_reported(tmp_path, caplog):
    create_files(tmp_path, "cat/a.mp4", "cat/a.srt", "cat/b.braw")
    assert [video.name for video in find_videos(tmp_path)] == ["cat/a.mp4"]
    assert "cat/b.braw" in caplog.text and "a.srt" not in caplog.text


@pytest.mark.parametrize("turns", range(4))
@pytest.mark.parametrize("mirror_axis", [0, 1])
def test_mirrored_display_matrix_is_applied(tmp_path, turns, mirror_axis):
    # A player rotates counterclockwise, and then mirrors.
    stored = (np.rot90(np.flip(pixels, mirror_axis), -turns) for pixels in make_numbered_frames())
    flips = {"vflip": mirror_axis == 0, "hflip": mirror_axis == 1}
    assert_numbered(encode_video(tmp_path / "selfie.mp4", stored, rotation=90 * turns, flips=flips), (64, 48))


@pytest.mark.parametrize(
    ("colorspace", "color_range", "samples"),
    [
        (8, 2, (100, 88, 188)),  # YCgCo: Y = (R + 2 G + B) / 4, Cg = G - Y, Co = (R - B) / 2.
        (8, 1, (102, 94, 180)),
        (10, 2, (98, 118, 197)),  # BT.2020.
        (3, 2, (104, 114, 196)),  # The reserved value is read as BT.601.
    ],
)
def test_unusual_color_space_is_converted(tmp_path, colorspace, color_range, samples):
    planes = np.array(samples, np.uint8)[:, None, None].repeat(48, 1).repeat(64, 2)
    video = encode_planes(
        tmp_path / "a.mp4", planes, "yuv444p", "libx264", colorspace=colorspace, color_range=color_range
    )
    (frame,) = read_frames(video)
    for size in (None, (20, 14)):
        assert frame.read_pixels(size)[5, 5].tolist() == pytest.approx([200, 60, 80], abs=5)


def test_unsupported_color_space_error_names_file(tmp_path):
    video = encode_planes(tmp_path / "a.mp4", np.zeros((3, 48, 64), np.uint8), "yuv444p", "libx264", colorspace=14)
    with pytest.raises(UnreadableFileError, match=r"a\.mp4: .*color space 14"):
        next(read_frames(video))


def test_narrow_16_bit_video_is_stretched(tmp_path):
    values = np.full((48, 64), 29000, np.uint16)
    values[:16] = 29400
    (frame,) = read_frames(encode_planes(tmp_path / "thermal.mkv", values, "gray16le", "ffv1"))
    for size in (None, (32, 24)):
        assert frame.read_pixels(size)[[0, -1], 0].tolist() == [[255] * 3, [0] * 3]


def test_frame_pixel_limit_is_checked_from_header(tmp_path):
    (path := tmp_path / "a.y4m").write_bytes(b"YUV4MPEG2 W8000 H5000 F24:1 Ip C420\nFRAME\n")
    with pytest.raises(UnreadableFileError, match=r"a\.y4m: frames exceed the limit of 36 megapixels"):
        next(read_frames(Video(path.name, path, None)))
