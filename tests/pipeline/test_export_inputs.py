import json

import numpy as np
import pytest

import track_transfer as tt


def test_export_takes_masks_settings_and_ratings_from_run(project):
    (project / "run/quality.json").write_text(json.dumps({"car": {"rating": "poor", "reason": str(project.directory)}}))
    summary = tt.export(project / "run", out=project / "out", val_fraction=0, min_score=0, masks=True)
    annotations = json.loads((project / "out/annotations/instances_train.json").read_text())["annotations"]
    outlined = [annotation for annotation in annotations if "segmentation" in annotation]
    assert 0 < summary.masks == len(outlined)
    for annotation in outlined:
        points = np.concatenate(annotation["segmentation"]).reshape(-1, 2)
        assert [*points.min(0), *np.ptp(points, axis=0)] == pytest.approx(annotation["bbox"], abs=8)
    readme = (project / "out/README.md").read_text()
    assert "| poor |" in readme and "mining.clusters: 40" in readme and str(project.directory) not in readme


def test_export_with_masks_after_training_from_tags_writes_boxes_only(project):
    project.run("new", train=True, settings=["detector.labels=tags", "detector.rounds=1", "motion.source=none"])
    summary = tt.export(project / "new", out=project / "out", val_fraction=0, min_score=0, masks=True)
    assert summary.boxes > 0 == summary.masks
