import struct
import zlib

import numpy as np
import pytest
from PIL import Image

from track_transfer.datasets.images import find_images, get_image_directory, read_image, read_image_size, resize_image
from track_transfer.errors import InputProblemsError, UnreadableFileError

UPRIGHT = np.array([[(220, 30, 30), (30, 220, 30)], [(30, 30, 220), (230, 230, 230)]], np.uint8)
UPRIGHT = UPRIGHT.repeat(32, 0).repeat(48, 1)
# How a camera stores the upright image under each EXIF orientation.
STORED = {
    1: UPRIGHT,
    2: UPRIGHT[:, ::-1],
    3: UPRIGHT[::-1, ::-1],
    4: UPRIGHT[::-1],
    5: UPRIGHT.swapaxes(0, 1),
    6: np.rot90(UPRIGHT),
    7: UPRIGHT[::-1, ::-1].swapaxes(0, 1),
    8: np.rot90(UPRIGHT, -1),
}


def compute_difference(first, second):
    return np.abs(first.astype(float) - second).mean()


@pytest.mark.parametrize("suffix", [".jpg", ".png", ".tiff", ".webp", ".heic", ".avif"])
@pytest.mark.parametrize("orientation", STORED)
def test_image_orientation_is_applied(tmp_path, suffix, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    Image.fromarray(STORED[orientation]).save(path := tmp_path / f"a{suffix}", exif=exif.tobytes())
    image = read_image(path)
    assert image.size == read_image_size(path) == (96, 64)
    assert compute_difference(image.pixels, UPRIGHT) < 8
    assert image.pixels.flags.writeable and image.pixels.dtype == np.uint8


@pytest.mark.parametrize(
    ("name", "mode", "stored", "expected"),
    [
        ("grey.jpg", "L", 100, (100, 100, 100)),
        ("cmyk.jpg", "CMYK", (0, 255, 255, 0), (255, 0, 0)),
        ("clear.png", "RGBA", (9, 9, 9, 0), (255, 255, 255)),
        ("palette.png", "P", (200, 40, 10), (200, 40, 10)),
        ("sixteen_bits.png", "I;16", 0xC000, (191, 191, 191)),
        ("twelve_bits.tif", "I;16", 0xC00, (191, 191, 191)),
        ("float.tif", "F", 0.75, (191, 191, 191)),
        ("bilevel.bmp", "1", 1, (255, 255, 255)),
    ],
)
def test_all_image_modes_convert_to_rgb(tmp_path, name, mode, stored, expected):
    Image.new(mode, (12, 8), stored).save(tmp_path / name)
    pixels = read_image(tmp_path / name).pixels
    assert pixels.shape == (8, 12, 3)
    assert compute_difference(pixels, expected) < 2


def test_image_format_is_detected_from_content(tmp_path):
    Image.fromarray(UPRIGHT).save(tmp_path / "a.jpg", format="PNG")
    assert (read_image(tmp_path / "a.jpg").pixels == UPRIGHT).all()


@pytest.mark.parametrize("suffix", [".jpg", ".png"])
@pytest.mark.parametrize("size", [(1001, 667), (2000, 3), (40, 901), (12, 12), (199, 100)])
def test_reduced_decoding_is_at_least_requested_long_side(tmp_path, suffix, size):
    Image.new("RGB", size).save(path := tmp_path / f"a{suffix}")
    image = read_image(path, long_side=100)
    assert image.size == size
    assert min(100, max(size)) <= max(image.pixels.shape[:2]) < 200


def test_unreadable_image_error_reports_path_and_cause(tmp_path):
    Image.fromarray(np.random.default_rng(0).integers(0, 255, (99, 99, 3), np.uint8)).save(intact := tmp_path / "a.jpg")
    header = b"IHDR" + struct.pack(">IIBBBBB", 20_000, 30_000, 8, 2, 0, 0, 0)
    oversized = b"\x89PNG\r\n\x1a\n\0\0\0\r" + header + struct.pack(">I", zlib.crc32(header)) + b"\0\0\0\0IDAT"
    causes = {
        b"": "empty",
        b"hello": "not an image",
        intact.read_bytes()[:3000]: "truncated",
        oversized: "100 megapixels",
    }
    for content, cause in causes.items():
        (tmp_path / "bad.jpg").write_bytes(content)
        with pytest.raises(UnreadableFileError, match=rf"bad\.jpg: .*{cause}"):
            read_image(tmp_path / "bad.jpg")
    with pytest.raises(UnreadableFileError, match=r"gone\.jpg"):
        read_image_size(tmp_path / "gone.jpg")


def test_image_discovery_follows_symlinks_and_skips_unrelated_files(tmp_path):
    root = tmp_path / "photos"
    for name in [
        "10.jpg",
        "2.JPG",
        "été 1.heic",
        "._2.jpg",
        "Thumbs.db",
        ".cache/a.jpg",
        "__MACOSX/a.jpg",
        "../b/c.png",
    ]:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).touch()
    (root / "linked").symlink_to(tmp_path / "b")
    (root / "linked" / "loop").symlink_to(root)
    assert find_images(root) == ["2.JPG", "10.jpg", "linked/c.png", "été 1.heic"]
    assert (get_image_directory(root / "10.jpg"), find_images(root / "10.jpg")) == (root, ["10.jpg"])
    with pytest.raises(InputProblemsError, match="no such"):
        find_images(tmp_path / "gone")


def test_downscaling_is_antialiased():
    stripes = np.tile(np.array([0, 255], np.uint8)[:, None], (90, 105, 3))
    small = resize_image(stripes, (10, 4))
    assert small.shape == (4, 10, 3)
    assert np.abs(small - 127.5).max() < 8
