import math

import torch

from track_transfer.detectors.network import DenseNetwork
from track_transfer.detectors.nms import apply_nms


def merge_pair(iou, min_score=0.1):
    """The box that NMS returns for two boxes with the scores 0.8 and 0.4 and the given `iou`."""
    boxes = torch.tensor([[0, 0, 1, 1], [0, 0, iou, 1]])
    [box] = apply_nms(torch.tensor([[0.8], [0.4]]), boxes[:, None], 0.45, min_score).boxes
    return box


def test_overlapping_boxes_are_averaged_with_squared_score_weights():
    torch.testing.assert_close(merge_pair(0.9), torch.tensor([0, 0, (0.64 + 0.16 * 0.9) / 0.8, 1]))
    assert merge_pair(0.6).tolist() == [0, 0, 1, 1]


def test_merged_box_is_continuous_in_iou():
    boxes = torch.stack([merge_pair(iou) for iou in torch.linspace(0.5, 1, 501).tolist()])
    assert boxes.diff(dim=0).abs().max() < 0.002


def test_score_threshold_does_not_affect_box_coordinates():
    assert torch.equal(merge_pair(0.9, min_score=0.5), merge_pair(0.9, min_score=0))


def test_boxes_are_merged_per_class():
    boxes = torch.tensor([[0, 0, 1, 1], [0, 0, 0.9, 1]])[:, None].expand(-1, 2, -1)
    actual = apply_nms(torch.tensor([[0.8, 0], [0, 0.4]]), boxes, 0.45, 0.1)
    assert actual.classes.tolist() == [0, 1]
    torch.testing.assert_close(actual.boxes, boxes[:, 0])


def test_every_object_of_a_crowd_is_detected():
    """Each of 40 x 30 cells predicts its own cell with a score of one half."""
    network = DenseNetwork(4, 1, None, None).eval().requires_grad_(False)
    for parameter in network.parameters():
        parameter.zero_()
    network.dense.regress.bias.fill_(4 * (math.log(0.5) - 1))
    for static_shapes in False, True:
        actual = apply_nms(*network(torch.zeros(30, 40, 4), static_shapes), 0.45, 0.1).rescale((1, 1), (40, 30))
        assert sorted(actual.boxes.round().tolist()) == [[x, y, x + 1, y + 1] for x in range(40) for y in range(30)]
