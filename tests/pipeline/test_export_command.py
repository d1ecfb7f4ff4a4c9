import numpy as np
import pytest
from PIL import Image

import track_transfer as tt
from track_transfer.cli import main

TRAIN = "out/annotations/instances_train.json"


@pytest.mark.parametrize("has_candidates", [True, False])
def test_export_includes_only_images_with_box_for_every_tag(project, has_candidates):
    """Only the region classifier labels an untagged image. Without a box, that image is left out."""
    untagged, reviewed, boxless, changed, retagged, *_ = project.single_tagged()
    project.retag({untagged: "?", reviewed: "?"})
    project.run(settings={"candidates.enabled": has_candidates})
    assert bool(project.boxes()[untagged]) == has_candidates
    project.correct({reviewed: {"complete": True}, boxless: {"rejected": project.boxes()[boxless]}})
    Image.new("RGB", (128, 96)).save(project / "images" / changed)
    project.retag({retagged: ""})

    summary = tt.export(project / "run", out=project / "out", val_fraction=0, min_score=0)
    assert set(summary.left_out) == {boxless, changed, retagged} | (set() if has_candidates else {untagged})
    assert project.boxes(TRAIN) == {
        name: boxes for name, boxes in (project.boxes() | {reviewed: []}).items() if name not in summary.left_out
    }
    assert "A user" not in (project / TRAIN).read_text()


def test_export_command_applies_score_threshold_and_split(project, capsys):
    min_score = float(np.median([score for boxes in project.boxes().values() for *_, score in boxes])) - 1e-6
    with pytest.raises(SystemExit) as raised:
        main(["export", str(project / "run"), f"--out={project / 'out'}", f"--min-score={min_score}", "--val=0.4"])
    train, val = project.boxes(TRAIN), project.boxes(TRAIN.replace("train", "val"))
    assert raised.value.code == 0
    assert f"{len(train)} training and {len(val)} validation" in capsys.readouterr().out
    assert train and val and not train.keys() & val.keys()
    assert all(
        boxes == [box for box in project.boxes()[name] if box[2] >= min_score] for name, boxes in (train | val).items()
    )


def test_export_reports_outdated_boxes(project, caplog):
    def export_boxes():
        tt.export(project / "run", out=project / "out", val_fraction=0, min_score=0)
        return project.boxes(TRAIN)

    def read_exportable_boxes(name):
        """An image is left out if one of its tags has no box, which a random backbone can cause."""
        tags = {image: set(filter(None, cell.split(";"))) for image, cell in project.tags().items()}
        boxes = {image: rows for image, rows in project.boxes(name).items() if tags[image] <= {row[0] for row in rows}}
        assert len(boxes) >= 8
        return boxes

    project.run(train=True)
    assert export_boxes() == read_exportable_boxes("run/refined_gt.json")
    project.run(settings=["masks.threshold=0.6"])
    assert export_boxes() == read_exportable_boxes("run/pseudo_gt.json")
    assert "refined boxes are outdated" in caplog.text
    (project / "run/pseudo_gt.json").write_text("{}")
    with pytest.raises(tt.TrackTransferError, match="damaged or edited"):
        export_boxes()
    config = project.config.with_overrides(["mining.clusters=5"])
    tt.mine(project / "images", project / "tags.csv", out=project / "run", config=config, cache=project / "cache")
    with pytest.raises(tt.TrackTransferError, match="no up-to-date boxes"):
        export_boxes()


def test_unsupported_onnx_export_raises_error_with_cause(project):
    def assert_export_raises(message):
        with pytest.raises(tt.TrackTransferError, match=message):
            tt.export(project / "run", "onnx", out=project / "out")

    assert_export_raises("holds no detector")
    project.run(train=True, settings=["detector.dense=false", "detector.rounds=1", "motion.source=none"])
    assert_export_raises("no dense head")
