import itertools
import json
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import track_transfer as tt
from track_transfer.datasets.video_writer import write_video
from track_transfer.datasets.videos import Frame
from track_transfer.motion.shots import sample_frames
from track_transfer.structures.boxes import box_iou
from track_transfer.synthetic.scenes import draw_video
from track_transfer.tracking.objectness import compute_motion_evidence
from track_transfer.tracking.subject_tracks import CONTINUITY, find_viterbi_path, track_subject
from track_transfer.tracking.tracks import Tracks

SIZE = (224, 168)


def make_plain_frames(grays):
    return [
        Frame(i, (8, 8), lambda size, gray=gray: np.full((*size[::-1], 3), gray, np.uint8))
        for i, gray in enumerate(grays)
    ]


def compute_mean_iou(track, boxes, first=0):
    actual = torch.tensor([track.get(str(first + index), [[0, 0, 0, 0]])[0] for index in range(len(boxes))])
    return float(box_iou(actual, torch.tensor(boxes)).mean())


def test_sampled_frames_and_neighbors_do_not_cross_shot_boundaries():
    samples = sample_frames(make_plain_frames([20] * 8 + [220] * 6), stride=3)
    assert [(s.shot, s.frame.index, [n.index for n in s.neighbors]) for s in samples] == [
        (0, 0, [2]),
        (0, 3, [1, 5]),
        (0, 6, [4, 7]),
        (0, 7, [5]),
        (1, 8, [10]),
        (1, 11, [9, 13]),
        (1, 13, [11]),
    ]


def test_only_strong_motion_away_from_border_is_reliable():
    speeds = torch.zeros(3, 12, 16)
    speeds[0, 4:8, 4:8], speeds[1, :2], speeds[2, 4:8, 4:8] = 3, 3, 0.1
    assert compute_motion_evidence(speeds)[1].tolist() == [1, 0, 0]


@pytest.mark.parametrize("object_side", [8, 16], ids=["halo", "faint limbs"])
def test_subject_track_takes_the_threshold_at_the_color_edge(object_side):
    """The score map has a core of 8 pixels above every threshold, in a square of 16 under the tight one."""
    scores, colors = torch.zeros(2, 32, 32), torch.zeros(2, 32, 32, 3, dtype=torch.uint8)
    scores[:, 8:24, 8:24], scores[:, 12:20, 12:20] = 0.6, 1.2
    extent = slice(16 - object_side // 2, 16 + object_side // 2)
    colors[:, extent, extent] = 200
    segment = SimpleNamespace(
        frames=torch.arange(2), speeds=torch.zeros(2, 8, 8), features=SimpleNamespace(colors=colors)
    )
    boxes = track_subject(segment, 0, scores, 9).chosen_boxes
    assert (32 * (boxes[:, 2] - boxes[:, 0])).tolist() == [object_side] * 2


def test_path_matches_brute_force_optimum():
    torch.manual_seed(0)
    boxes, scores = torch.rand(5, 3, 2, 2).sort(2).values.flatten(2), torch.rand(5, 3) * 0.3 + 0.01

    def score_path(path):
        chosen = boxes[range(5), path]
        return scores[range(5), path].sum() + CONTINUITY * box_iou(chosen[:-1], chosen[1:]).sum()

    assert tuple(find_viterbi_path(boxes, scores).tolist()) == max(
        itertools.product(range(3), repeat=5), key=score_path
    )


def test_boxes_are_not_interpolated_across_shot_boundaries_or_track_gaps():
    boxes = torch.tensor([[[x, 0, x + 0.2, 0.5]] for x in (0, 0.4, 0.8, 0.5, 0.1)])
    quality = torch.tensor([[1.0], [1], [1], [0], [1]])
    tracks = Tracks(torch.tensor([0, 2, 4, 6, 8]), torch.tensor([0, 0, 1, 1, 1]), boxes, quality, torch.zeros(5).long())
    assert {frame: frame_boxes[0][0] for frame, frame_boxes in tracks.interpolate_boxes((100, 10))} == {
        "0": 0,
        "1": 20,
        "2": 40,
        "4": 80,
        "8": 10,
    }


@pytest.fixture(scope="module")
def tracked_videos(tmp_path_factory, quick, cache_directory):
    directory, rng = tmp_path_factory.mktemp("videos"), np.random.default_rng(1)
    car, car_boxes = map(list, draw_video(rng, SIZE, "car", 14, panning=True))
    fish, fish_boxes = map(list, draw_video(rng, SIZE, "fish", 14, panning=False))
    videos = {
        "panning.mp4": car,
        "stops.mp4": fish + fish[-1:] * 12,
        "cut.mp4": car + fish,
        "letterbox.mp4": [np.pad(frame, ((28, 28), (0, 0), (0, 0))) for frame in car],
        "static.mp4": car[:1] * 12,
        "noisy.mp4": [(car[0] + rng.normal(0, 3, car[0].shape)).clip(0, 255).astype(np.uint8) for _ in range(12)],
        "single.mp4": car[:1],
    }
    for name, images in videos.items():
        write_video(directory / name, images)
    (directory / "broken.mp4").write_bytes(b"not a video")
    out = tmp_path_factory.mktemp("out") / "tracks.json"
    tt.track(directory, out=out, config=quick, cache=cache_directory)
    return json.loads(out.read_text()), car_boxes, fish_boxes


def test_object_is_tracked_with_panning_camera(tracked_videos):
    tracks, car, _ = tracked_videos
    assert compute_mean_iou(tracks["panning.mp4"], car) > 0.65
    assert max(map(len, tracks["panning.mp4"].values())) <= 9


def test_track_persists_while_object_is_stationary(tracked_videos):
    tracks, _, fish = tracked_videos
    assert compute_mean_iou(tracks["stops.mp4"], fish[-1:] * 10, first=16) > 0.65


def test_each_shot_has_separate_track(tracked_videos):
    tracks, car, fish = tracked_videos
    assert compute_mean_iou(tracks["cut.mp4"], car[-2:] + fish[:2], first=12) > 0.65


def test_letterbox_bars_are_not_tracked(tracked_videos):
    tracks, car, _ = tracked_videos
    assert compute_mean_iou(tracks["letterbox.mp4"], [[x1, y1 + 28, x2, y2 + 28] for x1, y1, x2, y2 in car]) > 0.6


def test_videos_without_motion_get_no_track(tracked_videos):
    assert [tracked_videos[0][name] for name in ("static.mp4", "noisy.mp4", "single.mp4", "broken.mp4")] == [{}] * 4


def test_track_refuses_to_overwrite_unrelated_file(demo_dataset, tmp_path):
    (out := tmp_path / "notes.json").write_text('{"mine": 1}')
    with pytest.raises(tt.TrackTransferError, match="did not write it"):
        tt.track(demo_dataset.videos, out=out)
    assert out.read_text() == '{"mine": 1}'
