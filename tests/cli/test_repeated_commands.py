"""A repeated command is answered from its stored summary, unless anything has changed."""

import json
import os
import shutil
import subprocess
import sys
import time

import pytest

import track_transfer as tt
from track_transfer.cli import main
from track_transfer.datasets.formats import read_dataset
from track_transfer.structures.summary import Summary
from track_transfer.utils.fingerprints import collect_dependencies, compute_fingerprint

REPORT_TORCH = "import atexit, sys; atexit.register(lambda: print('torch' in sys.modules))"


def run_cli(*arguments):
    with pytest.raises(SystemExit) as stop:
        main(list(map(str, arguments)))
    return stop.value.code


def overwrite_file(path):
    """Keeps the inode, the size and the modification time."""
    status = path.stat()
    path.write_bytes(path.read_bytes())
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


@pytest.fixture
def stage_actions(project, monkeypatch):
    """Replaces the transfer stage by the functions in this list."""
    actions = []

    def run_stage(workspace):
        for action in actions:
            action()
        return Summary(path=project / "run", classes=[])

    monkeypatch.setattr("track_transfer.pipeline.labels.run_transfer_stage", run_stage)
    monkeypatch.chdir(project.directory)
    return actions


@pytest.fixture
def is_recomputed(stage_actions):
    calls = []
    stage_actions.append(lambda: calls.append(True))

    def run_command(*arguments):
        calls.clear()
        assert run_cli(*arguments) == 0
        return bool(calls)

    return run_command


def test_rerun_imports_no_torch_and_repeats_result_warnings_and_exit_code(project, capsys):
    (project / "images/raw.cr2").write_text("unsupported")
    options = "--device=cpu", "--json", "--strict"
    assert run_cli("run", project / "images", "--out", project / "run", "--no-train", *options) == 3
    expected = json.loads(capsys.readouterr().out)

    program = f"{REPORT_TORCH}; from track_transfer.cli import main; main()"
    rerun = subprocess.run([sys.executable, "-c", program, "transfer", project / "run", *options], capture_output=True)

    report, imports_torch = rerun.stdout.splitlines()
    assert (rerun.returncode, json.loads(report), imports_torch) == (3, expected, b"False")


def test_every_changed_file_is_detected(project, is_recomputed, monkeypatch):
    shutil.copy(project / "run/tracks.json", "tracks.json")
    shutil.copy("truth.json", "proposals.json")
    (project / "weights.safetensors").write_text("only hashed")
    (project / "recipe.yaml").write_text(project.config.with_overrides({"features.tiles": 1}).model_dump_json())
    (project / "package").mkdir()
    monkeypatch.setattr(tt, "__file__", str(project / "package/__init__.py"))
    command = [
        *("run", "images", "--out=run", "--no-train", "--boxes=truth.json", "--tracks=tracks.json"),
        *("--proposals=proposals.json", "--config=recipe.yaml", "--set=features.weights=weights.safetensors"),
    ]
    assert is_recomputed(*command)
    edited_names = [
        *("images/photo_000.jpg", "videos/car/clip_0.mp4", "tags.csv", "truth.json", "tracks.json", "proposals.json"),
        *("recipe.yaml", "weights.safetensors", "run/run.json", "run/pseudo_gt.json"),
    ]
    changes = {name: lambda name=name: overwrite_file(project / name) for name in edited_names} | {
        "added image": lambda: shutil.copy("images/photo_000.jpg", "images/new.jpg"),
        "replaced image": lambda: (project / "images/new.jpg").replace("images/photo_000.jpg"),
        "flow file": (project / "images/photo_000.flow.npy").touch,
        "removed video": (project / "videos/car/clip_1.mp4").unlink,
        "corrections": lambda: project.correct(videos=["car/clip_0.mp4"]),
        "code": (project / "package/module.py").touch,
        "killed command": (project / "run/.track_transfer.activity").touch,
        "removed output": (project / "run/quality.json").unlink,
        "damaged summary": lambda: (project / "run/.track_transfer.rerun.transfer.json").write_text("{"),
    }
    for name, apply_change in changes.items():
        assert not is_recomputed(*command), name
        apply_change()
        assert is_recomputed(*command), name


def test_other_options_or_copied_run_are_recomputed(project, is_recomputed):
    assert is_recomputed("transfer", "run", "--set=seed=0")
    assert not is_recomputed("transfer", "run")
    shutil.copytree("run", "copy")
    assert is_recomputed("transfer", "copy")
    assert is_recomputed("transfer", "run", "--set=seed=1")
    assert is_recomputed("transfer", "run", "--set=seed=0")
    assert is_recomputed("transfer", "run", "--set=seed=0", "--device=cpu")


@pytest.mark.parametrize("name", ["tags.csv", "run/regions.safetensors"])
def test_file_changed_during_command_is_detected(project, is_recomputed, stage_actions, name):
    stage_actions.append(lambda: (project / name).write_bytes((project / name).read_bytes() + b"\n"))
    assert is_recomputed("transfer", "run")
    assert is_recomputed("transfer", "run")


def test_datasets_report_files_outside_given_path(tmp_path):
    (tmp_path / "ImageSets/Main").mkdir(parents=True)
    (tmp_path / "ImageSets/Main/train.txt").touch()
    (tmp_path / "classes.txt").write_text("car")
    with collect_dependencies() as dependencies:
        read_dataset(tmp_path / "ImageSets/Main/train.txt")
        assert (list(dependencies.fingerprints), dependencies.is_complete) == ([str(tmp_path)], True)
        read_dataset(tmp_path / "classes.txt")
        assert not dependencies.is_complete


def test_fingerprint_follows_links_and_distrusts_recent_coarse_timestamps(tmp_path):
    (tmp_path / "images").mkdir()
    (tmp_path / "images/cycle").symlink_to(tmp_path / "images")
    (tmp_path / "images/link.jpg").symlink_to(tmp_path / "target.jpg")
    broken = compute_fingerprint(tmp_path / "images")
    (tmp_path / "target.jpg").touch()
    assert broken != compute_fingerprint(tmp_path / "images") == compute_fingerprint(tmp_path / "images")
    os.utime(tmp_path / "target.jpg", (int(time.time()),) * 2)
    assert compute_fingerprint(tmp_path / "images") != compute_fingerprint(tmp_path / "images")
