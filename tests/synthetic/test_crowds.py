import numpy as np
import pytest

from track_transfer.structures.boxes import pairwise_iou
from track_transfer.synthetic.crowds import draw_crowd_image, draw_crowd_video


def test_crowd_image_has_100_disjoint_boxes():
    _, truth = draw_crowd_image(np.random.default_rng(0), (448, 336), ["car"] * 30 + ["fish"] * 70)
    assert truth.classes.bincount().tolist() == [30, 70]
    assert (pairwise_iou(truth.boxes, truth.boxes) > 0).sum() == 100


def test_crowd_video_changes_only_inside_true_boxes():
    frames, boxes = draw_crowd_video(np.random.default_rng(0), (160, 120), ["fish"] * 5, 2, speed=40)
    changed = (frames[0] != frames[1]).any(2)
    for x1, y1, x2, y2 in boxes.reshape(-1, 4).astype(int):
        assert (frames[0] != frames[1])[y1:y2, x1:x2].any()
        changed[y1:y2, x1:x2] = False
    assert not changed.any()


def test_too_many_sprites_raise_error():
    with pytest.raises(ValueError, match="at most 4 sprites"):
        draw_crowd_image(np.random.default_rng(0), (64, 64), ["fish"] * 5)
