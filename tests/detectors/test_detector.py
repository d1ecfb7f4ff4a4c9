import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import track_transfer as tt
from track_transfer.features.backbone import Backbone
from track_transfer.pipeline.methods import resolve_training_methods
from track_transfer.synthetic.scenes import generate_demo_dataset
from track_transfer.training import loop as training_loop
from track_transfer.training.training_module import TrainingModule
from track_transfer.utils.cache import CacheEntry

SHORT_SCHEDULE = ["training.steps=3", "motion.min_motion=0.1"]


@pytest.fixture(scope="module")
def test_dataset(tmp_path_factory):
    return generate_demo_dataset(tmp_path_factory.mktemp("new"), images=12, videos_per_class=0, long_side=300, seed=5)


def test_refined_boxes_match_ground_truth(trained_run, demo_dataset):
    assert tt.eval(trained_run / "refined_gt.json", demo_dataset.truth).mean.corloc > 0.85


def test_copied_detector_detects_objects_in_unseen_images_offline(trained_run, test_dataset, tmp_path, monkeypatch):
    directory = shutil.copytree(trained_run / "detector", tmp_path / "copy")
    monkeypatch.setattr("timm.models._builder.load_pretrained", None)
    tt.detect(directory, test_dataset.images, out=tmp_path / "detections.json")
    assert tt.eval(tmp_path / "detections.json", test_dataset.truth).mean.voc2010_ap > 0.7
    assert str(trained_run.parent.parent) not in (directory / "detector.json").read_text()


def test_siamese_loss_backpropagates_to_neck(quick, extractor):
    training_module = TrainingModule(("car",), extractor, quick, resolve_training_methods(quick))
    training_module.siamese(
        *training_module.network.compute_feature_maps(torch.randn(4, 6, 8, 384)).chunk(2)
    ).backward()
    assert all(parameter.grad.abs().sum() > 0 for parameter in training_module.network.neck.parameters())


@pytest.mark.parametrize(("fine_tune", "expected_step"), [(False, 0), (True, 0.01)])
def test_fine_tuning_step_moves_saved_backbone_by_its_learning_rate(project, fine_tune, expected_step):
    """Adam's first step is the learning rate times the sign of the gradient."""
    settings = {"detector.fine_tune": fine_tune, "detector.rounds": 1, "motion.source": "none", "training.steps": 1}
    settings |= {"training.learning_rate": 0.02, "training.backbone_rate": 0.5, "training.weight_decay": 0}
    tt.train(project / "run", settings=settings, device="cpu")
    initial = Backbone("test_vit", "random").network.blocks[0].attn.qkv.weight
    saved = load_file(project / "run/detector/weights.safetensors")["dense/backbone.network.blocks.0.attn.qkv.weight"]
    assert float((saved - initial).abs().median()) == pytest.approx(expected_step, abs=2e-4)


def test_resumed_training_produces_identical_detector(project, monkeypatch):
    short_run = shutil.copytree(project / "run", project / "uninterrupted")
    tt.train(short_run, settings=SHORT_SCHEDULE, device="cpu")
    directory, write, writes = project / "run", CacheEntry.write, []

    def write_and_interrupt(entry, tensors):
        write(entry, tensors)
        if any(name.startswith("model/network") for name in tensors):
            writes.append(entry)
            if len(writes) == 4:
                raise KeyboardInterrupt

    monkeypatch.setattr(training_loop, "CHECKPOINT_SECONDS", 0)
    monkeypatch.setattr(CacheEntry, "write", write_and_interrupt)
    with pytest.raises(KeyboardInterrupt):
        tt.train(directory, settings=SHORT_SCHEDULE, device="cpu")
    tt.train(directory, device="cpu")
    assert len(writes) == 6
    assert (directory / "detector/detector.json").read_text() == (short_run / "detector/detector.json").read_text()


@pytest.mark.parametrize("rounds", [1, 2])
def test_mist_trains_from_tags_as_baseline(project, rounds):
    run = project / "baseline"
    tt.mine(project / "images", project / "tags.csv", out=run, config=project.config, cache=project / "cache")
    summary = tt.train(run, settings=[*SHORT_SCHEDULE, "detector.labels=tags", f"detector.rounds={rounds}"])
    actual = {name: {label for label, *_ in boxes} for name, boxes in project.boxes("baseline/refined_gt.json").items()}
    assert actual == {name: set(filter(None, tags.split(";"))) for name, tags in project.tags().items()}
    assert "tags alone" in summary.notes[0]
    assert tt.load_detector(run, "cpu").kind == ("proposal_mist" if rounds == 1 else "dense")


def test_training_after_mining_requires_only_tags(demo_dataset, quick, cache_directory, tmp_path):
    tt.mine(demo_dataset.images, demo_dataset.tags, out=tmp_path, config=quick, cache=cache_directory)
    summary = tt.train(tmp_path)
    assert "images alone" in summary.classes[0].note
    assert tt.eval(summary.path, demo_dataset.truth).mean.corloc > 0.6


def test_sampled_frames_train_with_their_real_flow(demo_dataset, first_project, cache_directory, tmp_path):
    config = first_project.config
    tags = tt.frames(demo_dataset.videos, out=tmp_path / "frames", config=config)
    assert tags.read_text().splitlines()[1] == "car/clip_0.mp4/000003.jpg,car"
    assert np.abs(np.load(tmp_path / "frames/car/clip_0.mp4/000003.flow.npy")).max() > 2
    settings = [*SHORT_SCHEDULE, "detector.labels=tags", "motion.source=real"]
    summary = tt.run(
        tmp_path / "frames", tags, out=tmp_path / "run", config=config, settings=settings, cache=cache_directory
    )
    assert any(note.startswith("Motion pairs: 12") for note in summary.notes)
