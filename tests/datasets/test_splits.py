import numpy as np
import pytest
from PIL import ExifTags, Image

from track_transfer.datasets.images import read_image
from track_transfer.datasets.splits import ImageFingerprint, compute_fingerprint, group_images, select_validation_images


def make_scene(seed):
    pixels = np.random.default_rng(seed).integers(256, size=(18, 24, 3), dtype=np.uint8)
    return Image.fromarray(pixels).resize((320, 240), Image.Resampling.BICUBIC)


def fingerprint_image(directory, name, image, time=None):
    exif = Image.Exif()
    if time:
        exif.get_ifd(ExifTags.IFD.Exif)[ExifTags.Base.DateTimeOriginal] = time
    (directory / name).parent.mkdir(exist_ok=True)
    image.save(directory / name, exif=exif, quality=60)
    return compute_fingerprint(name, directory / name, read_image(directory / name).pixels)


def make_fingerprints(names, group=None):
    hashes = (np.random.default_rng(list(name.encode())).integers(256, size=32, dtype=np.uint8) for name in names)
    return [ImageFingerprint(name, bits, group=group) for name, bits in zip(names, hashes, strict=True)]


def test_resized_copies_and_panning_frames_are_grouped(tmp_path):
    images = {"a.jpg": make_scene(0), "b.jpg": make_scene(1), "z.png": make_scene(0).resize((120, 90))}
    images |= {f"pan{step}.jpg": make_scene(2).crop((4 * step, 0, 240 + 4 * step, 240)) for step in range(9)}
    actual = group_images([fingerprint_image(tmp_path, *item) for item in images.items()])
    assert actual == [["a.jpg", "z.png"], ["b.jpg"], [f"pan{step}.jpg" for step in range(9)]]


def test_bursts_are_grouped_by_exif_or_name(tmp_path):
    times = {
        "a.jpg": "2024:05:01 23:59:59",
        "b.jpg": "2024:05:02 00:00:01",
        "c.jpg": "2024:05:02 00:10:00",
        "d.jpg": "2024:00:00 00:00:00",
        "IMG_20230101_120000.jpg": None,
        "IMG_20230101_120003.jpg": None,
        "other/a.jpg": "2024:05:02 00:00:00",
    }
    images = [fingerprint_image(tmp_path, name, make_scene(seed), times[name]) for seed, name in enumerate(times)]
    assert [group for group in group_images(images) if len(group) > 1] == [["a.jpg", "b.jpg"], list(times)[4:6]]


@pytest.mark.parametrize(
    "pattern", ["cat/v{}.mp4/00{}.jpg", "v{}_mp4-{}_jpg.jpg", "v{}/frame_{}.png", "v{}_frame{}.jpg"]
)
def test_frames_are_grouped_by_video_name(pattern):
    expected = [[pattern.format(video, frame) for frame in range(3)] for video in range(2)]
    assert group_images(make_fingerprints(expected[0] + expected[1])) == expected


@pytest.mark.parametrize("seed", range(10))
def test_large_groups_neither_fill_nor_empty_the_split(seed):
    images = [image for site in "abcde" for image in make_fingerprints([f"{site}{n}.jpg" for n in range(60)], site)]
    selected = select_validation_images(images, 0.2, seed)
    assert len(selected) in (60, 120) and len(selected) == 60 * len({name[0] for name in selected})


def test_added_images_move_no_earlier_image():
    def select_frames(video_count, frame_count):
        names = [f"v{video}.mp4/{frame}.jpg" for video in range(video_count) for frame in range(frame_count)]
        return select_validation_images(make_fingerprints(names), 0.2, 0), set(names)

    (before, earlier_names), (after, _) = select_frames(50, 3), select_frames(80, 5)
    assert before and before == after & earlier_names


def test_single_video_is_not_divided(caplog):
    assert not select_validation_images(make_fingerprints([f"v.mp4/{frame}.jpg" for frame in range(30)]), 0.2, 0)
    assert "only 0 of 30" in caplog.text
