import json

import numpy as np
import pytest
import torch

import track_transfer as tt
from track_transfer.datasets.video_writer import write_video
from track_transfer.label_sources.video_evidence import compute_box_statistics
from track_transfer.structures.boxes import pairwise_iou
from track_transfer.synthetic.crowds import draw_crowd_video
from track_transfer.tracking.multi_object import ObjectTracks
from track_transfer.tracking.selection import should_use_object_tracks
from track_transfer.tracking.tracks import Tracks

STARTS = [[0.3, 0.3], [0.5, 0.3], [0.3, 0.5], [0.5, 0.5]]
PARALLEL, DIVERGING = [[0.02, 0]] * 4, [[0.02, 0], [-0.02, 0], [0, 0.02], [0, -0.02]]
LARGE_BOX, CORNER_BOX = [0.1, 0.1, 0.9, 0.9], [0.7, 0.7, 1, 1]


def make_objects(velocities, score, frame_count=4):
    count = len(velocities)
    corners = torch.tensor(STARTS[:count]) + torch.arange(frame_count)[:, None, None] * torch.tensor(velocities)
    boxes = torch.cat([corners, corners + 0.04], 2).flatten(0, 1)
    rows, track_ids = torch.arange(frame_count).repeat_interleave(count), torch.arange(count).repeat(frame_count)
    return ObjectTracks(rows, track_ids, boxes, torch.full((len(boxes),), score))


@pytest.mark.parametrize(
    ("velocities", "score", "subject_box", "expected"),
    [
        pytest.param(DIVERGING, 0.5, LARGE_BOX, True, id="crowd_inside_subject_box"),
        pytest.param(PARALLEL, 0.5, CORNER_BOX, True, id="crowd_outside_subject_box"),
        pytest.param(PARALLEL, 0.8, LARGE_BOX, False, id="parts_of_one_subject"),
        pytest.param(DIVERGING, 0.3, CORNER_BOX, False, id="low_confidence"),
        pytest.param(PARALLEL[:1], 0.8, [0.27, 0.27, 0.43, 0.4], True, id="one_small_object"),
    ],
)
def test_tracker_selection(velocities, score, subject_box, expected):
    assert (
        should_use_object_tracks(make_objects(velocities, score), torch.tensor([subject_box] * 4), (32, 24)) == expected
    )


def test_subject_track_is_selected_without_object_tracks():
    assert not should_use_object_tracks(ObjectTracks(), torch.tensor([LARGE_BOX]), (32, 24))


def test_objects_are_interpolated_by_track_id_after_join():
    boxes = torch.tensor([[x, 0, x + 0.1, 0.5] for x in (0.0, 0.5, 0.8, 0.7, 0.2)])
    objects = ObjectTracks(torch.tensor([0, 0, 0, 1, 1]), torch.tensor([0, 1, 2, 1, 0]), boxes, torch.ones(5))
    zero = torch.tensor([0])
    subject = Tracks(torch.tensor([4]), zero, boxes[None, 2:3], torch.ones(1, 1), zero)
    tracks = Tracks.join([Tracks.from_objects(objects, torch.tensor([0, 2]), shot=0), subject])
    actual = {frame: [box[0] for box in frame_boxes] for frame, frame_boxes in tracks.interpolate_boxes((100, 10))}
    assert actual == {"0": [0, 50, 80], "1": [10, 60], "2": [70, 20], "4": [80]}
    assert tracks.is_object.sum(1).tolist() == [3, 2, 1]


def test_boxes_smaller_than_one_token_give_object_examples():
    boxes = torch.tensor([[0.05, 0.05, 0.2, 0.2], [0.8, 0.55, 0.9, 0.7]])
    objects = ObjectTracks(torch.tensor([0, 0]), torch.tensor([0, 1]), boxes, torch.tensor([0.75, 0.25]))
    tracks = Tracks.from_objects(objects, torch.tensor([0]), shot=0)
    statistics = compute_box_statistics(torch.eye(16).reshape(1, 4, 4, 16), tracks).normalize()
    assert statistics.objects[-1, [0, 11]].tolist() == pytest.approx([0.75, 0.25])
    assert (statistics.background[-1] == 0).nonzero()[:, 0].tolist() == [0, 11]


def test_track_writes_every_object_of_crowd(tmp_path):
    frames, truth = draw_crowd_video(np.random.default_rng(0), (384, 256), ["fish"] * 20, 41)
    write_video(tmp_path / "videos" / "crowd.mp4", frames)
    write_video(tmp_path / "videos" / "dimming.mp4", [np.uint8(frames[0] * (1 - i / 30)) for i in range(12)])
    settings = ["features.backbone=test_vit", "features.weights=random", "features.long_side=160"]
    actual = tt.track(tmp_path / "videos", out=tmp_path / "tracks.json", settings=settings, cache=tmp_path / "cache")
    assert actual == {"crowd.mp4": True, "dimming.mp4": False}
    boxes = json.loads((tmp_path / "tracks.json").read_text())["crowd.mp4"]["20"]
    assert (pairwise_iou(torch.from_numpy(truth[20]), torch.tensor(boxes)).amax(1) > 0.5).sum() >= 12
