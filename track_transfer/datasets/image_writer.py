"""Writing images without private metadata. Only the pixel data and what defines its colors are kept."""

import re
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image

from track_transfer.datasets.images import EXIF_TRANSPOSES, is_portable
from track_transfer.errors import UnreadableFileError

PNG_SIGNATURE = b"\x89PNG\r\n\x1a\n"
PNG_PIXEL_CHUNKS = {b"IHDR", b"PLTE", b"IDAT", b"IEND", b"tRNS"}
PNG_COLOR_CHUNKS = {b"iCCP", b"sRGB", b"gAMA", b"cHRM", b"cICP", b"mDCV", b"cLLI", b"sBIT"}
# JPEG marker codes (ITU-T T.81, table B.1). 0xC0 to 0xDF are the frame headers, tables and scans.
JPEG_CODING_MARKERS = range(0xC0, 0xE0)
END_OF_IMAGE, START_OF_SCAN, APP0, APP2, APP14 = 0xD9, 0xDA, 0xE0, 0xE2, 0xEE
# Matches no stuffed zero, restart marker or fill byte, so a search skips a scan's entropy-coded data.
JPEG_MARKER = re.compile(rb"\xff[^\x00\x01\xd0-\xd8\xff]")


def can_copy_losslessly(path: Path) -> bool:
    """Whether every tool reads the file's first image as we do, once its metadata is removed."""
    if is_portable(path):
        return True
    with Image.open(path) as image:  # Cameras append previews and depth maps, which makes a JPEG an MPO file.
        return (
            (image.format, image.mode) == ("MPO", "RGB")
            and path.suffix.lower() in {".jpg", ".jpeg"}
            and image.getexif().get(ExifTags.Base.Orientation) not in EXIF_TRANSPOSES
        )


def copy_without_metadata(source: Path, target: Path) -> None:
    """Copy a JPEG or PNG without re-encoding it. Segments are kept by allowlist, and trailing data is dropped."""
    try:
        content = source.read_bytes()
    except OSError as error:
        raise UnreadableFileError(f"{source}: {error.strerror}") from error
    parts = _iter_png_chunks(content) if content.startswith(PNG_SIGNATURE) else _iter_jpeg_segments(content)
    target.write_bytes(b"".join(parts))


def write_jpeg(target: Path, pixels: np.ndarray, source: Path, quality: int) -> None:
    """Encode uint8 H x W x 3 `pixels` that were decoded from `source`, with its ICC profile if that is for RGB."""
    with Image.open(source) as image:
        profile = image.info.get("icc_profile") or b""
    is_rgb_profile = profile[16:20] == b"RGB "  # The color space field of the ICC header.
    Image.fromarray(pixels).save(
        target, "JPEG", quality=quality, subsampling=0, icc_profile=profile if is_rgb_profile else None
    )


def _iter_jpeg_segments(content: bytes) -> Iterator[bytes]:
    yield content[:2]
    offset = 2
    while (match := JPEG_MARKER.search(content, offset)) and (marker := match[0][1]) != END_OF_IMAGE:
        start = match.start()
        offset = start + 2 + int.from_bytes(content[start + 2 : start + 4])
        if marker == START_OF_SCAN:
            following = JPEG_MARKER.search(content, offset)
            offset = following.start() if following else len(content)
        payload = content[start + 4 : offset]
        if marker in JPEG_CODING_MARKERS or (marker == APP2 and payload.startswith(b"ICC_PROFILE\0")):
            yield content[start:offset]
        elif marker == APP0 and payload.startswith(b"JFIF\0"):  # It implies YCbCr. The thumbnail size becomes 0 x 0.
            yield b"\xff\xe0\x00\x10" + payload[:12].ljust(14, b"\0")
        elif marker == APP14 and payload.startswith(b"Adobe"):  # It states the color transform.
            yield b"\xff\xee\x00\x0e" + payload[:12].ljust(12, b"\0")
    yield b"\xff\xd9"


def _iter_png_chunks(content: bytes) -> Iterator[bytes]:
    yield PNG_SIGNATURE
    offset, chunk_type = len(PNG_SIGNATURE), b""
    while offset < len(content) and chunk_type != b"IEND":
        chunk_type = content[offset + 4 : offset + 8]
        end = offset + 12 + int.from_bytes(content[offset : offset + 4])  # Length, type and CRC take 12 bytes.
        if chunk_type in PNG_PIXEL_CHUNKS or chunk_type in PNG_COLOR_CHUNKS:
            yield content[offset:end]
        offset = end
