"""The stage API and its notebook, with the tiny backbone."""

import ast
import json
import shutil
from pathlib import Path

import pytest
import torch
from PIL import Image

import track_transfer as tt
from track_transfer.structures.boxes import pairwise_iou

NOTEBOOK = Path(__file__).parents[2] / "docs/stages.ipynb"
SIZE = torch.tensor([128, 96] * 2)


@pytest.fixture
def stages(project):
    return tt.open_stages(project / "run")


def test_labels_and_tracks_equal_the_files_of_the_run(project, stages):
    labels = stages.load_labels()
    for name, expected in project.boxes().items():
        assert [labels.classes[index] for index in labels[name].classes] == [row[0] for row in expected]
        assert labels[name].boxes.flatten().tolist() == pytest.approx([x for row in expected for x in row[1]])
    stored, tracks = json.loads((project / "run/tracks.json").read_text()), stages.load_tracks()
    assert list(tracks) == list(stored)
    assert any(len(video.frames) for video in tracks.values())
    for name, video in tracks.items():
        for frame, box in zip(video.frames.tolist(), video.boxes, strict=True):
            assert (torch.tensor(stored[name][str(frame)]) - box).abs().amax(1).min() < 0.06


def test_clusters_consist_of_proposals_of_tagged_images(project, stages):
    clusters, proposals = stages.load_clusters("fish"), stages.load_proposals()
    assert {project.tags()[name] for name in clusters.images} == {"fish"}
    assert (clusters.boxes <= SIZE + 1e-3).all()
    assert clusters.boxes.max() > 64
    for name, box in zip(clusters.images, clusters.boxes, strict=True):
        assert pairwise_iou(box[None], proposals[name].boxes).max() > 0.999


def test_each_vote_is_a_tracked_box_transferred_by_a_match(stages):
    matches, votes, tracks = stages.compute_matches("car"), stages.load_votes("car"), stages.load_tracks()
    assert matches.scores.tolist() == sorted(matches.scores.tolist(), reverse=True)
    expected = {}
    for row, (image, video, frame) in enumerate(zip(matches.images, matches.videos, matches.frames, strict=True)):
        region, window = matches.regions[row], matches.windows[row]
        scale = ((region[2:] - region[:2]) / (window[2:] - window[:2])).repeat(2)
        boxes = region + (tracks[video].boxes[tracks[video].frames == frame] - window) * scale
        expected.setdefault((image, video, int(frame)), []).append(boxes.clamp(min=0).minimum(SIZE))
    assert len(votes.images) > 10
    for image, video, frame, box in zip(votes.images, votes.videos, votes.frames.tolist(), votes.boxes, strict=True):
        assert (torch.cat(expected[image, video, frame]) - box).abs().amax(1).min() < 0.01
    assert set(votes.modes) == set(votes.images)


def test_sources_box_only_tagged_classes_and_only_with_information(project):
    name, box = "photo_000.jpg", [10.0, 20.0, 60.0, 70.0]
    assert not any(map(len, tt.open_stages(project / "run").compute_source_labels()["boxes"].values()))
    project.correct({name: {"checked": [("car", box)]}})
    project.run()
    by_source = tt.open_stages(project / "run").compute_source_labels()
    assert set(by_source) == {"mil", "tracks", "votes", "background_subtraction", "saliency", "masks", "boxes"}
    assert by_source["boxes"][name].boxes[0].tolist() == box
    for source in "mil", "saliency", "masks":
        labels = by_source[source]
        assert {
            image: ";".join({labels.classes[i] for i in labels[image].classes}) for image in labels
        } == project.tags()


def test_plot_draws_a_box_at_its_position(stages):
    labels, name = stages.load_labels(), "photo_000.jpg"
    plain, drawn = (torch.tensor(labels.plot([name], count).get_flattened_data()) for count in (0, 1))
    ys, xs = (plain != drawn).any(1).reshape(248, 328).nonzero().T
    best = labels[name].boxes[labels[name].scores.argmax()] * 2.5 + 4  # The cell's scale, and the grid's gap.
    assert int(ys.max()) == pytest.approx(float(best[3]), abs=2)
    assert int(xs[ys == ys.max()].min()) == pytest.approx(float(best[0]), abs=2)


def test_outdated_stage_and_unknown_names_raise_errors(project, stages):
    with pytest.raises(tt.TrackTransferError, match="one of car, fish; got 'cat'"):
        stages.load_clusters("cat")
    with pytest.raises(tt.TrackTransferError, match="got 'missing"):
        stages.load_candidates(["missing.jpg"])
    with pytest.raises(tt.TrackTransferError, match="tt train"):
        stages.load_labels("train")
    (project / "videos/car/clip_0.mp4").unlink()
    reopened = tt.open_stages(project / "run")
    assert reopened.load_clusters("car").images
    with pytest.raises(tt.TrackTransferError, match="tt transfer"):
        reopened.load_votes("car")
    tt.transfer(project / "run")
    with pytest.raises(tt.TrackTransferError, match="open_stages again"):
        stages.load_votes("car")
    assert "car/clip_0.mp4" not in reopened.load_tracks()


def test_notebook_stores_no_outputs_and_plots_every_stage(first_project, tmp_path):
    parameters = {
        "DIRECTORY": tmp_path,
        "SCENES": {"images": 12, "frames": 14, "long_side": 128},
        "CONFIG": first_project.config,
        "CACHE": shutil.copytree(first_project / "cache", tmp_path / "cache"),
    }
    namespace, displayed = {}, []
    for cell in json.loads(NOTEBOOK.read_text())["cells"]:
        if cell["cell_type"] == "code":
            assert not cell["outputs"]
            module = ast.parse("".join(cell["source"]))
            last = module.body.pop() if isinstance(module.body[-1], ast.Expr) else None
            exec(compile(module, NOTEBOOK, "exec"), namespace)
            displayed.append(last and eval(ast.unparse(last), namespace))
            if "parameters" in cell["metadata"].get("tags", ()):
                namespace |= parameters
    assert sum(isinstance(value, Image.Image) for value in displayed) == 9
