import cv2
import numpy as np
import pytest
import torch

from track_transfer.datasets.video_writer import write_video
from track_transfer.datasets.videos import Video, read_frames
from track_transfer.motion.shots import limit_frame_stride, sample_frames
from track_transfer.structures.boxes import pairwise_iou, rescale_boxes
from track_transfer.synthetic.crowds import draw_crowd_video
from track_transfer.synthetic.scenes import draw_cluttered_background
from track_transfer.tracking.blobs import FlowPair, find_blobs
from track_transfer.tracking.multi_object import TrackingFrame, track_objects

SIZE = (384, 256)


def track_encoded_frames(directory, frames, frame_rate=24):
    write_video(directory / "video.mp4", frames, frame_rate)
    video = Video("video.mp4", directory / "video.mp4", None)
    samples = list(sample_frames(read_frames(video), limit_frame_stride(8, frame_rate)))
    assert {sample.shot for sample in samples} == {0}
    objects, has_motion = track_objects([TrackingFrame.from_sample(sample) for sample in samples])
    return objects, has_motion, [sample.frame.index for sample in samples]


@pytest.mark.parametrize(
    ("frame_rate", "frame_count", "speed", "pan_speed"),
    [(24, 49, 2, 0), (24, 49, 2, 2), (1, 8, 25, 0), (1, 8, 25, 30)],
    ids=["fixed", "panning", "fixed_1_fps", "panning_1_fps"],
)
def test_small_objects_get_tight_boxes_and_stable_ids(tmp_path, frame_rate, frame_count, speed, pan_speed):
    rng = np.random.default_rng(0)
    frames, truth = draw_crowd_video(rng, SIZE, ["fish"] * 16, frame_count, speed=speed, pan_speed=pan_speed)
    objects, has_motion, indices = track_encoded_frames(tmp_path, frames, frame_rate)
    boxes, expected = rescale_boxes(objects.boxes, (1, 1), SIZE), torch.from_numpy(truth[indices])
    ious, identities = torch.cat(
        [pairwise_iou(boxes[objects.rows == row], expected[row]) for row in range(len(indices))]
    ).max(1)
    correct = ious > 0.5
    majority_count = sum(identities[objects.track_ids == i].bincount().max() for i in objects.track_ids.unique())
    assert has_motion
    assert correct.float().mean() > 0.85
    assert correct.sum() > 0.6 * 16 * len(indices)
    assert ious.median() > 0.75
    assert majority_count > 0.8 * len(objects)


def apply_disturbance(name, scene, index, rng):
    if name == "shake":
        transform = cv2.getRotationMatrix2D((SIZE[0] / 2, SIZE[1] / 2), rng.uniform(-1, 1), 1)
        transform[:, 2] += rng.uniform(-6, 6, 2) - 16
        return cv2.warpAffine(scene, transform, SIZE)
    scene = scene[: SIZE[1], : SIZE[0]].astype(np.float32)
    if name == "dimming":
        return scene * (1 - index / 40)
    if name == "gamma":
        return 255 * (scene / 255) ** (1 + index / 40)
    if name == "flicker":
        return scene * rng.uniform(0.5, 1.2)
    if name == "uneven_dimming":
        return scene * (1 - index / 60 * np.linspace(0, 1, SIZE[0])[:, None])
    return scene + rng.normal(0, 8, scene.shape)


@pytest.mark.parametrize("name", ["dimming", "uneven_dimming", "gamma", "flicker", "shake", "noise"])
def test_static_scene_has_no_motion(tmp_path, name):
    rng = np.random.default_rng(1)
    scene = draw_cluttered_background(rng, (SIZE[0] + 32, SIZE[1] + 32))
    frames = [apply_disturbance(name, scene, index, rng).clip(0, 255).astype(np.uint8) for index in range(33)]
    objects, has_motion, _ = track_encoded_frames(tmp_path, frames)
    assert (len(objects), has_motion) == (0, False)


@pytest.mark.parametrize(
    ("stride", "frame_rate", "expected"), [(8, 0.2, 1), (8, 1, 1), (8, 5, 5), (8, 24, 8), (8, 60, 8), (48, 24, 48)]
)
def test_stride_is_limited_at_low_frame_rates(stride, frame_rate, expected):
    assert limit_frame_stride(stride, frame_rate) == expected


@pytest.mark.parametrize(("second_shift", "expected_count"), [(-2, 2), (2, 1)])
def test_touching_objects_are_split_only_if_flow_differs(second_shift, expected_count):
    rng = np.random.default_rng(0)
    first, textures = (cv2.GaussianBlur(rng.integers(0, 256, (80, 80), np.uint8), (0, 0), 1) for _ in range(2))
    second, scores = first.copy(), np.zeros((80, 80), np.float32)
    first[10:70, 20:50], scores[10:70, 20:50] = textures[10:70, 20:50], 5
    second[10:40, 22:52] = textures[10:40, 20:50]
    second[40:70, 20 + second_shift : 50 + second_shift] = textures[40:70, 20:50]
    blobs = find_blobs(np.dstack([first] * 3), scores, FlowPair(first, second, np.eye(3), 1))
    assert len(blobs) == expected_count
    assert sorted(round(blob.velocity[0]) for blob in blobs) == sorted({2, second_shift})
