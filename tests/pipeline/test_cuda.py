import numpy as np
import pytest
import torch
import torch.nn.functional as F

import track_transfer as tt
from track_transfer.features.extractor import FeatureExtractor
from track_transfer.parallel.serialization import deserialize, serialize
from track_transfer.search.window_matching import match_windows
from track_transfer.search.windows import Windows

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


@pytest.mark.parametrize("method", ["exact", "codes", "faiss"])
def test_cuda_matches_equal_cpu_matches(method):
    torch.manual_seed(0)
    frames, templates = [[torch.randn(6, 9, 8)] for _ in range(4)], F.normalize(torch.randn(5, 48))
    on_cpu, on_gpu = (
        match_windows(templates, Windows(frames, (2, 3), torch.device(name)), 2, method) for name in ("cpu", "cuda")
    )
    torch.testing.assert_close(on_gpu.similarities, on_cpu.similarities, atol=1e-3, rtol=0)


def test_detector_trained_on_cuda_runs_on_cpu(demo_dataset, quick, tmp_path):
    summary = tt.run(
        demo_dataset.images, demo_dataset.tags, demo_dataset.videos, out=tmp_path / "run", config=quick, device="cuda"
    )
    assert tt.eval(summary.path, demo_dataset.truth).mean.corloc > 0.85
    tt.detect(tmp_path / "run", demo_dataset.images, out=tmp_path / "detections.json", device="cpu")
    assert tt.eval(tmp_path / "detections.json", demo_dataset.truth).mean.voc2010_ap > 0.7


def test_cuda_features_equal_cpu_features(extractor, quick):
    images = list(np.random.default_rng(0).integers(0, 255, (40, 56, 84, 3), np.uint8))
    on_gpu = FeatureExtractor(quick.features, torch.device("cuda"), extractor.cache).extract_features(images, 84)
    for actual, expected in zip(on_gpu, extractor.extract_features(images, 84), strict=True):
        assert (actual.tokens.float() * expected.tokens).sum(-1).mean() > 0.98


def test_cuda_tensors_deserialize_to_target_device():
    serialized = serialize([torch.ones(2, device="cuda"), torch.ones(2)])
    assert [tensor.device.type for tensor in deserialize(serialized)] == ["cpu", "cpu"]
    assert [tensor.device.type for tensor in deserialize(serialized, device=torch.device("cuda"))] == ["cuda", "cpu"]
