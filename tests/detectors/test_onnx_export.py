import json
import lzma
import shutil
from copy import deepcopy
from pathlib import Path

import numpy as np
import onnxruntime
import torch
from PIL import Image

import track_transfer as tt
from track_transfer.detectors import onnx_export
from track_transfer.structures.boxes import pairwise_iou

FIXTURES = Path(__file__).parents[1] / "compatibility" / "format_1"


def test_tiled_transformer_graph_matches_torch_at_any_size(tmp_path, monkeypatch):
    directory = shutil.copytree(FIXTURES / "run/detector", tmp_path / "detector")
    (directory / "weights.safetensors").write_bytes(
        lzma.decompress((directory / "weights.safetensors.xz").read_bytes())
    )
    stored = json.loads((directory / "detector.json").read_text())
    stored["config"]["features"] |= {"tiles": 2, "precision": "float32"}
    (directory / "detector.json").write_text(json.dumps(stored))
    detector, traces, export_core = tt.load_detector(directory, "cpu"), [], onnx_export._export_core

    def export_core_once(core):
        traces[:] = traces or [export_core(core)]
        return deepcopy(traces[0])

    monkeypatch.setattr(onnx_export, "_export_core", export_core_once)
    path = tt.export(directory, "onnx", out=tmp_path / "float32").path
    session = onnxruntime.InferenceSession(path)
    metadata = {key: json.loads(value) for key, value in session.get_modelmeta().custom_metadata_map.items()}
    assert metadata == json.loads(path.with_suffix(".json").read_text())
    assert tuple(metadata["class_names"]) == detector.classes
    assert metadata["width"] == 2 * detector.extractor.long_side
    assert b"site-packages" not in path.read_bytes()

    image = Image.open(FIXTURES / "images/photo_000.jpg").resize((metadata["width"], metadata["height"]))
    [expected], (boxes, scores, classes) = detector([np.array(image)]), session.run(None, {"image": np.array(image)})
    assert classes.tolist() == expected.classes.tolist() != []
    np.testing.assert_allclose(scores, expected.scores, atol=2e-3)
    np.testing.assert_allclose(boxes, expected.boxes, atol=0.2)

    int8_path = tt.export(directory, "onnx", out=tmp_path / "int8", int8=True).path
    assert int8_path.stat().st_size < path.stat().st_size
    for tested_session in session, onnxruntime.InferenceSession(int8_path):
        boxes, _, _ = tested_session.run(None, {"image": np.array(image.resize((3 * image.width, 2 * image.height)))})
        overlaps = pairwise_iou(expected.boxes[:5] * torch.tensor([3, 2, 3, 2]), torch.from_numpy(boxes))
        assert overlaps.amax(1).median() > 0.9
