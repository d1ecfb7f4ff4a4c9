import json

import numpy as np
import pytest

from track_transfer.datasets.coco import read_coco
from track_transfer.datasets.tags import read_tags
from track_transfer.datasets.video_discovery import find_videos
from track_transfer.datasets.videos import read_frames
from track_transfer.synthetic.scenes import draw_video, generate_demo_dataset
from track_transfer.synthetic.sprites import DRAW_CLASS, paste_sprite


def test_demo_dataset_is_consistent_and_deterministic(tmp_path):
    demo, repeated = (generate_demo_dataset(tmp_path / name, images=20, frames=6, long_side=160) for name in "ab")
    tags, truth = read_tags(demo.images, demo.tags), read_coco(demo.truth)
    assert tags.classes == truth.classes == ("car", "fish")
    assert sum(not image.labels for image in tags.images) == 5
    for tagged, annotated in zip(tags.images, truth.images, strict=True):
        assert tagged.labels == {truth.classes[index] for index in annotated.detections.classes}
    videos, tracks = find_videos(demo.videos, tags.classes), json.loads(demo.track_truth.read_text())
    assert {video.name: [str(frame.index) for frame in read_frames(video)] for video in videos} == {
        name: list(track) for name, track in tracks.items()
    }
    assert demo.truth.read_bytes() == repeated.truth.read_bytes()
    assert [video.digest() for video in videos] == [video.digest() for video in find_videos(repeated.videos)]


@pytest.mark.parametrize("class_name", DRAW_CLASS)
@pytest.mark.parametrize("corner", [(20, 10), (-30, 10), (150, 10)])
def test_demo_boxes_match_object_extents(class_name, corner):
    canvas = np.zeros((120, 200, 3), np.uint8)
    x1, y1, x2, y2 = paste_sprite(canvas, DRAW_CLASS[class_name](np.random.default_rng(0), 100), *corner)
    rows, columns = np.nonzero(canvas.any(2))
    assert (x1, x2) == pytest.approx((columns.min(), columns.max() + 1), abs=1)
    if corner == (20, 10):
        assert (y1, y2) == pytest.approx((rows.min(), rows.max() + 1), abs=1)


@pytest.mark.parametrize("seed", range(4))
def test_static_camera_video_changes_only_inside_object_box(seed):
    images, boxes = draw_video(np.random.default_rng(seed), (336, 252), "car", 11)
    changed = (images[0] != images[10]).any(2)
    for x1, y1, x2, y2 in (boxes[0], boxes[10]):
        changed[y1:y2, x1:x2] = False
    assert not changed.any()
    assert 20 <= abs(boxes[10][0] - boxes[0][0]) <= 30
