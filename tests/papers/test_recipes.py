"""The papers' recipes end to end on synthetic data, with settings that reduce their size."""

import itertools
import json
import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from torchvision.ops import box_iou

import track_transfer as tt
from track_transfer.datasets.coco import read_coco
from track_transfer.datasets.images import read_image
from track_transfer.detectors.roi_ops import apply_offsets
from track_transfer.errors import InputProblemsError, TrackTransferError
from track_transfer.papers import bandwidth_search
from track_transfer.papers.pool5 import extract_pool5
from track_transfer.papers.selective_search import run_selective_search
from track_transfer.structures.boxes import flip_boxes
from track_transfer.synthetic.scenes import generate_demo_dataset
from track_transfer.training.hallucination import Hallucinator
from track_transfer.training.training_module import TrainingModule

SMALL = {"features.long_side": 160, "proposals.long_side": 96, "proposals.count": 60}
SMALL_TRANSFER = SMALL | {
    "matching.pyramid_side": 224,
    "matching.levels": 3,
    "matching.template_cells": 12,
    "mining.clusters": 10,
    "mining.pool5_dimensions": 32,
    "voting.min_votes": 1,
    "voting.candidates": [100, 1000],
    "voting.validation_frames": 1,
    "training.steps": 2,
}
# The published recipe on a lighter CNN.
RESNET_TRANSFER = SMALL_TRANSFER | {
    "features.backbone": "resnet18.a1_in1k",
    "features.regions": "pooled",
    "mining.grid": 2,
    "mining.dimensions": 64,
    "tracking.frame_stride": 12,
    "matching.earlier_stage": True,
    "voting.bandwidth": 5000,
    "detector.frozen_below_stride": 16,
    "training.batch_size": 4,
}
ALEXNET = {"features.backbone": "alexnet", "features.weights": "random", "proposals.count": 8}
TINY = {"features.backbone": "test_vit", "features.weights": "random"}
WHITE, PINK, RED, CYAN = (255, 255, 255), (255, 128, 128), (255, 0, 0), (0, 255, 255)
SMALL_MOTION = SMALL | TINY | {"motion.long_side": 64, "motion.hallucinator_steps": 2, "training.steps": 2}


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    return generate_demo_dataset(tmp_path_factory.mktemp("scenes"), images=12, frames=12, long_side=160)


@pytest.fixture(scope="module")
def run_recipe(dataset, cache_directory):
    def run_recipe(out, recipe, settings, **options):
        inputs = dataset.images, dataset.tags, dataset.videos
        return tt.run(
            *inputs, out=out, config=recipe, settings=settings, cache=cache_directory, device="cpu", **options
        )

    return run_recipe


@pytest.fixture(scope="module")
def rcnn_run(run_recipe, tmp_path_factory):
    directory = tmp_path_factory.mktemp("rcnn") / "run"
    run_recipe(directory, "track_and_transfer", RESNET_TRANSFER)
    return directory


@pytest.fixture(scope="module")
def frames(dataset, tmp_path_factory):
    return tt.frames(dataset.videos, out=tmp_path_factory.mktemp("frames"), config="motion_wsod_quick")


def test_quick_recipe_inherits_base_constants(tmp_path):
    quick = tt.Config.load("motion_wsod_quick")
    assert (quick.motion.camera, quick.motion.contrast, quick.training.steps) == ("corners", "image", 500)
    (tmp_path / "mine.yaml").write_text("base: track")
    with pytest.raises(TrackTransferError, match="the base 'track' is not one of the recipes"):
        tt.Config.load(tmp_path / "mine.yaml")


@pytest.mark.parametrize(
    "setting",
    ["rcnn.enabled=true", "mist.pretrained=true", "detector.scales=[480]", "detector.region_features=contrast"],
)
def test_incompatible_setting_error_lists_required_settings(setting):
    with pytest.raises(InputProblemsError, match="needs"):
        tt.Config().with_overrides([setting])


def test_one_proposal_track_overlaps_object(rcnn_run, dataset):
    truth, actual = (json.loads(path.read_text()) for path in (dataset.track_truth, rcnn_run / "tracks.json"))
    overlaps = [
        box_iou(torch.tensor(actual[video][frame]), torch.tensor(boxes).float()).max()
        for video, frames in truth.items()
        for frame, boxes in frames.items()
    ]
    assert torch.stack(overlaps).mean() > 0.6


def test_latent_update_yields_one_box_per_tag(rcnn_run, dataset):
    truth, refined = read_coco(dataset.truth), read_coco(rcnn_run / "refined_gt.json")
    for expected, actual in zip(truth.images, refined.images, strict=True):
        assert actual.detections.classes.sort().values.equal(expected.detections.classes.unique())


def test_saved_rcnn_discriminates_classes(rcnn_run, dataset):
    truth = {image.name: image.detections.classes.tolist() for image in read_coco(dataset.truth).images}
    actual = tt.detect(rcnn_run / "detector", dataset.images, min_score=0).images
    is_correct = [int(image.detections.classes[0]) in truth[image.name] for image in actual if truth[image.name]]
    assert sum(is_correct) >= 0.8 * len(is_correct)


def test_rcnn_fine_tuning_and_regression_follow_settings(run_recipe, rcnn_run, tmp_path):
    directory_without_tuning = shutil.copytree(rcnn_run, tmp_path / "run")
    tt.train(directory_without_tuning, settings=["detector.fine_tune=false", "rcnn.regression=false"], device="cpu")
    tuned, frozen = (
        load_file(directory / "detector" / "weights.safetensors") for directory in (rcnn_run, directory_without_tuning)
    )
    changed = {
        name.split(".")[2] for name in tuned if name.startswith("backbone") and not tuned[name].equal(frozen[name])
    }
    assert changed == {"layer3", "layer4"}
    assert tuned["network.rcnn.regress.weight"].any() and not frozen["network.rcnn.regress.weight"].any()


def test_track_validation_ranks_true_boxes_above_misplaced_boxes(run_recipe, dataset, tmp_path, monkeypatch):
    truth = [
        image.detections.with_boxes(image.detections.boxes / torch.tensor(image.size * 2))
        for image in read_coco(dataset.truth).images
    ]
    corner = torch.tensor([0, 0, 0.2, 0.2])

    def make_candidate(class_index):
        return [image.with_boxes(image.boxes.where(image.classes[:, None] == class_index, corner)) for image in truth]

    select_bandwidths = bandwidth_search.select_bandwidths
    candidates = [make_candidate(1), make_candidate(0)]
    monkeypatch.setattr(
        bandwidth_search, "select_bandwidths", lambda images, _, *rest: select_bandwidths(images, candidates, *rest)
    )
    settings = RESNET_TRANSFER | {"tracking.choose_by_regions": False, "voting.validation_frames": 2}
    summary = run_recipe(tmp_path / "run", "track_and_transfer", settings, train=False)
    assert summary.notes == ["Bandwidths: car 1000, fish 100"]


@pytest.mark.parametrize(
    "swap",
    [
        {"matching.pyramid_side": None},
        {"proposals.method": "grouping", "mining.descriptor": "tokens", "tracking.method": "masks"},
        {"masks.enabled": True, "rcnn.enabled": False, "detector.dense": True, "detector.width": 16},
    ],
)
def test_paper_recipe_runs_with_default_components(run_recipe, dataset, tmp_path, swap):
    overrides = {"voting.candidates": [], "detector.fine_tune": False, "detector.rounds": 1, "crowds.composites": 0}
    overrides |= {"matching.earlier_stage": False, "tracking.min_agreement": 0, "voting.min_votes": 0}
    summary = run_recipe(tmp_path / "run", "track_and_transfer", RESNET_TRANSFER | TINY | overrides | swap)
    for expected, actual in zip(read_coco(dataset.truth).images, read_coco(summary.path).images, strict=True):
        assert actual.detections.classes.unique().equal(expected.detections.classes.unique())
    assert tt.load_detector(tmp_path / "run", "cpu").kind == ("dense" if "detector.dense" in swap else "rcnn")


@pytest.mark.parametrize(
    ("recipe", "kind", "steps"),
    [("track_and_transfer_quick", "contrast_rcnn", 10), ("tags_baseline", "contrast_mist", 60)],
)
def test_saved_quick_detector_finds_whole_objects(run_recipe, dataset, tmp_path, recipe, kind, steps):
    settings = {"features.long_side": 224, "training.steps": steps, "voting.candidates": [], "mist.drop_block": False}
    run_recipe(tmp_path / "run", recipe, settings)
    tt.detect(tmp_path / "run/detector", dataset.images, out=tmp_path / "detections.json", min_score=0)
    assert tt.load_detector(tmp_path / "run", "cpu").kind == kind
    assert tt.eval(tmp_path / "detections.json", dataset.truth).mean.corloc > 0.5
    if kind == "contrast_rcnn":  # This layer is 0 until it is fine-tuned.
        assert load_file(tmp_path / "run/detector/weights.safetensors")["network.rcnn.layers.project.weight"].any()


def assert_detections_match_candidates(detections, scores, boxes):
    """Each class's detections are among the R x C `scores` and R x C x 4 `boxes`, and include the top score."""
    for class_index in range(scores.shape[1]):
        actual = detections[detections.classes == class_index]
        distances, rows = torch.cdist(actual.boxes, boxes[:, class_index], p=torch.inf).min(1)
        assert distances.max() < 0.01
        torch.testing.assert_close(actual.scores, scores[rows, class_index], rtol=0.02, atol=0)
        torch.testing.assert_close(actual.scores[0], scores[:, class_index].max(), rtol=0.02, atol=0)


def test_published_track_and_transfer_runs_on_alexnet(run_recipe, dataset, tmp_path):
    overrides = {"features.warp_side": 64, "voting.candidates": [], "voting.min_votes": 0, "rcnn.negatives": 4}
    run_recipe(tmp_path / "run", "track_and_transfer", SMALL_TRANSFER | ALEXNET | overrides | {"rcnn.positives": 2})
    detector = tt.load_detector(tmp_path / "run", "cpu")
    assert detector.network.rcnn.svms.weight.shape == (2, 4096) and detector.network.rcnn.svms.weight.any()

    # The expected candidates come from the saved weights, by plain matrix products.
    weights = load_file(tmp_path / "run/detector/weights.safetensors")
    layers = {name.removeprefix("network.rcnn."): value.float() for name, value in weights.items()}
    image = read_image(dataset.images / "photo_000.jpg").pixels
    proposals = run_selective_search(image, detector.spec.proposals.to_settings())
    pool5 = extract_pool5(detector.extractor.backbone, [image], [proposals], 6, detector.network.rcnn.settings).flatten(
        1
    )

    def apply_layer(name, inputs):
        return inputs @ layers[f"{name}.weight"].T + layers[f"{name}.bias"]

    scores = (4 * apply_layer("svms", apply_layer("layers.3", apply_layer("layers.1", pool5).relu()).relu())).sigmoid()
    boxes = apply_offsets(proposals[:, None], apply_layer("regress", pool5).view(-1, 2, 4)).clamp(0, 1)
    assert_detections_match_candidates(detector([image], 0)[0], scores, boxes * torch.tensor([160, 120] * 2))


def test_published_mist_runs_with_pretrained_layers_and_scales(run_recipe, dataset, tmp_path):
    overrides = {"detector.scales": [64, 80], "mist.proposals": 10, "training.batch_size": 2, "training.steps": 1}
    run_recipe(tmp_path / "run", "motion_wsod", SMALL_MOTION | ALEXNET | overrides)
    detector, image = tt.load_detector(tmp_path / "run", "cpu"), read_image(dataset.images / "photo_000.jpg", 160)
    tokens = detector.extractor.extract_features([image.pixels])[0].tokens
    assert tokens.shape == (15, 20, 256) and not torch.allclose(tokens.float().norm(dim=-1), torch.ones(1), atol=0.1)

    proposals, candidates = run_selective_search(image.pixels, detector.spec.proposals.to_settings()), []
    for long_side, is_mirrored in itertools.product((85, 107), (False, True)):  # Short sides of 64 and 80.
        pixels, flip = (image.pixels[:, ::-1].copy(), flip_boxes) if is_mirrored else (image.pixels, torch.clone)
        [features] = detector.extractor.extract_features([pixels], long_side)
        with torch.no_grad():
            scores, boxes = detector.compute_candidates(features.tokens, flip(proposals))
        candidates.append((scores, flip(boxes) * torch.tensor([160, 120] * 2)))
    means = (torch.stack(column).mean(0) for column in zip(*candidates, strict=True))
    assert_detections_match_candidates(detector([image.pixels], 0)[0], *means)


def test_motion_selection_retrains_from_tags_on_moving_frames(frames, cache_directory, tmp_path, monkeypatch):
    rounds, fit, is_moving = [], TrainingModule.fit, iter([True, False] * 100)

    def record_fit(training_module, examples, pairs, *rest):
        rounds.append(
            (training_module, len(examples), len(pairs), sum(len(example.target.labels) for example in examples))
        )
        fit(training_module, examples, pairs, *rest)

    monkeypatch.setattr(TrainingModule, "fit", record_fit)
    monkeypatch.setattr("track_transfer.training.motion_selection.is_object_moving", lambda *_: next(is_moving))
    settings = SMALL_MOTION | {"detector.rounds": 2}
    tt.run(
        frames.parent,
        frames,
        out=tmp_path / "run",
        config="motion_wsod_quick",
        settings=settings,
        cache=cache_directory,
    )
    assert [counts for _, *counts in rounds] == [[16, 0, 0], [8, 8, 0]]
    assert rounds[0][0] is not rounds[1][0]


@pytest.mark.parametrize(
    ("settings", "expected_colors"),
    [
        (["motion.source=none"], set()),
        (["motion.source=real", "motion.camera=none"], {(PINK, RED)}),
        (["motion.source=real"], {(WHITE, RED)}),
        ([], {(CYAN, CYAN)}),
    ],
    ids=["rgb", "real", "normalized", "hallucinated"],
)
def test_motion_settings_select_motion_images(
    frames, cache_directory, tmp_path, monkeypatch, settings, expected_colors
):
    """The background moves right, the object twice as fast, and the hallucinator predicts motion to the left."""
    directory, colors = shutil.copytree(frames.parent, tmp_path / "frames"), set()
    flow = np.tile(np.float32([8, 0]), (120, 160, 1))
    flow[40:80, 60:100] *= 2
    for path in directory.rglob("*.flow.npy"):
        np.save(path, flow)

    def record_colors(training_module, examples, pairs, *_):
        for pixels in (pair.motion.pixels() for pair in pairs):
            colors.add((tuple(pixels[0, 0]), tuple(pixels[len(pixels) // 2, pixels.shape[1] // 2])))
        raise InterruptedError

    monkeypatch.setattr(Hallucinator, "predict", lambda self, view, size: torch.tensor([-4.0, 0]).repeat(*size, 1))
    monkeypatch.setattr(TrainingModule, "fit", record_colors)
    recipe = tt.Config.load("motion_wsod_quick").with_overrides(SMALL_MOTION).with_overrides(settings)
    with pytest.raises(InterruptedError):
        tt.run(directory, directory / frames.name, out=tmp_path / "run", config=recipe, cache=cache_directory)
    assert colors == expected_colors


def test_motion_changes_detector_only_through_siamese_loss(frames, cache_directory, tmp_path):
    recipe = tt.Config.load("motion_wsod_quick").with_overrides(SMALL_MOTION)

    def train_neck(source, weight):
        settings = {"motion.source": source, "motion.weight": weight}
        tt.run(
            frames.parent, frames, out=tmp_path, config=recipe, settings=settings, cache=cache_directory, device="cpu"
        )
        return load_file(tmp_path / "detector/weights.safetensors")["network.neck.weight"].clone()

    without_motion = train_neck("none", 1)
    assert [train_neck("real", weight).equal(without_motion) for weight in (0, 1)] == [True, False]


def test_frames_are_sampled_from_youtube_bb_moving_classes(dataset, tmp_path):
    directory, rows = tmp_path / "yt_bb_detection_train", []
    for video, class_id, name in ("aaa", 23, "car"), ("bbb", 19, "dog"), ("ccc", 0, "person"):
        (directory / str(class_id)).mkdir(parents=True)
        shutil.copy(dataset.videos / "car" / "clip_0.mp4", directory / str(class_id) / f"{video}+{class_id}+0.mp4")
        rows.append(f"{video},0,{class_id},{name},0,present,0.1,0.2,0.3,0.4\n")
    directory.with_suffix(".csv").write_text("".join(rows))
    tags = tt.frames(directory, out=tmp_path / "frames", config="motion_wsod", settings=["data.classes=[coco-moving]"])
    tag_rows = [line.split(",") for line in tags.read_text().splitlines()[1:]]
    assert {label for _, label in tag_rows} == {"car", "dog"}
    assert all((tags.parent / name).with_suffix(".flow.npy").is_file() for name, _ in tag_rows)
