"""Mask prediction on one red square, with a stub backbone that activates every cell that the square overlaps."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from PIL import Image

from track_transfer.datasets.images import resize_image
from track_transfer.features.extractor import PIXELS_PER_CELL, FeatureMap
from track_transfer.label_sources.mask_transfer.mask_prediction import MaskPredictor
from track_transfer.settings import MaskSettings

SIZE, STRIDE = (448, 336), 14
SQUARE, ENCLOSING_CELLS = [77, 63, 119, 105], [70, 56, 126, 112]


def extract_features(images, long_side):
    [image] = images
    rows, columns = (round(side * long_side / max(image.shape) / STRIDE) for side in image.shape[:2])
    tokens = F.adaptive_max_pool2d(torch.from_numpy(image[None, ..., 1] < 128).float(), (rows, columns))
    colors = resize_image(image, (columns * PIXELS_PER_CELL, rows * PIXELS_PER_CELL))
    return [FeatureMap(tokens.permute(1, 2, 0), torch.from_numpy(colors))]


@pytest.mark.parametrize(
    ("snap", "zoom", "expected", "tolerance"),
    [
        (False, False, ENCLOSING_CELLS, 0.01),
        (True, False, SQUARE, 0.01),
        (False, True, SQUARE, 4.7),  # The crop of 84 pixels has 18 cells.
    ],
)
def test_snap_and_zoom_shrink_box_from_cells_to_object(tmp_path, snap, zoom, expected, tolerance):
    image = Image.new("RGB", SIZE, "white")
    image.paste("red", SQUARE)
    image.save(tmp_path / "a.png")
    dataset = SimpleNamespace(
        images=[SimpleNamespace(tags=[0], path=tmp_path / "a.png", size=SIZE)],
        load_features=lambda _: extract_features([np.array(image)], SIZE[0])[0],
        extractor=SimpleNamespace(extract_features=extract_features, image_side=SIZE[0], long_side=SIZE[0]),
    )
    predictor = MaskPredictor(dataset, {0: lambda tokens: tokens[..., 0]}, None, MaskSettings(snap=snap, zoom=zoom))
    [instance] = predictor(0)[0]
    assert (instance.box * torch.tensor(SIZE * 2)).tolist() == pytest.approx(expected, abs=tolerance)
