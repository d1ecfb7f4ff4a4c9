"""The accuracy of labeling, with the pretrained backbone."""

import json
import shutil

import numpy as np
import pytest
import torch
from pycocotools.coco import COCO

import track_transfer as tt
from track_transfer.datasets.video_writer import write_video
from track_transfer.features.backbone import Backbone
from track_transfer.structures.boxes import box_iou
from track_transfer.synthetic.sprites import draw_background, draw_car, draw_fish, paste_sprite


@pytest.fixture
def inputs(demo_dataset, tmp_path):
    return shutil.copytree(demo_dataset.images.parent, tmp_path / "data")


@pytest.fixture
def run_labeling(inputs, tmp_path, quick, cache_directory, labeled_run):
    def run_labeling(*settings, videos=True, **options):
        video_directory = inputs / "videos" if videos else None
        return tt.run(
            inputs / "images",
            inputs / "tags.csv",
            video_directory,
            out=tmp_path / "run",
            train=False,
            config=quick,
            settings=settings,
            cache=cache_directory,
            device="cpu",
            **options,
        )

    return run_labeling


def read_annotations(path):
    return json.loads(path.read_text())["annotations"]


def test_transferred_boxes_match_ground_truth(labeled_run, demo_dataset):
    assert tt.eval(labeled_run / "pseudo_gt.json", demo_dataset.truth).mean.corloc > 0.85


def test_pseudo_labels_are_valid_coco_dataset(labeled_run):
    coco = COCO(labeled_run / "pseudo_gt.json")
    assert len(coco.imgs) == 24
    assert {index: category["name"] for index, category in coco.cats.items()} == {1: "car", 2: "fish"}
    assert all(0 < box["score"] <= 1 and box["area"] > 0 for box in coco.anns.values())


def test_tracks_match_ground_truth_on_every_frame(labeled_run, demo_dataset):
    actual, truth = (json.loads(path.read_text()) for path in (labeled_run / "tracks.json", demo_dataset.track_truth))
    pairs = [(actual[video][frame][0], boxes[0]) for video in truth for frame, boxes in truth[video].items()]
    assert box_iou(*torch.tensor(pairs).unbind(1)).mean() > 0.65


def test_voting_without_masks_localizes_most_objects(run_labeling, demo_dataset):
    assert (
        tt.eval(run_labeling("masks.enabled=false", "candidates.enabled=false").path, demo_dataset.truth).mean.corloc
        > 0.5
    )


def test_cache_key_depends_on_weights(extractor, quick):
    untrained = Backbone(quick.features.backbone, "random")
    assert type(extractor)(quick.features, extractor.device, extractor.cache, untrained).key != extractor.key


def test_video_of_wrong_class_is_rejected(run_labeling, inputs):
    (inputs / "videos/fish/clip_0.mp4").rename(inputs / "videos/car/fish.mp4")
    car, fish = run_labeling().classes
    assert (list(car.clips_rejected), len(car.clips_used), len(fish.clips_used)) == (["car/fish.mp4"], 2, 1)


@pytest.mark.parametrize(("videos", "source"), [(True, "other classes' videos"), (False, "images alone")])
def test_class_without_videos_gets_boxes_and_note(run_labeling, inputs, demo_dataset, videos, source):
    shutil.rmtree(inputs / "videos/fish")
    summary = run_labeling(videos=videos)
    assert source in summary.classes[1].note
    assert tt.eval(summary.path, demo_dataset.truth).per_class["fish"].corloc > 0.6


def test_class_without_negatives_is_localized(run_labeling, inputs, demo_dataset):
    rows = [row.split(",")[0] + ",car" for row in (inputs / "tags.csv").read_text().split() if row.endswith(",car")]
    (inputs / "tags.csv").write_text("\n".join(["image,labels", *rows]))
    shutil.rmtree(inputs / "videos/fish")
    summary = run_labeling(unlisted_images="skip")
    assert tt.eval(summary.path, demo_dataset.truth, subset=True).mean.corloc > 0.8


def test_mined_regions_select_track_of_tagged_object(run_labeling, inputs, tmp_path):
    """The fish is the larger, so it is the top-ranked track of a video in the car directory."""
    rng = np.random.default_rng(0)
    background, car, fish = draw_background(rng, (224, 168)), draw_car(rng, 64), draw_fish(rng, 100)
    frames = [background.copy() for _ in range(14)]
    for step, frame in enumerate(frames):
        box = paste_sprite(frame, car, 20 + 2 * step, 112)
        paste_sprite(frame, fish, 110 - 2 * step, 14)
    write_video(inputs / "videos/car/both.mp4", frames)

    def compute_track_iou(*settings):
        run_labeling(*settings)
        first = json.loads((tmp_path / "run/tracks.json").read_text())["car/both.mp4"]["13"][0]
        return box_iou(torch.tensor(first), torch.tensor(box))

    assert compute_track_iou() > 0.5 > compute_track_iou("tracking.choose_by_regions=false")


def test_video_with_background_track_is_rejected_and_does_not_affect_results(run_labeling, inputs, monkeypatch):
    """With tracking.min_agreement=0, only tracking.min_contrast can reject the video."""
    monkeypatch.setattr("track_transfer.label_sources.video_evidence.MIN_VALIDATION_IMAGES", 5)
    rng = np.random.default_rng(0)
    background, patch = draw_background(rng, (224, 168)), draw_background(rng, (224, 168))[90:150, 20:100]
    frames = [background.copy() for _ in range(14)]
    for step, frame in enumerate(frames):
        frame[40:100, 40 + 3 * step : 120 + 3 * step] = patch
    expected_annotations = read_annotations(run_labeling(videos=False).path)
    shutil.rmtree(inputs / "videos")
    write_video(inputs / "videos/car/scenery.mp4", frames)
    summary = run_labeling("tracking.min_agreement=0")
    assert "does not pick out" in summary.classes[0].clips_rejected["car/scenery.mp4"]
    assert read_annotations(summary.path) == expected_annotations
