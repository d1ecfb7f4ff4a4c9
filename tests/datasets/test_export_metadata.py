import io
import zlib

import numpy as np
import pytest
import torch
from PIL import ExifTags, Image, ImageCms

from track_transfer.datasets.coco import AnnotationSet, ImageDetections
from track_transfer.datasets.export import export_boxes
from track_transfer.datasets.images import read_image
from track_transfer.structures.boxes import Detections

SECRET = b"PRIVATE"
PROFILE = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
IMAGE = Image.fromarray(np.random.default_rng(0).integers(256, size=(48, 64, 3), dtype=np.uint8))


def encode_image(format, orientation=1, **options):
    exif, buffer = Image.Exif(), io.BytesIO()
    exif[ExifTags.Base.Artist], exif[ExifTags.Base.Orientation] = SECRET.decode(), orientation
    exif.get_ifd(ExifTags.IFD.GPSInfo)[ExifTags.GPS.GPSLatitude] = (51.0, 30.0, 0.0)
    IMAGE.save(buffer, format, exif=exif.tobytes(), icc_profile=PROFILE, xmp=SECRET, comment=SECRET, **options)
    return buffer.getvalue()


def make_segment(marker, payload):
    return bytes([0xFF, marker]) + (len(payload) + 2).to_bytes(2) + payload


def make_chunk(chunk_type, payload):
    return len(payload).to_bytes(4) + chunk_type + payload + zlib.crc32(chunk_type + payload).to_bytes(4)


def export_file(directory, name, content):
    (source := directory / name).write_bytes(content)
    detections = Detections.from_class(0, torch.tensor([[1.0, 1, 9, 9]]), torch.ones(1))
    annotation_set = AnnotationSet(("cat",), (ImageDetections(name, read_image(source).size, detections),))
    export_boxes(annotation_set, directory, directory / "out", "coco")
    [exported] = (directory / "out/images/train").iterdir()
    assert SECRET in content and SECRET not in exported.read_bytes()
    with Image.open(exported) as image:
        assert not image.getexif() and image.info["icc_profile"] == PROFILE and getattr(image, "n_frames", 1) == 1
    return exported


@pytest.mark.parametrize("options", [{}, {"progressive": True}, {"restart_marker_blocks": 1}, {"keep_rgb": True}])
def test_jpeg_loses_metadata_and_keeps_pixels(tmp_path, options):
    content = encode_image("JPEG", **options)
    thumbnail = make_segment(0xE0, b"JFXX\0\x10" + content)
    iptc = make_segment(0xED, b"Photoshop 3.0\0" + SECRET)
    content = content[:2] + thumbnail + iptc + content[2:-2] + make_segment(0xFE, SECRET) + content[-2:] + content
    exported = export_file(tmp_path, "a.jpg", content)
    assert exported.read_bytes().count(b"\xff\xd8") == 1
    np.testing.assert_array_equal(Image.open(exported), Image.open(tmp_path / "a.jpg"))


def test_multi_picture_jpeg_keeps_only_first_image(tmp_path):
    exported = export_file(tmp_path, "a.jpg", encode_image("MPO", save_all=True, append_images=[IMAGE.rotate(180)]))
    assert exported.read_bytes().count(b"\xff\xd8") == 1
    np.testing.assert_array_equal(Image.open(exported), Image.open(tmp_path / "a.jpg"))


def test_png_loses_metadata_and_keeps_pixels(tmp_path):
    content, chunks = encode_image("PNG"), make_chunk(b"tEXt", b"Author\0" + SECRET) + make_chunk(b"prVw", SECRET)
    exported = export_file(tmp_path, "a.png", content[:-12] + chunks + content[-12:] + SECRET)
    np.testing.assert_array_equal(Image.open(exported), IMAGE)


@pytest.mark.parametrize(("format", "name"), [("JPEG", "a.jpg"), ("WEBP", "a.webp"), ("HEIF", "a.heic")])
def test_reencoded_image_loses_metadata_and_keeps_profile(tmp_path, format, name):
    assert export_file(tmp_path, name, encode_image(format, orientation=6)).name == "a.jpg"
