"""The default recipe with its pretrained models, once, on drawn crowds."""

import json
import shutil

import numpy as np
import onnxruntime
import pytest
import torch
from PIL import Image

import track_transfer as tt
from track_transfer.datasets.tags import TaggedImage, write_tags
from track_transfer.structures.boxes import pairwise_iou
from track_transfer.synthetic.crowds import draw_crowd_image

SIZE, OBJECT_WIDTH = (448, 336), 28
COUNTS = [100, 4, 12, 2, 8, 0, 0, 0]


@pytest.fixture(scope="module")
def crowd_run(tmp_path_factory, quick):
    directory, rng = tmp_path_factory.mktemp("crowds"), np.random.default_rng(0)
    (directory / "images").mkdir()
    scenes = [draw_crowd_image(rng, SIZE, ["fish"] * count, OBJECT_WIDTH) for count in COUNTS]
    for index, (pixels, _) in enumerate(scenes):
        Image.fromarray(pixels).save(directory / f"images/{index}.png")
    tags = [TaggedImage(f"{index}.png", frozenset(["fish"] * bool(count))) for index, count in enumerate(COUNTS)]
    write_tags(directory / "tags.csv", tags)
    config = quick.model_copy(update={"candidates": tt.Config().candidates, "masks": tt.Config().masks})
    inputs = directory / "images", directory / "tags.csv"
    tt.run(
        *inputs,
        out=directory / "run",
        config=config,
        settings=["training.steps=20", "features.long_side=448"],
        cache=directory / "cache",
    )
    return directory, scenes


@pytest.mark.parametrize("name", ["pseudo_gt.json", "refined_gt.json"])
def test_crowd_of_100_objects_is_boxed(crowd_run, name):
    directory, scenes = crowd_run
    coco = json.loads((directory / "run" / name).read_text())
    boxes = torch.tensor([row["bbox"] for row in coco["annotations"] if row["image_id"] == coco["images"][0]["id"]])
    overlaps = pairwise_iou(scenes[0][1].boxes, torch.cat([boxes[:, :2], boxes[:, :2] + boxes[:, 2:]], 1))
    # The labels are only the confident boxes. The detector's test checks that the rest are found too.
    assert (overlaps.amax(1) > 0.5).sum() >= 50
    assert (overlaps.amax(0) > 0.5).float().mean() >= 0.9


@pytest.fixture(scope="module")
def copied_detector(crowd_run):
    directory, _ = crowd_run
    return tt.load_detector(shutil.copytree(directory / "run/detector", directory / "copy"), "cpu")


def test_detector_has_no_cap_that_a_crowd_reaches(crowd_run, copied_detector):
    _, [(pixels, truth), *_] = crowd_run
    [actual] = copied_detector([pixels])
    assert (pairwise_iou(truth.boxes, actual.boxes).amax(1) > 0.5).sum() >= 90


def test_copied_detector_counts_a_new_crowd(copied_detector):
    pixels, truth = draw_crowd_image(np.random.default_rng(1), SIZE, ["fish"] * 20, OBJECT_WIDTH)
    actual = copied_detector(pixels, min_score=copied_detector.score_thresholds[0])
    assert len(actual) == pytest.approx(20, abs=3)
    assert (pairwise_iou(truth.boxes, actual.boxes).amax(1) > 0.5).sum() >= 17


def copy_with_one_layer(source, directory):
    """A tiled float32 copy of a detector. Export time grows with the transformers' layers, which are all alike."""
    metadata = json.loads((source / "detector.json").read_text())
    metadata["spec"]["features"] |= {"precision": "float32", "tiles": 2}
    shutil.copytree(source, directory)
    (directory / "detector.json").write_text(json.dumps(metadata))
    detector = tt.load_detector(directory, "cpu")
    del detector.dense.extractor.backbone.network.blocks[1:]
    del detector.generator.runner.model.network.owlvit.vision_model.encoder.layers[1:]
    return detector


def test_onnx_graph_matches_the_ensemble(crowd_run, tmp_path, monkeypatch):
    detector = copy_with_one_layer(crowd_run[0] / "run/detector", tmp_path / "detector")
    monkeypatch.setattr("track_transfer.pipeline.detector_export.open_detector", lambda *_: detector.model)
    exported = tt.export(tmp_path / "detector", "onnx", out=tmp_path / "onnx", aspect=(3, 1), min_score=0.02)
    pixels, _ = draw_crowd_image(np.random.default_rng(1), exported.size, ["fish"] * 20, OBJECT_WIDTH)
    expected = detector(pixels)[:20]
    assert len(expected) == 20

    boxes, scores, _ = onnxruntime.InferenceSession(exported.path).run(None, {"image": pixels})
    assert pairwise_iou(expected.boxes, torch.from_numpy(boxes)).amax(1).min() > 0.95
    assert scores[:20] == pytest.approx(expected.scores.numpy(), abs=0.002)
