import cv2
import numpy as np
import pytest
import tifffile
from PIL import Image
from test_images import STORED, UPRIGHT, compute_difference

from track_transfer.datasets.images import is_portable, read_image, read_image_size
from track_transfer.errors import UnreadableFileError


def make_narrow_band(background, contrast, dtype):
    values = background + np.random.default_rng(0).uniform(0, abs(contrast) / 20, (64, 96))
    values[20:40, 30:60] += contrast
    return values.astype(dtype)


def assert_bright_object_on_dark_background(path):
    pixels = read_image(path).pixels
    assert pixels[20:40, 30:60].min() > 220
    assert pixels[45:].max() < 30


@pytest.mark.parametrize(
    ("suffix", "background", "contrast", "dtype"),
    [
        (".png", 29000, 400, np.uint16),
        (".pgm", 29000, 400, np.uint16),
        (".tif", 7900, 300, np.uint16),
        (".tif", -2000, 400, np.int16),
        (".tif", 10**6, 5000, np.int32),
        (".tif", 293.0, 8, np.float32),
        (".tif", -12.0, 8, np.float32),
        (".tif", 0.001, 0.01, np.float32),
    ],
)
def test_narrow_value_range_is_stretched(tmp_path, suffix, background, contrast, dtype):
    cv2.imwrite(path := tmp_path / f"a{suffix}", make_narrow_band(background, contrast, dtype))
    assert_bright_object_on_dark_background(path)


@pytest.mark.parametrize(("dtype", "no_data"), [(np.uint16, 0), (np.float32, np.nan), (np.float32, -9999)])
def test_hot_pixels_and_no_data_border_do_not_set_the_range(tmp_path, dtype, no_data):
    values = make_narrow_band(29000, 400, dtype)
    values[:5], values[10, 10:12] = no_data, 60000
    cv2.imwrite(path := tmp_path / "a.tif", values)
    assert_bright_object_on_dark_background(path)


def test_noise_of_empty_scene_is_not_amplified(tmp_path):
    cv2.imwrite(path := tmp_path / "a.png", make_narrow_band(29000, 400, np.uint16)[45:])
    assert read_image(path).pixels.max() < 30


def test_white_is_zero_tiff_is_inverted(tmp_path):
    tifffile.imwrite(path := tmp_path / "a.tif", make_narrow_band(29000, -400, np.uint16), photometric="miniswhite")
    assert_bright_object_on_dark_background(path)


@pytest.mark.parametrize("suffix", [".png", ".tif", ".ppm"])
@pytest.mark.parametrize("bit_depth", [8, 10, 12, 14, 16])
def test_16_bit_color_is_scaled_by_sensor_bit_depth(tmp_path, suffix, bit_depth):
    cv2.imwrite(path := tmp_path / f"é{suffix}", UPRIGHT[..., ::-1].astype(np.uint16) << (bit_depth - 8))
    assert compute_difference(read_image(path).pixels, UPRIGHT) < 1.5
    assert not is_portable(path)


@pytest.mark.parametrize("options", [{"byteorder": ">"}, {"tile": (16, 16)}, {"planarconfig": "separate"}])
@pytest.mark.parametrize("compression", [None, "zlib"])
def test_16_bit_tiff_layouts_give_same_pixels(tmp_path, options, compression):
    values = UPRIGHT.astype(np.uint16) << 4
    values = values.transpose(2, 0, 1) if "planarconfig" in options else values
    tifffile.imwrite(path := tmp_path / "a.tif", values, photometric="rgb", compression=compression, **options)
    assert compute_difference(read_image(path).pixels, UPRIGHT) < 1.5


@pytest.mark.parametrize("orientation", STORED)
def test_16_bit_color_orientation_is_applied(tmp_path, orientation):
    values = STORED[orientation].astype(np.uint16) << 4
    tifffile.imwrite(path := tmp_path / "a.tif", values, photometric="rgb", extratags=[(274, "H", 1, orientation)])
    assert read_image_size(path) == (96, 64)
    assert compute_difference(read_image(path).pixels, UPRIGHT) < 1.5


def test_16_bit_transparency_becomes_white(tmp_path):
    values = np.dstack([UPRIGHT[..., ::-1].astype(np.uint16) << 4, np.full((64, 96), 65535, np.uint16)])
    values[:8, :, 3] = 0
    cv2.imwrite(path := tmp_path / "a.png", values)
    pixels = read_image(path).pixels
    assert (pixels[:8] == 255).all() and compute_difference(pixels[8:], UPRIGHT[8:]) < 1.5


@pytest.mark.parametrize("suffix", [".tif", ".gif", ".png", ".webp"])
def test_unused_pages_are_reported_once(tmp_path, caplog, suffix):
    first, second = Image.fromarray(UPRIGHT), Image.fromarray(255 - UPRIGHT)
    first.save(path := tmp_path / f"burst{suffix}", save_all=True, append_images=[second])
    read_image_size(path)
    assert compute_difference(read_image(path).pixels, UPRIGHT) < 8
    assert caplog.text.count(f"burst{suffix} has several pages or frames, and only the first is used") == 1


def test_tiff_thumbnail_is_not_reported_as_page(tmp_path, caplog):
    tifffile.imwrite(path := tmp_path / "a.tif", UPRIGHT)
    tifffile.imwrite(path, UPRIGHT[::4, ::4], append=True, subfiletype=1)
    assert (read_image(path).pixels == UPRIGHT).all()
    assert not caplog.text


def test_pixel_limit_is_checked_from_header(tmp_path):
    (path := tmp_path / "a.pgm").write_bytes(b"P5 10001 10000 255 ")
    with pytest.raises(UnreadableFileError, match=r"a\.pgm: more than the limit of 100 megapixels"):
        read_image(path)
