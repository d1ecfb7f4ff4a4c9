"""`--json`, `--strict`, log lines, the run's status and `tt download`."""

import json
import re
import subprocess
import sys
from importlib.metadata import version

import pytest

import track_transfer as tt
from track_transfer.cli import main
from track_transfer.cli.options import TAG_OPTIONS
from track_transfer.datasets.tag_options import TagOptions
from track_transfer.pipeline import model_download
from track_transfer.pipeline.run_status import ACTIVITY_FILE

HOLD_RUN = """
import sys, filelock, pathlib
with filelock.FileLock(sys.argv[1] + "/.track_transfer.run.lock"):
    print(flush=True)
    sys.stdin.read()
"""


def run_cli(capsys, *arguments):
    with pytest.raises(SystemExit) as stop:
        main(list(map(str, arguments)))
    return stop.value.code, *capsys.readouterr()


def test_version(capsys):
    assert run_cli(capsys, "--version")[:2] == (0, f"tt {version('track-transfer')}\n")


def test_every_tag_option_has_a_flag():
    assert TAG_OPTIONS.keys() == TagOptions.model_fields.keys()


def test_json_is_all_of_stdout_and_log_lines_have_time_progress_and_loss(project, capsys):
    code, output, log = run_cli(capsys, "train", project / "run", "--json", "--strict")

    report = json.loads(output)
    assert (code, report["exit_code"], report["skipped"]) == (0, 0, [])
    box_count = sum(map(len, project.boxes("run/refined_gt.json").values()))
    assert sum(row["boxes"] for row in report["result"]["classes"]) == box_count
    assert re.search(r"^\d{4}-\d\d-\d\dT\S+ INFO Training round 1: 6/6, .* loss \d+\.\d+$", log, re.MULTILINE)


def test_json_reports_an_error(tmp_path, capsys):
    code, output, _ = run_cli(capsys, "assess", tmp_path, "--json")

    assert code == f"Error: {json.loads(output)['error']}"
    assert json.loads(output)["exit_code"] == 1


@pytest.mark.parametrize("name", ["images/photo_000.jpg", "images/raw.cr2", "videos/car/clip_0.mp4"])
def test_strict_fails_on_a_skipped_input(project, capsys, name):
    (project / name).write_text("damaged")
    arguments = "run", "--out", project / "run", "--dry-run", "--tag-column", "labels"

    assert run_cli(capsys, *arguments)[0] == 0
    code, output, _ = run_cli(capsys, *arguments, "--strict", "--json")

    assert code == 3
    assert name.partition("/")[2] in json.loads(output)["skipped"][0]


def test_strict_ignores_the_wording_of_other_log_lines(project, capsys):
    project.retag({next(iter(project.single_tagged())): "sport: skipping rope"})
    arguments = "run", "--out", project / "run", "--dry-run", "--tag-separator", ";", "--strict"

    code, _, log = run_cli(capsys, *arguments)

    assert code == 0 and "sport: skipping rope" in log


def test_status_tells_running_from_killed_failed_and_finished(project, monkeypatch, capsys):
    run = project / "run"
    assert run_cli(capsys, "status", run)[1] == "finished\n  mine: current\n  transfer: current\n  train: not run\n"

    def fail(*_):
        assert (run / ACTIVITY_FILE).read_text() == ""
        raise tt.TrackTransferError(tt.get_run_status(run).state)

    monkeypatch.setattr("track_transfer.pipeline.train_stage.make_motion_pairs", fail)
    with pytest.raises(tt.TrackTransferError):
        tt.train(run)
    status = tt.get_run_status(run)
    assert (status.state, status.error, status.stages["train"]) == ("failed", "running", "unfinished")

    (run / ACTIVITY_FILE).write_text("")
    with subprocess.Popen(
        [sys.executable, "-c", HOLD_RUN, run], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as child:
        child.stdout.readline()
        assert tt.get_run_status(run).state == "running"
        child.kill()
    assert tt.get_run_status(run).state == "killed"


@pytest.mark.parametrize(("recipe", "model_count"), [("default", 2), ("weak", 1)])
def test_download_loads_the_models_of_the_recipe(monkeypatch, recipe, model_count):
    loaded, config = [], tt.Config.load(recipe)
    monkeypatch.setattr(model_download, "Backbone", lambda name, *_: loaded.append(name))
    monkeypatch.setattr(model_download.BoxModel, "from_pretrained", loaded.append)
    monkeypatch.setattr("timm.create_model", lambda name, pretrained: pretrained and loaded.append(name))

    expected = [*[config.features.backbone, config.candidates.model][:model_count], model_download.STUDENT_BACKBONE]
    assert tt.download_models(recipe).models == loaded == expected
