import numpy as np
import pytest
import torch

from track_transfer.structures.boxes import Detections
from track_transfer.visualization.drawing import draw_detections, get_class_color, make_image_grid


def make_one_box(*corners):
    return Detections.from_class(0, torch.tensor([corners], dtype=torch.float32), torch.tensor([0.5]))


@pytest.mark.parametrize(("scale", "line"), [(1, 1), (10, 10)])
def test_outline_aligns_with_box_and_scales_with_image(scale, line):
    blank = np.zeros((100 * scale, 200 * scale, 3), np.uint8)
    drawn = draw_detections(blank, make_one_box(*(scale * side for side in (40, 30, 120, 90))), ["cat"])
    expected = [*range(40 * scale, 40 * scale + line), *range(120 * scale - line, 120 * scale)]
    assert np.flatnonzero(drawn[60 * scale].any(1)).tolist() == expected
    assert not blank.any()


@pytest.mark.parametrize("name", ["vélo", "кошка", "猫", "🐈", "two\nlines"])
@pytest.mark.parametrize("corners", [(0, 0, 12, 12), (-5, -5, 40, 40), (6, 6, 6, 6)])
def test_drawing_handles_any_label_and_box_on_tiny_image(name, corners):
    drawn = draw_detections(np.zeros((12, 12, 3), np.uint8), make_one_box(*corners), [name])
    assert tuple(drawn[0, 0]) == get_class_color(0)  # The label is moved inside the image, to its top left corner.


def test_contact_sheet_preserves_order_and_aspect_ratios():
    shapes = {100: (30, 40), 150: (30, 40), 200: (60, 20)}
    sheet = make_image_grid(
        [np.full((*shape, 3), level, np.uint8) for level, shape in shapes.items()], 2, cell_width=80
    )
    first, second, third = (np.argwhere(sheet[..., 0] == level) for level in shapes)
    assert [tuple(np.ptp(cells, axis=0) + 1) for cells in (first, second, third)] == [(60, 80), (60, 80), (60, 20)]
    assert first[:, 1].max() < second[:, 1].min() and first[:, 0].max() < third[:, 0].min()
