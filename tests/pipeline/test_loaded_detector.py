import copy

import numpy as np
import pytest
import torch
from PIL import ExifTags, Image

from track_transfer import TrackTransferError
from track_transfer.pipeline.loaded_detector import LoadedDetector
from track_transfer.structures.boxes import Detections

BOX = [8, 16, 40, 24]
PIXELS = np.zeros((48, 96, 3), np.uint8)
PIXELS[16:24, 8:40, 0] = 255


class RedDetector:
    classes, image_side, batch_size = ("red",), 48, 2

    def __call__(self, images, min_score):
        boxes = [Image.fromarray(torch.from_numpy(pixels)[..., 0].numpy() > 127).getbbox() for pixels in images]
        return [Detections.from_class(0, torch.tensor([box]).float(), torch.ones(1)) for box in boxes]


def test_every_form_gives_boxes_in_pixels_of_the_upright_image(tmp_path):
    exif, path = Image.Exif(), tmp_path / "rotated.png"
    exif[ExifTags.Base.Orientation] = 6
    Image.fromarray(np.rot90(PIXELS)).save(path, exif=exif)
    bgr, image = PIXELS[..., ::-1].copy(), Image.fromarray(PIXELS)
    forms = [path, str(path), Image.open(path), image.convert("P"), image.convert("RGBA"), PIXELS, bgr[..., ::-1]]
    detector = copy.deepcopy(LoadedDetector(RedDetector()))
    assert detector.classes == ("red",)
    assert [detector(form).boxes.tolist() for form in forms] == [[BOX]] * len(forms)
    for many, count in (
        (forms, len(forms)),
        (iter(forms), len(forms)),
        (np.stack([PIXELS] * 3), 3),
        ([PIXELS], 1),
        ([], 0),
    ):
        assert [detections.boxes.tolist() for detections in detector(many)] == [[BOX]] * count


@pytest.mark.parametrize(
    ("image", "message"),
    [
        (PIXELS / 255, r"got a float64 array of shape \(48, 96, 3\)"),
        (PIXELS[..., 0], r"shape \(48, 96\)"),
        ([PIXELS.transpose(2, 0, 1)], r"shape \(3, 48, 96\)"),
        (PIXELS[:0], r"shape \(0, 96, 3\)"),
        (torch.from_numpy(PIXELS), "got Tensor"),
        (None, "got NoneType"),
        (b"JFIF", "got bytes"),
        ("missing.jpg", r"missing\.jpg: No such file"),
    ],
)
def test_wrong_type_or_shape_raises_error(image, message):
    with pytest.raises(TrackTransferError, match=message):
        LoadedDetector(RedDetector())(image)
