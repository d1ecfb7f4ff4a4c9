"""What a labeling run computes, reuses and skips when its inputs or settings change."""

import shutil

import pytest

import track_transfer as tt
from track_transfer.pipeline import transfer_sources
from track_transfer.pipeline.run_record import read_run_record


def list_cache_entries(directory):
    return {path.relative_to(directory) for path in directory.rglob("*.entry")}


def test_same_seed_produces_identical_output_with_cold_cache(project):
    settings = {"masks.part": tt.Config().masks.part}
    expected = project.run(settings=settings).path.read_bytes()
    assert project.run(out="cold", cache="cold-cache", settings=settings).path.read_bytes() == expected


@pytest.mark.parametrize(
    ("key", "value"), [("masks.snap", False), ("masks.zoom", False), ("masks.refits", 0), ("matching.matches", 2)]
)
def test_changed_setting_reaches_recomputed_label_source(project, monkeypatch, key, value):
    received, collect_votes, fit_class_models = {}, transfer_sources.collect_votes, transfer_sources.fit_class_models

    def record_matching_settings(dataset, mined, videos, matcher):
        received["matching"] = matcher.settings
        return collect_votes(dataset, mined, videos, matcher)

    def record_mask_settings(dataset, statistics, config):
        received["masks"] = config.masks
        return fit_class_models(dataset, statistics, config)

    monkeypatch.setattr(transfer_sources, "collect_votes", record_matching_settings)
    monkeypatch.setattr(transfer_sources, "fit_class_models", record_mask_settings)
    project.run(settings={key: value})
    section, name = key.split(".")
    assert getattr(received[section], name) == value


def test_unchanged_run_is_skipped_and_downstream_setting_reuses_mining(project):
    def get_write_times():
        return [(project / "run" / name).stat().st_mtime_ns for name in ("regions.safetensors", "pseudo_gt.json")]

    first, before = project.run(), get_write_times()
    assert (project.run(), get_write_times()) == (first, before)
    tt.transfer(project / "run", settings=["masks.threshold=0.6"])
    assert [actual == expected for actual, expected in zip(get_write_times(), before, strict=True)] == [True, False]
    assert read_run_record(project / "run").config.masks.threshold == 0.6


def test_only_new_files_are_processed(project):
    name, label = list(project.single_tagged().items())[-1]
    paths = project / "images" / name, project / "videos/car/clip_0.mp4"
    for path in paths:
        path.rename(project / path.name)
    project.retag({name: None})
    project.run(out="growing", cache="new-cache")
    before = list_cache_entries(project / "new-cache")
    for path in paths:
        (project / path.name).rename(path)
    project.retag({name: label})
    project.run(out="growing", cache="new-cache")
    # All region descriptors are recomputed too, because one image changes the PCA of so small a dataset.
    added = [path.parts[0] for path in list_cache_entries(project / "new-cache") - before if path.parts[0] != "regions"]
    per_file = ["clips", "photos", "proposals", "readable", "region candidates", "segments"]
    assert sorted(added) == sorted([*per_file, "projections", "mask transfer", "tracked videos", "window transfer"])


def test_replaced_image_causes_cache_miss(project):
    source, target, *_ = (name for name, label in project.single_tagged().items() if label == "car")
    shutil.copyfile(project / "images" / source, project / "images" / target)
    tt.transfer(project / "run")
    source_corners, target_corners = ([box for _, box, _ in project.boxes()[name]] for name in (source, target))
    assert source_corners and source_corners == target_corners


def test_unreadable_files_are_reported_and_skipped(project, caplog):
    image = project / "images/photo_001.jpg"
    image.write_bytes(image.read_bytes()[:1000])
    (project / "videos/car/broken.mp4").write_bytes(b"no video")
    summary = project.run()
    assert summary.skipped == ["photo_001.jpg"]
    assert summary.classes[0].clips_rejected == {"car/broken.mp4": "cannot be read"}
    assert "photo_001.jpg" in caplog.text and "broken.mp4" in caplog.text


def test_untagged_image_does_not_affect_mask_transfer(project):
    project.run(settings=["candidates.enabled=false"])
    expected = project.boxes()
    shutil.copyfile(project / "images/photo_000.jpg", project / "images/untagged.jpg")
    project.retag({"untagged.jpg": "?"})
    project.run(settings=["candidates.enabled=false"])
    actual = project.boxes()
    del actual["untagged.jpg"]
    assert actual == expected


def test_repeated_mining_preserves_video_directory(project):
    before = project.run()
    tt.mine(project / "images", project / "tags.csv", out=project / "run", config=project.config)
    assert tt.transfer(project / "run") == before


def test_rejected_setting_is_not_persisted(project):
    run, inputs = project / "no-videos", (project / "images", project / "tags.csv")
    before = tt.run(*inputs, out=run, train=False, config=project.config, cache=project / "cache")
    with pytest.raises(tt.TrackTransferError, match="--videos"):
        tt.transfer(run, settings=["masks.enabled=false", "candidates.enabled=false"])
    assert tt.transfer(run) == before
