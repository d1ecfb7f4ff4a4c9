import time
from concurrent.futures import ThreadPoolExecutor

import cv2
import numpy as np
import pytest
import torch

from track_transfer.features.views import ImageView
from track_transfer.motion import flow as flow_module
from track_transfer.motion.camera import estimate_corner_motion, remove_camera_motion
from track_transfer.motion.flow import compute_optical_flow, resize_flow
from track_transfer.motion.flow_color import flow_to_rgb
from track_transfer.motion.selection import is_object_moving, measure_box_motion
from track_transfer.settings import MotionSettings
from track_transfer.training.hallucination import (
    FULL_SPEED,
    decode_flow,
    encode_flow,
    evaluate_hallucinator,
    hallucination_loss,
    train_hallucinator,
)
from track_transfer.utils.cache import CacheEntry


def make_uniform_flow(dx, dy, height=60, width=80):
    return np.tile(np.float32([dx, dy]), (height, width, 1))


@pytest.mark.parametrize("shape", [(90, 120), (20, 301)])
def test_flow_measures_translation(shape):
    scene = cv2.GaussianBlur(np.random.default_rng(0).integers(0, 256, (100, 320, 3), np.uint8), (0, 0), 1.5)
    height, width = shape
    flow = compute_optical_flow(scene[5 : 5 + height, 5 : 5 + width], scene[6 : 6 + height, 2 : 2 + width])
    assert flow.shape == (*shape, 2)
    np.testing.assert_allclose(np.median(flow, (0, 1)), [3, -1], atol=0.3)


def test_raft_accepts_arbitrary_input_size(monkeypatch):
    monkeypatch.setattr(flow_module, "_load_raft", lambda device: flow_module.raft_small().eval())
    frame = np.zeros((50, 131, 3), np.uint8)
    assert compute_optical_flow(frame, frame, "raft").shape == (50, 131, 2)


def test_raft_is_not_entered_by_two_threads_at_once(monkeypatch):
    events = []

    def run_model(first, second):
        events.append("enter")
        time.sleep(0.02)
        events.append("exit")
        return [first[:, :2]]

    monkeypatch.setattr(flow_module, "_load_raft", lambda device: run_model)
    frame = np.zeros((16, 16, 3), np.uint8)
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(lambda _: compute_optical_flow(frame, frame, "raft"), range(3)))
    assert events == ["enter", "exit"] * 3


def test_resizing_flow_scales_its_vectors():
    np.testing.assert_allclose(resize_flow(make_uniform_flow(4, 3), (40, 20)), make_uniform_flow(2, 1, 20, 40))


def test_corner_compensation_excludes_corner_containing_object():
    flow = make_uniform_flow(0, 2)
    flow[:20, -20:] = (9, -4)
    np.testing.assert_allclose(estimate_corner_motion(flow), [0, 2])
    np.testing.assert_allclose(remove_camera_motion(flow, "corners")[[0, -1], -1], [[9, -6], [0, 0]])


def test_corner_compensation_keeps_two_pairs():
    flow = make_uniform_flow(1, 0)
    flow[30:] = (3, 0)
    np.testing.assert_allclose(estimate_corner_motion(flow), [2, 0])


def test_homography_compensates_zoom_and_preserves_object_motion():
    flow = 0.05 * (np.stack(np.meshgrid(np.arange(80), np.arange(60)), -1) - (40, 30)).astype(np.float32)
    flow[20:35, 20:40] += (5, 0)
    expected = make_uniform_flow(0, 0)
    expected[20:35, 20:40] = (5, 0)
    np.testing.assert_allclose(remove_camera_motion(flow, "homography"), expected, atol=0.05)


def test_flow_colors_encode_direction_and_magnitude():
    colors = flow_to_rgb(np.float32([[[0, 0], [4, 0], [-4, 0], [2, 0]]]))
    assert colors.tolist() == [[[255, 255, 255], [255, 0, 0], [0, 255, 255], [255, 128, 128]]]


@pytest.mark.parametrize(
    ("inside", "outside", "selected"),
    [(0.18, 0.23, False), (0.41, 0.09, True), (0.4, 0.3, False), (0.15, 0.01, False)],
    ids=["the paper's horse", "the paper's bus", "as fast as its background", "too slow"],
)
def test_motion_selection_applies_magnitude_and_ratio_thresholds(inside, outside, selected):
    assert is_object_moving(inside, outside, MotionSettings()) == selected


def test_motion_is_averaged_inside_and_outside_boxes():
    flow = make_uniform_flow(1, 0)
    flow[:30, :20] = (6, 8)
    assert measure_box_motion(flow, torch.tensor([[0, 0, 0.5, 0.5]])) == pytest.approx((0.55, 0.1))


def test_flow_is_encoded_as_sine_cosine_and_magnitude():
    flow = torch.from_numpy(make_uniform_flow(3, 4, width=256))
    torch.testing.assert_close(encode_flow(flow)[0, 0], torch.tensor([0.8, 0.6, 5 / 30]))
    torch.testing.assert_close(decode_flow(encode_flow(flow)), flow)


def test_direction_loss_ignores_static_pixels():
    losses = hallucination_loss(torch.tensor([[1.0, 0, 0.5], [1, 0, 0.2]]), torch.tensor([[0.0, 1, 0.5], [0, 1, 0]]))
    assert {name: float(loss) for name, loss in losses.items()} == pytest.approx({"direction": 0.25, "magnitude": 0.02})


def test_hallucinator_learns_to_predict_object_motion(tmp_path):
    torch.manual_seed(0)
    moving_masks = torch.rand(24, 6, 8) < 0.3
    views = [ImageView((8, 6), None, lambda mask=mask: torch.eye(8)[mask.long()]) for mask in moving_masks]
    flows = list(moving_masks[..., None] * torch.tensor([4 * FULL_SPEED, 0]))
    model = train_hallucinator(views[:20], flows[:20], 120, CacheEntry(tmp_path / "checkpoint"), 0, torch.device("cpu"))
    error = evaluate_hallucinator(model, views[20:], flows[20:], video_count=1)
    assert error.zero_flow_error == pytest.approx(100 * FULL_SPEED / 2 * float(moving_masks[20:].float().mean()))
    assert error.endpoint_error < error.zero_flow_error / 2
    # The moving cells are random, so the center's average precision is about their frequency.
    assert error.moving_precision > 95 and 20 < error.center_precision < 50
