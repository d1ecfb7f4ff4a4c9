"""Commands delete and overwrite only their own files, and shared outputs reveal nothing private."""

import shutil
from dataclasses import replace

import pytest
from PIL import Image

import track_transfer as tt
from track_transfer.pipeline import train_stage

NOTES = "notes.txt", "training/notes.txt"


@pytest.fixture(scope="module")
def first_trained_project(first_project, tmp_path_factory):
    directory = shutil.copytree(first_project.directory, tmp_path_factory.mktemp("trained") / "project")
    (directory / "run/.checkpoints/training").mkdir(parents=True)
    for name in NOTES:
        (directory / "run/.checkpoints" / name).write_text("user's")
    with Image.open(directory / "images/photo_000.jpg") as image:
        (exif := Image.Exif())[0x013B] = "Secret Owner"
        image.copy().save(directory / "images/photo_000.jpg", exif=exif)
    tt.train(directory / "run", device="cpu")
    return replace(first_project, directory=directory)


@pytest.fixture
def trained_project(first_trained_project, tmp_path):
    return replace(first_trained_project, directory=shutil.copytree(first_trained_project.directory, tmp_path / "copy"))


def test_training_deletes_only_its_own_checkpoints(first_trained_project):
    directory = first_trained_project / "run/.checkpoints"
    assert {path.relative_to(directory).as_posix() for path in directory.rglob("*")} == {"training", *NOTES}


def test_review_and_detector_hold_no_path_or_exif(first_trained_project, trained_project):
    tt.review(trained_project / "run")
    paths = [path for name in ("review", "detector") for path in (trained_project / "run" / name).rglob("*.*")]
    secrets = "Secret Owner", str(trained_project.directory.parent), str(first_trained_project.directory.parent)
    assert len(paths) > 24
    assert [path for path in paths if any(secret.encode() in path.read_bytes() for secret in secrets)] == []


def test_stray_file_in_detector_directory_blocks_nothing(trained_project):
    (user_file := trained_project / "run/detector/notes.txt").write_text("user's")
    write_time = (trained_project / "run/refined_gt.json").stat().st_mtime_ns
    tt.review(trained_project / "run")
    tt.export(trained_project / "run", out=trained_project / "out", min_score=0)
    tt.train(trained_project / "run", device="cpu")
    assert (user_file.read_text(), (trained_project / "run/refined_gt.json").stat().st_mtime_ns) == (
        "user's",
        write_time,
    )


def test_edits_after_interrupted_training_and_during_training_are_backed_up(trained_project, monkeypatch):
    run, load_initial_labels = trained_project / "run", train_stage.load_initial_labels

    def interrupt(*_):
        raise InterruptedError

    def edit_and_load(*arguments):
        (run / "refined_gt.json").write_text("second edit")
        return load_initial_labels(*arguments)

    monkeypatch.setattr(train_stage, "make_motion_pairs", interrupt)
    with pytest.raises(InterruptedError):
        tt.train(run, settings={"training.steps": 2, "detector.rounds": 1, "motion.source": "none"}, device="cpu")
    (run / "refined_gt.json").write_text("first edit")
    monkeypatch.setattr(train_stage, "make_motion_pairs", lambda *_: ([], None))
    monkeypatch.setattr(train_stage, "load_initial_labels", edit_and_load)
    tt.train(run, device="cpu")
    assert sorted(path.read_text() for path in run.rglob("*.edited-*")) == ["first edit", "second edit"]


@pytest.mark.parametrize("changed", [None, "corrections", "tags"])
def test_loading_outdated_detector_logs_warning(trained_project, caplog, changed):
    name = next(iter(trained_project.single_tagged()))
    if changed == "corrections":
        trained_project.correct({name: {"complete": True}})
    elif changed == "tags":
        trained_project.retag({name: ""})
    tt.load_detector(trained_project / "run", device="cpu")
    actual = [message.partition("the run's ")[2] for message in caplog.messages if "older than" in message]
    assert actual == ([f"{changed}. `tt train` updates it."] if changed else [])


def test_export_refuses_directory_that_holds_run_inputs(project):
    tt.export(project / "run", "yolo", out=project / "out", val_fraction=0, min_score=0)
    tt.run(project / "out", out=project / "second", train=False, config=project.config, cache=project / "cache")
    before = {path: path.read_bytes() for path in (project / "out").rglob("*.*")}
    with pytest.raises(tt.TrackTransferError, match="holds the input"):
        tt.export(project / "second", out=project / "out")
    assert {path: path.read_bytes() for path in (project / "out").rglob("*.*")} == before


def test_track_refuses_to_overwrite_tracks_of_run(project):
    path = project / "run/tracks.json"
    content = path.read_bytes()
    with pytest.raises(tt.TrackTransferError, match="did not write it"):
        tt.track(project / "videos/car", out=path, config=project.config)
    assert path.read_bytes() == content
