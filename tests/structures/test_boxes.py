import torch
from hypothesis import given
from hypothesis import strategies as st
from torchvision.ops import box_iou

from track_transfer.structures.boxes import Detections, clip_boxes, pairwise_iou, rescale_boxes

sides = st.integers(1, 50)
boxes = st.lists(st.tuples(sides, sides, sides, sides), max_size=6).map(
    lambda rows: torch.tensor([[x, y, x + w, y + h] for x, y, w, h in rows]).float().reshape(-1, 4)
)


@given(boxes, boxes)
def test_iou_agrees_with_torchvision(first, second):
    torch.testing.assert_close(pairwise_iou(first, second), box_iou(first, second))


def test_size_order_is_width_height():
    box = torch.tensor([[10.0, 10, 300, 300]])
    assert clip_boxes(box, (200, 100)).tolist() == [[10, 10, 200, 100]]
    assert rescale_boxes(box, (100, 100), (200, 50)).tolist() == [[20, 5, 600, 150]]


def test_empty_detections_preserve_tensor_shapes():
    assert Detections.join([]).boxes.shape == Detections.join([Detections()]).boxes.shape == (0, 4)
