"""run.json: stored settings, migration, stage versions and recovery."""

import json
import shutil
from pathlib import Path

import pytest

import track_transfer as tt
from track_transfer.pipeline import migrations
from track_transfer.pipeline.run_directory import STAGE_VERSIONS
from track_transfer.pipeline.run_record import RunRecord, read_run_record, write_run_record
from track_transfer.pipeline.stored_settings import StoredSettings

FORMAT_1_RECORD = Path(__file__).parents[1] / "compatibility/format_1/run/run.json"
BOX = [3, 70, 21, 90]


def store_and_reload(directory, settings):
    write_run_record(directory, RunRecord(images=directory / "images", settings=settings))
    return json.loads((directory / "run.json").read_text())["settings"], read_run_record(directory).config


def test_record_stores_recipe_name_and_explicit_overrides(tmp_path):
    settings = StoredSettings.from_recipe("weak").with_overrides(["seed=0", "training.steps=7"])
    stored, config = store_and_reload(tmp_path, settings)
    assert stored == {"recipe": "weak", "overrides": {"seed": 0, "training.steps": 7}}
    assert config == tt.Config.load("weak").with_overrides({"training.steps": 7})


def test_recipe_file_is_not_needed_after_it_is_stored(tmp_path):
    (path := tmp_path / "own.yaml").write_text("base: weak\nseed: 0\ndata:\n  classes: [cat]\n")
    expected, settings = tt.Config.load(path), StoredSettings.from_recipe(path)
    path.unlink()
    stored, config = store_and_reload(tmp_path, settings)
    assert stored == {"recipe": "weak", "overrides": {"seed": 0, "data.classes": ["cat"]}}
    assert config == expected


@pytest.mark.parametrize("recipe", ["default", "motion_wsod", "track_and_transfer"])
def test_config_object_survives_round_trip(tmp_path, recipe):
    expected = tt.Config.load(recipe)
    assert store_and_reload(tmp_path, StoredSettings.from_recipe(expected))[1] == expected


def test_migration_keeps_only_non_default_settings_and_renames_keys(monkeypatch):
    content = json.loads(FORMAT_1_RECORD.read_bytes())
    changed = {"seed": 3, "masks": {"snap": False, "zoom": False, "refits": 1}}
    content["config"] = json.loads(migrations.FORMAT_1_DEFAULTS_FILE.read_bytes())
    content["config"] |= changed | {"masks": content["config"]["masks"] | changed["masks"]}
    monkeypatch.setattr(migrations, "RENAMED_SETTINGS", {"masks.snap": "masks.refine", "masks.zoom": None})
    overrides = migrations.migrate_run_record(content)["settings"]["overrides"]
    assert overrides == {"seed": 3, "masks.refits": 1, "masks.refine": False}


def test_copied_format_1_project_uses_its_own_inputs(tmp_path):
    original = tmp_path / "original"
    for name in "run", "images":
        (original / name).mkdir(parents=True)
    (original / "run/run.json").write_text(
        FORMAT_1_RECORD.read_text().replace("FIXTURE_DIRECTORY", original.as_posix())
    )
    copy = shutil.copytree(original, tmp_path / "copy")
    record = read_run_record(copy / "run")
    assert (record.images, record.config.training.steps) == (copy / "images", 150)


def test_older_stage_version_is_recomputed_only_when_the_stage_runs(project, monkeypatch):
    def get_write_times():
        return [(project / "run" / name).stat().st_mtime_ns for name in ("regions.safetensors", "pseudo_gt.json")]

    name, label = next(iter(project.single_tagged().items()))
    project.correct({name: {"checked": [(label, BOX)], "complete": True}})
    project.run()
    before = get_write_times()
    monkeypatch.setitem(STAGE_VERSIONS, "transfer", STAGE_VERSIONS["transfer"] + 1)

    tt.export(project / "run", out=project / "out", val_fraction=0, min_score=0)
    tt.review(project / "run")
    assert get_write_times() == before
    tt.transfer(project / "run", device="cpu")
    assert [actual == expected for actual, expected in zip(get_write_times(), before, strict=True)] == [True, False]
    assert project.boxes()[name] == project.boxes("out/annotations/instances_train.json")[name] == [(label, BOX, 1)]


def test_truncated_record_is_restored_from_backup(project):
    path = project / "run/run.json"
    content = path.read_bytes()
    path.write_bytes(content[:100])
    tt.review(project / "run")
    assert path.read_bytes() == content
    assert [copy.read_bytes() for copy in path.parent.glob("run.damaged-*.json")] == [content[:100]]


def test_truncated_record_without_backup_is_rebuilt_with_replace(project):
    expected = project.boxes()
    (project / "run/.run.backup.json").unlink()
    (project / "run/run.json").write_text('{"format": 1, "ima')
    with pytest.raises(tt.TrackTransferError, match=r"tt run IMAGES .* --replace"):
        tt.review(project / "run")
    project.run(replace=True)
    assert project.boxes() == expected
