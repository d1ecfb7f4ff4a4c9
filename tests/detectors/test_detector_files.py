import json
import lzma
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import track_transfer as tt

FIXTURES = Path(__file__).parents[1] / "compatibility" / "format_1"
DIRECTORIES = {"dense": "run/detector", "proposal_mist": "detectors/mist", "rcnn": "detectors/rcnn"}


def load_format_1(kind, directory):
    shutil.copytree(FIXTURES / DIRECTORIES[kind], directory)
    (directory / "weights.safetensors").write_bytes(
        lzma.decompress((directory / "weights.safetensors.xz").read_bytes())
    )
    return tt.load_detector(directory, "cpu")


@pytest.mark.parametrize("kind", DIRECTORIES)
def test_format_1_detector_saved_as_format_2_gives_identical_detections(kind, tmp_path):
    original = load_format_1(kind, tmp_path / "old")
    original.save(tmp_path / "new")
    metadata = json.loads((tmp_path / "new/detector.json").read_text())
    assert (metadata["format"], metadata["kind"]) == (2, kind)
    images = [np.array(Image.open(FIXTURES / "images/photo_000.jpg"))]
    [expected], [actual] = original(images), tt.load_detector(tmp_path / "new", "cpu")(images)
    assert len(expected)
    torch.testing.assert_close(vars(actual), vars(expected), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"classes": ["car"]}, "size mismatch"),
        ({"kind": "rcnn"}, "copy or train it again"),
        ({"spec": {}}, "copy or train it again"),
        ({"kind": "other"}, "kind must be one of .*dense, .*; got 'other'"),
        ({"weights": "0"}, "damaged"),
        ({"format": 1}, "damaged"),
        ({"format": 99}, "newer"),
    ],
)
def test_metadata_that_disagrees_with_weights_raises_error(changes, message, tmp_path):
    load_format_1("dense", tmp_path / "old").save(tmp_path / "new")
    path = tmp_path / "new/detector.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
    with pytest.raises(tt.TrackTransferError, match=message):
        tt.load_detector(tmp_path / "new", "cpu")


def test_enlarge_updates_detector_without_training(project, monkeypatch):
    tt.train(project / "run", settings=["detector.rounds=1", "motion.source=none"], device="cpu")
    assert tt.load_detector(project / "run", "cpu").dense.image_side == 160
    monkeypatch.setattr("track_transfer.training.training_module.train_model", None)
    for settings in ["detector.enlarge=2"], []:
        tt.train(project / "run", settings=settings, device="cpu")
        assert tt.load_detector(project / "run", "cpu").dense.image_side == 256
