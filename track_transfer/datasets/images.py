"""Finding images and decoding them to upright 8-bit RGB."""

import logging
import math
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from threading import Lock
from typing import cast

import av
import cv2
import numpy as np
import pillow_heif
from PIL import ExifTags, Image, UnidentifiedImageError
from PIL.PngImagePlugin import PngImageFile
from PIL.PpmImagePlugin import PpmImageFile
from PIL.TiffImagePlugin import PHOTOMETRIC_INTERPRETATION, PLANAR_CONFIGURATION, TiffImageFile

from track_transfer.datasets.bit_depth import ROWS_PER_STRIP, estimate_display_range, scale_to_uint8
from track_transfer.datasets.limits import MAX_IMAGE_BYTES, MAX_JPEG_PIXELS, MAX_PIXELS
from track_transfer.datasets.names import list_files
from track_transfer.errors import InputProblemsError, UnreadableFileError
from track_transfer.structures.sizes import Size

logger = logging.getLogger(__name__)

pillow_heif.register_heif_opener()
Image.MAX_IMAGE_PIXELS = MAX_JPEG_PIXELS  # Pillow's own limit would refuse the images of some phones.

SUFFIXES_OF_FORMAT = {
    "JPEG": (".jpg", ".jpeg", ".jpe", ".jfif"),
    "PNG": (".png",),
    "HEIF": (".heic", ".heif", ".hif"),
    "AVIF": (".avif",),
    "WEBP": (".webp",),
    "TIFF": (".tif", ".tiff"),
    "BMP": (".bmp",),
    "GIF": (".gif",),
    "PPM": (".ppm", ".pgm"),
}
IMAGE_SUFFIXES = frozenset(suffix for suffixes in SUFFIXES_OF_FORMAT.values() for suffix in suffixes)
EXIF_TRANSPOSES = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
TRANSPOSED_ORIENTATIONS = range(5, 9)
JPEG_FORMATS = {"JPEG", "MPO"}  # MPO is a JPEG with a preview or a depth map appended.
TIFF_AUXILIARY_PAGE = 0b101  # The bits of NewSubfileType for a reduced copy and for a mask.
LARGE_IMAGE_PIXELS = 25_000_000
_large_image_lock = Lock()  # Threads decode large images in turn, so that the memory does not grow with their number.


@dataclass(frozen=True)
class DecodedImage:
    """`pixels` is uint8 H x W x 3 RGB, upright and possibly reduced; `size` is that of the full upright image."""

    pixels: np.ndarray
    size: Size


def find_images(root: Path) -> list[str]:
    """Names relative to `image_folder(root)`, in natural order."""
    if not root.exists():
        raise InputProblemsError([f"{root}: no such file or directory"])
    return list_files(root, IMAGE_SUFFIXES) if root.is_dir() else [root.name]


def get_image_directory(root: Path) -> Path:
    """The directory that the names from `find_images` start in: a single image may stand in for a directory."""
    return root if root.is_dir() else root.parent


def read_image(path: Path, long_side: int | None = None) -> DecodedImage:
    """With `long_side`, the pixels may be reduced where that is cheap, though never to less than it."""
    with _open_image(path) as image:
        size, orientation = _get_upright_size(image), _get_pending_orientation(image)
        if long_side:
            shrink = min(1, long_side / max(size))
            image.draft(None, (math.ceil(image.width * shrink), math.ceil(image.height * shrink)))
        # A progressive JPEG is buffered at its full size, even when it is reduced.
        pixel_count = math.prod(size if image.info.get("progressive") else image.size)
        with _large_image_lock if pixel_count > LARGE_IMAGE_PIXELS else nullcontext():
            rgb = decode_rgb(image, path)
            if long_side and (factor := max(rgb.size) // long_side) > 1:
                # Unlike `reduce`, this keeps the image's exact extent when a side is no multiple of the factor.
                rgb = rgb.resize((math.ceil(rgb.width / factor), math.ceil(rgb.height / factor)), Image.Resampling.BOX)
            if orientation in EXIF_TRANSPOSES:
                rgb = rgb.transpose(EXIF_TRANSPOSES[orientation])
            if rgb is not image:
                image.close()
            return DecodedImage(_copy_to_array(rgb), size)


def read_image_size(path: Path) -> Size:
    """The upright size, from the header alone."""
    with _open_image(path) as image:
        return _get_upright_size(image)


def is_portable(path: Path) -> bool:
    """Whether any tool reads this file as we do: a plain 8-bit JPEG or PNG, under its proper suffix, stored upright."""
    with _open_image(path) as image:
        return (
            (image.format, path.suffix.lower()) in {("JPEG", ".jpg"), ("JPEG", ".jpeg"), ("PNG", ".png")}
            and image.mode in {"RGB", "L"}
            and not (_is_16_bit_color(image) or image.has_transparency_data)
            and _get_pending_orientation(image) not in EXIF_TRANSPOSES
        )


def resize_image(pixels: np.ndarray, size: Size) -> np.ndarray:
    """H x W (x C) at a new (width, height), antialiased when it shrinks."""
    height, width = pixels.shape[:2]
    shrinks = size[0] < width or size[1] < height
    return cv2.resize(pixels, size, interpolation=cv2.INTER_AREA if shrinks else cv2.INTER_CUBIC)


@contextmanager
def _open_image(path: Path) -> Iterator[Image.Image]:
    try:
        if not (length := path.stat().st_size):
            raise ValueError("the file is empty")
        if length > MAX_IMAGE_BYTES:
            raise ValueError(f"larger than the limit of {MAX_IMAGE_BYTES >> 30} GiB")
        with Image.open(path, formats=list(SUFFIXES_OF_FORMAT)) as image:
            if image.width * image.height > (MAX_JPEG_PIXELS if image.format in JPEG_FORMATS else MAX_PIXELS):
                raise Image.DecompressionBombError
            if image.format not in JPEG_FORMATS and getattr(image, "is_animated", False):
                _warn_about_unused_pages(path)
            yield image
    except UnidentifiedImageError:
        raise UnreadableFileError(f"{path}: not an image in a known format") from None
    except Image.DecompressionBombError:
        limits = f"{MAX_PIXELS // 10**6} megapixels ({MAX_JPEG_PIXELS // 10**6} for JPEG)"
        raise UnreadableFileError(f"{path}: more than the limit of {limits}") from None
    except Exception as error:  # Damaged files make decoders raise nearly every type of exception.
        raise UnreadableFileError(f"{path}: {getattr(error, 'strerror', None) or error}") from error


def _get_pending_orientation(image: Image.Image) -> int:
    """The EXIF orientation that is left for us to apply."""
    if image.format == "TIFF":  # Pillow turns these itself.
        return 1
    # The PNG reader's own `getexif` decodes the whole image, in search of late metadata that viewers ignore.
    return Image.Image.getexif(image).get(ExifTags.Base.Orientation, 1)


def _get_upright_size(image: Image.Image) -> Size:
    return (image.height, image.width) if _get_pending_orientation(image) in TRANSPOSED_ORIENTATIONS else image.size


@cache  # One warning for each file, however often it is read.
def _warn_about_unused_pages(path: Path) -> None:
    with Image.open(path) as image, suppress(EOFError, OSError, SyntaxError, TypeError):  # A later page may be damaged.
        if image.format == "TIFF":
            image.seek(1)
            if image.getexif().get(ExifTags.Base.NewSubfileType, 0) & TIFF_AUXILIARY_PAGE:
                return
    logger.warning("%s has several pages or frames, and only the first is used. Save each as its own image.", path)


def _is_16_bit_color(image: Image.Image) -> bool:
    """Pillow opens these in an 8-bit mode and drops the low byte. Valid only before `image` is loaded."""
    if image.mode not in {"RGB", "RGBA"}:
        return False
    if isinstance(image, TiffImageFile):
        return 16 in image.tag_v2[ExifTags.Base.BitsPerSample]
    if isinstance(image, PngImageFile):
        return ";16" in str(image.tile[0].args)
    # The arguments of the PPM decoders end in the maximum value, unless that is 255.
    return isinstance(image, PpmImageFile) and isinstance(args := image.tile[0].args, tuple) and args[-1] > 255


def decode_rgb(image: Image.Image, path: Path) -> Image.Image:
    if _is_16_bit_color(image):
        image = _decode_16_bit_color(image, path)
    elif image.mode.startswith(("I", "F")):
        values = np.asarray(image)
        gray = scale_to_uint8(values, estimate_display_range(values))
        # Pillow applies TIFF's WhiteIsZero only to samples of up to 8 bits.
        is_inverted = isinstance(image, TiffImageFile) and image.tag_v2.get(PHOTOMETRIC_INTERPRETATION) == 0
        image = Image.fromarray(255 - gray if is_inverted else gray)
    if image.has_transparency_data:
        rgba = image if image.mode == "RGBA" else image.convert("RGBA")
        image = Image.new("RGB", image.size, "white")
        image.paste(rgba, mask=rgba)
    image.load()
    return image if image.mode == "RGB" else image.convert("RGB")


def _decode_16_bit_color(header: Image.Image, path: Path) -> Image.Image:
    """An 8-bit RGB or RGBA image. As from Pillow, a TIFF is upright, and other formats are as stored."""
    orientation = 1  # OpenCV applies the orientation of a TIFF itself.
    if isinstance(header, TiffImageFile) and header.tag_v2.get(PLANAR_CONFIGURATION) == 2:
        # OpenCV misreads a TIFF that has a separate plane for each channel.
        (frame,) = av.CodecContext.create("tiff", "r").decode(av.Packet(path.read_bytes()))
        values: np.ndarray = cast(av.VideoFrame, frame).to_ndarray()
        rgb, orientation = values[..., :3], header.tag_v2.get(ExifTags.Base.Orientation, 1)
    elif (decoded := cv2.imdecode(np.memmap(path, mode="r"), cv2.IMREAD_UNCHANGED)) is not None:
        values, rgb = decoded, decoded[..., 2::-1]
    else:
        raise ValueError("the 16-bit image is damaged or truncated")
    image = Image.fromarray(scale_to_uint8(rgb, estimate_display_range(rgb)))
    if header.mode == "RGBA":
        alpha = values[..., 3]
        image.putalpha(Image.fromarray(scale_to_uint8(alpha, (0, max(1, int(alpha.max()))))))
    return image.transpose(EXIF_TRANSPOSES[orientation]) if orientation in EXIF_TRANSPOSES else image


def _copy_to_array(rgb: Image.Image) -> np.ndarray:
    """uint8 H x W x 3. Copies in strips, since `np.array(rgb)` holds two temporary copies."""
    pixels = np.empty((rgb.height, rgb.width, 3), np.uint8)
    for top in range(0, rgb.height, ROWS_PER_STRIP):
        bottom = min(top + ROWS_PER_STRIP, rgb.height)
        pixels[top:bottom] = np.asarray(rgb.crop((0, top, rgb.width, bottom)))
    return pixels
