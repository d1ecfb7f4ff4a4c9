"""Models load on first use, and a missing or unsuitable one is reported before anything is written."""

import shutil
import sys
from dataclasses import dataclass, field

import pytest
import torch

import track_transfer as tt
from track_transfer.datasets.images import read_image
from track_transfer.datasets.tags import read_tags
from track_transfer.features.backbone import Backbone
from track_transfer.features.feature_store import FeatureStore
from track_transfer.features.image_collection import load_image_collection
from track_transfer.utils.cache import Cache


@dataclass
class MeanColorModel:
    image_key: str
    image_side: int = 128
    batch_size: int = 5
    batch_sizes: list[int] = field(default_factory=list)

    def compute_tensors(self, images):
        self.batch_sizes.append(len(images))
        return [{"mean": torch.from_numpy(image.mean((0, 1)))} for image in images]


def test_up_to_date_run_needs_no_backbone_or_cached_features(project, monkeypatch):
    expected = project.run()
    shutil.rmtree(project / "cache")
    monkeypatch.setattr(Backbone, "__init__", lambda *_: pytest.fail("A backbone was loaded."))
    monkeypatch.setattr("track_transfer.pipeline.workspace.estimate_tile_count", lambda *_: pytest.fail("Estimated."))
    assert project.run() == expected
    assert list(tt.cache(project / "cache")) == ["readable"]


def test_feature_store_computes_each_image_once_per_model(project, tmp_path):
    cache = Cache(tmp_path / "store")
    images = load_image_collection(read_tags(project / "images", project / "tags.csv"), cache).all_images
    for model in MeanColorModel("first"), MeanColorModel("second"):
        store = FeatureStore(cache, "colors", model)
        store.precompute(images * 2, "Colors")
        store.precompute(images, "Colors")
        for image in images:
            assert store.load(image)["mean"].tolist() == read_image(image.path).pixels.mean((0, 1)).tolist()
        assert sorted(model.batch_sizes) == [2, 5, 5]


@pytest.mark.parametrize("weights", ["pretrained", "random"])
def test_unsupported_backbone_raises_error_before_download(weights, monkeypatch):
    monkeypatch.setattr("timm.models._builder.load_pretrained", lambda *_, **__: pytest.fail("Download started."))
    with pytest.raises(tt.TrackTransferError, match="'swin_tiny_patch4_window7_224' cannot serve as a backbone"):
        Backbone("swin_tiny_patch4_window7_224", weights)


@pytest.mark.parametrize(
    ("package", "command", "message"),
    [
        ("ray", lambda project: project.run("new", cluster="127.0.0.1:1"), "needs Python 3.14: pip install ray"),
        (
            "selectivesearch",
            lambda project: project.run("new", settings=["proposals.method=selectivesearch_package"]),
            "pip install selectivesearch",
        ),
        (
            "onnxscript",
            lambda project: tt.export(project / "run", "onnx", out=project / "new"),
            "pip install onnx onnxscript",
        ),
    ],
)
def test_missing_extra_raises_error_before_any_output(project, monkeypatch, package, command, message):
    monkeypatch.setitem(sys.modules, package, None)
    with pytest.raises(tt.TrackTransferError, match=f"^.*{message}$"):
        command(project)
    assert not (project / "new").exists()
