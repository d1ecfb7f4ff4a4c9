"""The user's own tracks, proposals and label sources."""

import json
import shutil
from dataclasses import dataclass
from types import SimpleNamespace

import pytest
import torch
from PIL import Image

import track_transfer as tt
from track_transfer import cli
from track_transfer.datasets.coco import read_coco
from track_transfer.datasets.videos import Video
from track_transfer.pipeline.given_proposals import GivenProposals
from track_transfer.pipeline.given_tracks import GivenTracks, build_tracks
from track_transfer.proposals.candidates import Candidates
from track_transfer.structures.boxes import pairwise_iou

VIDEO = "car/clip_0.mp4"
WITHOUT_MASKS = ["masks.enabled=false"]


def run_cli(*arguments):
    with pytest.raises(SystemExit) as raised:
        cli.main(list(map(str, arguments)))
    return raised.value.code


def write_tracks(project, box, video=VIDEO):
    (project / "mine.json").write_text(json.dumps({video: {frame: [box] for frame in range(14)}}))
    return project / "mine.json"


@dataclass
class TruthSource:
    """Supports each candidate by its overlap with the true boxes."""

    truth: object
    name: str = "truth"
    key: str = "1"
    call_count: int = 0

    def score_candidates(self, dataset, bank):
        self.call_count += 1
        truth, support = {image.name: image for image in read_coco(self.truth).images}, []
        for boxes, index in zip(bank.boxes, bank.image_indices, strict=True):
            image = truth[dataset.images[index].name]
            overlaps = pairwise_iou(boxes, image.detections.rescale(image.size, (1, 1)).boxes)
            support.append(overlaps.sum(1, keepdim=True).clamp(max=1))
        return torch.stack(support)


def test_given_tracks_replace_the_tracker_for_listed_videos_and_edits_take_effect(project):
    before = json.loads((project / "run/tracks.json").read_text())
    path = write_tracks(project, [20, 30, 70, 60])
    assert run_cli("transfer", project / "run", "--tracks", path, "--set", *WITHOUT_MASKS) == 0
    after = json.loads((project / "run/tracks.json").read_text())
    assert after[VIDEO]["0"] == after[VIDEO]["3"] == [[20, 30, 70, 60]]
    assert after["fish/clip_0.mp4"] == before["fish/clip_0.mp4"]
    write_tracks(project, [25, 30, 70, 60])
    tt.transfer(project / "run")
    assert tt.open_stages(project / "run").load_tracks()[VIDEO].boxes[0].tolist() == pytest.approx([25, 30, 70, 60])


def test_given_tracks_make_a_static_video_usable(project):
    (directory := project / "videos/car/static").mkdir()
    for index in range(3):
        Image.open(project / "images/photo_000.jpg").save(directory / f"{index}.png")
    tracks = write_tracks(project, [20, 30, 70, 60], "car/static")
    assert "car/static" in project.run(tracks=tracks, settings=WITHOUT_MASKS).classes[0].clips_used


def test_boxes_are_linked_by_overlap_and_duplicates_are_dropped():
    left, right, duplicate, outside = (0, 0, 10, 10), (50, 0, 60, 10), (1, 0, 10, 10), (200, 0, 210, 10)
    listed = {0: [left, duplicate, right], 8: [(52, 0, 62, 10), outside, (2, 0, 12, 10)], 24: [left]}
    tracks = build_tracks(listed, torch.tensor([0, 8, 16, 24]), 0, (100, 100))
    assert tracks.is_object.sum(1).tolist() == [2, 2, 0, 1]
    assert tracks.track_ids[:2].tolist() == [[0, 1], [1, 0]]
    assert tracks.track_ids[3, 0] > 1
    assert not build_tracks({}, torch.tensor([0]), 0, (100, 100)).has_box.any()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("[1]", "not a tracks file"),
        ('{"a.mp4": {"first": []}}', "a.mp4.first"),
        ('{"a.mp4": {"0": [[1, 2, 3]]}}', "a.mp4.0.0.3"),
        ('{"a.mp4": {"0": [[50, 50, 10, 10]]}}', r"not \[x, y, width, height\]"),
        ('{"a.mp4": {"0": [[0.1, 0.1, 0.5, 0.5]]}}', "must be in pixels"),
        ('{"b.mp4": {}}', "lists none of the videos"),
    ],
)
def test_invalid_tracks_file_raises_error(tmp_path, content, message):
    (tmp_path / "tracks.json").write_text(content, encoding="utf-8-sig")
    with pytest.raises(tt.TrackTransferError, match=message):
        GivenTracks.read(tmp_path / "tracks.json", [Video("a.mp4", tmp_path, "car")])


def test_output_of_the_run_is_refused_as_its_input(project):
    with pytest.raises(tt.TrackTransferError, match="Pass a copy of it to --tracks"):
        tt.transfer(project / "run", tracks=project / "run/tracks.json")


def test_given_proposals_are_mined_and_join_the_candidates_of_a_moved_run(project, tmp_path):
    before = tt.open_stages(project / "run").load_candidates()
    assert run_cli("mine", project / "images", "--out", project / "run", "--proposals", project / "truth.json") == 0
    moved = shutil.move(project.directory, tmp_path / "moved")
    tt.train(moved / "run", settings=[*WITHOUT_MASKS, "detector.rounds=1", "motion.source=none", "crowds.composites=0"])
    stages = tt.open_stages(moved / "run")
    truth = {image.name: image.detections.boxes for image in read_coco(moved / "truth.json").images}
    clusters, candidates = stages.load_clusters("car"), stages.load_candidates()
    assert torch.allclose(clusters.boxes, torch.cat([truth[name] for name in clusters.images]), atol=1e-3)
    for name, boxes in truth.items():
        assert torch.allclose(candidates[name].boxes, torch.cat([before[name].boxes, boxes]), atol=1e-3)
    assert len(stages.load_proposals()["photo_002.jpg"]) > 10  # A negative, with no box in the file.
    assert tt.load_detector(moved / "run").classes == ("car", "fish")


def test_proposals_take_objectness_by_rank_and_embeddings_by_overlap():
    boxes, embeddings = torch.tensor([[0, 0, 0.5, 0.5], [0.5, 0.5, 1, 1]]), torch.eye(2).half()
    candidates = Candidates(boxes, torch.tensor([-3.0, -1.0]), embeddings, torch.zeros(2, 2))
    proposals = GivenProposals({"digest": boxes[[0, 1, 0]] * 0.9}, "key")
    added = proposals.extend_candidates(SimpleNamespace(digest="digest"), candidates)[2:]
    assert added.objectness.tolist() == pytest.approx([-1, -3, -3], abs=0.01)
    assert added.embeddings.equal(embeddings[[0, 1, 0]])


def test_custom_source_is_weighted_cached_by_its_key_and_kept_by_later_commands(project):
    source, run = TruthSource(project / "truth.json"), project / "run"
    project.retag(dict.fromkeys(project.tags(), "car"))  # Tags that every image shares locate nothing.
    shutil.rmtree(project / "videos/fish")
    inputs = {"proposals": project / "truth.json", "settings": [*WITHOUT_MASKS, "data.classes=[car]"]}
    summary = project.run(sources=[source], replace=True, **inputs)
    assert summary.classes[0].source_weights["truth"] == 1
    labels = tt.open_stages(run).compute_source_labels()["truth"]
    for image in read_coco(project / "truth.json").images:
        if len(image.detections):
            assert pairwise_iou(labels[image.name].boxes[:1], image.detections.boxes).max() > 0.99

    project.correct({"photo_000.jpg": {"checked": [("car", [10, 20, 60, 70])]}})
    assert "truth" in tt.transfer(run).classes[0].source_weights
    assert source.call_count == 1
    source.key = "2"
    tt.transfer(run, sources=[source])
    assert source.call_count == 2
    shutil.rmtree(next((project / "cache").glob("source*")))
    with pytest.raises(tt.TrackTransferError, match="custom label source 'truth'"):
        tt.transfer(run, settings=["detector.nms=0.5"])
    assert "truth" not in tt.transfer(run, sources=[]).classes[0].source_weights


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"name": "mil"}, "'mil' is already in use"),
        ({"key": None}, "needs the strings name and key"),
        ({"score_candidates": lambda _, bank: bank.objectness}, "must have the shape"),
        ({"score_candidates": lambda _, bank: bank.name_logits * torch.nan}, "in 0..1; got nan"),
    ],
)
def test_invalid_source_raises_error(project, fields, message):
    source = TruthSource(project / "truth.json")
    vars(source).update(fields)
    with pytest.raises(tt.TrackTransferError, match=message):
        tt.transfer(project / "run", sources=[source])
