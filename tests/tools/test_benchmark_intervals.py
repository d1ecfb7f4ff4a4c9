import json
from importlib import import_module
from pathlib import Path

import pytest

from track_transfer import cli


@pytest.fixture
def tool(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "tools")
    return import_module("benchmark_intervals")


@pytest.fixture
def bench(tool, project):
    (project / "test_images").symlink_to(project / "images")
    return tool.Benchmark(project.directory, Path("unused"), project.directory, project / "tags.csv")


def test_frames_of_the_joined_videos_get_the_tags_of_their_images(tool, bench, project, monkeypatch):
    def count_images(_, path):
        return {"ap50": len(json.loads(path.read_text())["images"])}

    monkeypatch.setattr(tool.Benchmark, "score_detections", count_images)
    assert tool.compare_inputs(bench, project.config.with_overrides({"masks.enabled": False})) == (12, 12)
    index = json.loads((project / "project/intervals/from-videos/frames/.index.json").read_text())
    actual = [";".join(labels) for *_, labels in index["videos"]["128x96.mp4"]["frames"]]
    assert actual == list(project.tags().values())


def test_batch_is_added_to_a_copy_of_the_run(tool, bench, project, monkeypatch):
    def run_in_process(command, run, batch):
        with pytest.raises(SystemExit, match="0"):
            cli.main([command, str(run), str(batch)])
        assert len(project.boxes(run / "refined_gt.json")) == 13
        return import_module("timing").ResourceUsage(2.0, 0)

    project.run(train=True, settings=["detector.rounds=1", "motion.source=none", "crowds.composites=0"])
    monkeypatch.setattr(tool, "time_command", run_in_process)
    assert tool.time_added_batch(bench, project / "run") == (1, 2.0)
    assert len(project.boxes("run/refined_gt.json")) == 12
