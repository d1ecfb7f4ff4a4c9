import subprocess
import sys
from functools import partial

import pytest

from track_transfer import cli
from track_transfer.synthetic.scenes import generate_demo_dataset


def run_cli(*arguments):
    with pytest.raises(SystemExit) as raised:
        cli.main(list(map(str, arguments)))
    return raised.value.code


def test_help_does_not_import_heavy_dependencies():
    program = "import sys, track_transfer.cli; print({'torch', 'numpy', 'pydantic'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", program], text=True).strip() == "set()"


def test_stages_run_from_any_working_directory(project, monkeypatch, capsys):
    (project / "tiny.yaml").write_text(project.config.model_dump_json())
    (project / "linked").symlink_to(project / "images")
    monkeypatch.chdir(project.directory)
    assert run_cli("mine", "linked", "--tags=tags.csv", "--out=new", "--config=tiny.yaml", "--cache=cache") == 0
    monkeypatch.chdir(project / "new")
    assert run_cli("transfer", ".", "--videos", project / "videos") == 0
    assert "videos used" in capsys.readouterr().out
    assert run_cli("eval", "pseudo_gt.json", "--truth", project / "truth.json") == 0
    assert "mean, 12 images" in capsys.readouterr().out


def test_input_errors_are_aggregated(demo_dataset, tmp_path):
    (tmp_path / "tags.csv").write_text("image,labels\nphoto_000.jpg,car\nlost.jpg,car\n")
    message = run_cli(
        "run",
        demo_dataset.images,
        "--tags",
        tmp_path / "tags.csv",
        "--videos",
        tmp_path / "clips",
        "--out",
        tmp_path / "run",
    )
    assert "lost.jpg" in message and "clips: no such file or directory" in message
    assert not (tmp_path / "run").exists()


def test_unknown_class_directory_error_suggests_class(demo_dataset, tmp_path):
    (tmp_path / "clips").mkdir()
    (tmp_path / "clips/fisch").symlink_to(demo_dataset.videos / "fish")
    assert "'fish'" in run_cli(
        "run",
        demo_dataset.images,
        "--tags",
        demo_dataset.tags,
        "--videos",
        tmp_path / "clips",
        "--out",
        tmp_path / "run",
    )


def test_missing_run_directory_or_device_raises_error(demo_dataset, tmp_path):
    assert "not a run directory" in run_cli("transfer", tmp_path)
    assert "no device 'cuda:9'" in run_cli(
        "track", demo_dataset.videos, "--out", tmp_path / "tracks.json", "--device", "cuda:9"
    )


def test_demo_can_be_rerun(cache_directory, tmp_path, capsys, monkeypatch):
    generate_small_dataset = partial(generate_demo_dataset, images=12, frames=14, long_side=128)
    monkeypatch.setattr("track_transfer.pipeline.demo.generate_demo_dataset", generate_small_dataset)
    overrides = [
        "features.backbone=test_vit",
        "features.weights=random",
        "features.long_side=96",
        "candidates.model=null",
        "crowds.composites=4",
        "motion.source=none",
        "training.steps=2",
    ]
    for _ in range(2):
        assert (
            run_cli(
                "demo", "--out", tmp_path, "--cache", cache_directory, *(f"--set={setting}" for setting in overrides)
            )
            == 0
        )
    assert "CorLoc" in capsys.readouterr().out
    assert (tmp_path / "run/boxes.jpg").read_bytes().startswith(b"\xff\xd8")
