"""Trail camera conditions: a timestamp banner, grayscale night frames, and small objects in large images."""

import json

import cv2
import numpy as np
import pytest
import torch
from PIL import Image

import track_transfer as tt
from track_transfer.datasets.coco import AnnotationSet, ImageDetections, write_coco
from track_transfer.datasets.tags import TaggedImage, write_tags
from track_transfer.datasets.video_writer import write_video
from track_transfer.structures.boxes import box_iou
from track_transfer.synthetic.scenes import CLASSES, draw_image, draw_video

SIZE = (224, 168)


def add_banner(image, frame_index, rng):
    image[-18:] = 0
    cv2.putText(
        image, f"CAM2 03:14:{frame_index * 7 % 60:02} {frame_index}C", (4, image.shape[0] - 4), 0, 0.45, (255, 255, 255)
    )
    return image


def apply_night_lighting(image, frame_index, rng):
    gray = image.mean(2, keepdims=True) * 0.4 + rng.normal(0, 3, (*image.shape[:2], 1))
    return gray.clip(0, 255).astype(np.uint8).repeat(3, 2)


def write_dataset(directory, effect, size=SIZE, widths=(0.25, 0.45), contents=(["car"], ["car"], []) * 7):
    """One class and three videos from a fixed camera. Returns the videos' true boxes."""
    annotated_images, tracks = [], {}
    (directory / "images").mkdir()
    for index, names in enumerate(contents):
        # One seed per file, so that the datasets share files, and with them cache entries.
        rng = np.random.default_rng([3, index])
        pixels, truth = draw_image(rng, size, names, widths)
        Image.fromarray(effect(pixels, index, rng)).save(directory / f"images/{index}.jpg", quality=92)
        annotated_images.append(ImageDetections(f"{index}.jpg", size, truth))
    write_tags(directory / "tags.csv", [TaggedImage(f"{n}.jpg", frozenset(names)) for n, names in enumerate(contents)])
    write_coco(directory / "truth.json", AnnotationSet(CLASSES, tuple(annotated_images)))
    for index in range(3):
        rng, name = np.random.default_rng([4, index]), f"car/{index}.mp4"
        images, tracks[name] = draw_video(rng, SIZE, "car", 14)
        write_video(
            directory / "videos" / name, [effect(image, frame_index, rng) for frame_index, image in enumerate(images)]
        )
    return tracks


@pytest.fixture
def compute_corloc(tmp_path, quick, cache_directory):
    """Runs on the dataset in `tmp_path`."""

    def run_and_evaluate(train=False, settings=()):
        inputs = tmp_path / "images", tmp_path / "tags.csv", tmp_path / "videos"
        run = tt.run(*inputs, out=tmp_path / "run", train=train, config=quick, settings=settings, cache=cache_directory)
        return tt.eval(run.path, tmp_path / "truth.json").mean.corloc

    return run_and_evaluate


@pytest.mark.parametrize("effect", [add_banner, apply_night_lighting])
@pytest.mark.parametrize("contents", [(["car"], ["car"], []) * 7, (["car"],) * 20], ids=["negatives", "20 of a class"])
def test_static_camera_videos_yield_accurate_boxes_and_tracks(tmp_path, compute_corloc, effect, contents):
    truth = write_dataset(tmp_path, effect, contents=contents)
    assert compute_corloc() > 0.85
    tracks = json.loads((tmp_path / "run/tracks.json").read_text())
    pairs = [(tracks[video][str(frame)][0], box) for video in truth for frame, box in enumerate(truth[video])]
    assert box_iou(*torch.tensor(pairs).unbind(1)).mean() > 0.6


def test_tiling_localizes_small_objects_in_large_images(tmp_path, compute_corloc):
    # One row of five tiles. tests/features/test_tiling.py covers several rows.
    write_dataset(tmp_path, lambda image, *_: image, (1000, 250), (0.035, 0.05), (["car"],) * 7 + ([],) * 2)
    assert compute_corloc(settings=["features.tiles=1", "masks.zoom=false"]) < 0.3
    assert compute_corloc() > 0.8
    assert compute_corloc(True, ["motion.source=none", "crowds.composites=28", "detector.rounds=1"]) > 0.7
    tt.detect(tmp_path / "run", tmp_path / "images", out=tmp_path / "detections.json")
    assert tt.eval(tmp_path / "detections.json", tmp_path / "truth.json").mean.corloc > 0.5


def test_tiling_is_disabled_for_large_objects(tmp_path, compute_corloc, caplog):
    write_dataset(tmp_path, lambda image, *_: image, (500, 220), contents=(["car"],) * 5)
    with caplog.at_level("INFO", "track_transfer"):
        assert compute_corloc() > 0.7
    assert "in tiles" not in caplog.text
