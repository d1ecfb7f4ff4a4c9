"""Inputs that were copied, moved, renamed, deleted or replaced after a run."""

import json
import shutil

import pytest

import track_transfer as tt
from track_transfer.cli import main
from track_transfer.labeling.decisions import Corrections
from track_transfer.pipeline.run_record import read_run_record

BOX = [3, 70, 21, 90]


def export_boxes(project, run="run"):
    tt.export(project / run, out=project / "out", val_fraction=0, min_score=0)
    return project.boxes("out/annotations/instances_train.json")


def check_first_image(project):
    name, label = next(iter(project.single_tagged().items()))
    project.correct({name: {"checked": [(label, BOX)], "complete": True}})
    return name, label


def test_copied_project_reads_its_own_tags(project, first_project):
    name = next(iter(project.single_tagged()))
    project.retag({name: ""})
    tt.transfer(project / "run", device="cpu")
    assert project.boxes()[name] == [] != first_project.boxes()[name]
    record = read_run_record(project / "run")
    assert [record.images, record.videos, record.cache] == [project / name for name in ("images", "videos", "cache")]


def test_run_moved_without_its_inputs_still_finds_them(project):
    project.run()
    expected = export_boxes(project)
    shutil.move(project / "run", project / "archive/2026/run")
    assert export_boxes(project, "archive/2026/run") == expected


def test_moved_inputs_are_reported_and_can_be_relocated(project):
    project.run()
    write_time, data = (project / "run/pseudo_gt.json").stat().st_mtime_ns, project / "data"
    data.mkdir()
    paths = [shutil.move(project / name, data / name) for name in ("images", "tags.csv", "videos")]
    for command in tt.review, tt.transfer:
        with pytest.raises(tt.TrackTransferError, match="tt run IMAGES --tags FILE --videos VIDEOS --out"):
            command(project / "run")
    tt.run(*paths, out=project / "run", train=False, device="cpu")
    assert (project / "run/pseudo_gt.json").stat().st_mtime_ns == write_time
    assert read_run_record(project / "run").images == data / "images"


@pytest.mark.parametrize("updates_tags", [True, False])
def test_renamed_image_keeps_its_corrections(project, updates_tags):
    name, label = check_first_image(project)
    (project / "images/day").mkdir()
    (project / "images" / name).rename(project / "images/day/new.jpg")
    if updates_tags:
        project.retag({name: None, "day/new.jpg": label})
    assert export_boxes(project)["day_new.jpg"] == [(label, BOX, 1)]
    if updates_tags:
        project.run()
        assert project.boxes()["day/new.jpg"] == [(label, BOX, 1)]
        page = tt.review(project / "run").read_text()
        decision, _ = json.JSONDecoder().raw_decode(page.partition('"day/new.jpg":')[2])
        assert decision["checked"] == [{"label": label, "box": BOX}]


def test_renamed_rejected_video_stays_rejected(project):
    project.correct(videos=["car/clip_0.mp4"])
    (project / "videos/car/clip_0.mp4").rename(project / "videos/car/new.mp4")
    assert project.run().classes[0].clips_rejected["car/new.mp4"] == "rejected in review"


def test_decision_does_not_spread_to_duplicate_file():
    corrections = Corrections(clips={"cat/a.mp4": {"digest": "1", "time": 1, "rejected": True}})
    assert list(corrections.match_videos({"cat/a.mp4": "1", "dog/a.mp4": "1"}).clips) == ["cat/a.mp4"]


@pytest.mark.parametrize("order", [("own.json", "other.json"), ("other.json", "own.json")])
def test_merging_decision_on_other_content_keeps_valid_decision(project, order):
    name, label = check_first_image(project)
    (project / "run/corrections.json").rename(project / "own.json")
    project.correct({name: {"digest": "f" * 32, "complete": True}}, file="other.json", time=99)
    tt.review(project / "run", corrections=[project / file for file in order * 2])
    assert export_boxes(project)[name] == [(label, BOX, 1)]
    assert len(json.loads((project / "run/corrections.json").read_text())["photos"]) == 2


def test_deleted_image_is_left_out_of_export_and_review(project):
    expected = export_boxes(project)
    deleted, retagged = list(project.single_tagged())[:2]
    (project / "images" / deleted).unlink()
    del expected[deleted]
    assert export_boxes(project) == expected
    assert deleted not in tt.review(project / "run").read_text()

    # The stored tags stand in only for an unedited table.
    project.retag({retagged: ""})
    with pytest.raises(tt.TrackTransferError, match=deleted):
        export_boxes(project)


def test_rerun_keeps_stored_tags_videos_and_settings(project):
    expected = project.run()
    assert tt.run(project / "images", out=project / "run", train=False, device="cpu") == expected
    assert read_run_record(project / "run").config == project.config


def test_inputs_that_lack_earlier_files_need_replace(project):
    project.run()
    record = (project / "run/run.json").read_bytes()
    images, videos = (shutil.copytree(project / name, project / f"new_{name}") for name in ("images", "videos"))
    (videos / "car/clip_0.mp4").unlink()
    (tags := project / "new.csv").write_text("\n".join((project / "tags.csv").read_text().splitlines()[:-2]))
    options = {"out": project / "run", "train": False, "device": "cpu"}
    for inputs, message in [
        ((images, tags), "2 of the run's images"),
        ((project / "images", tags), "2 of the run's images"),
        ((project / "images", None, videos), "1 of the run's videos, such as car/clip_0.mp4"),
    ]:
        with pytest.raises(tt.TrackTransferError, match=f"{message}.*--replace"):
            tt.run(*inputs, **options)
    assert (project / "run/run.json").read_bytes() == record

    tt.run(images, tags, config=project.config, replace=True, unlisted_images="skip", **options)
    assert (len(project.boxes()), read_run_record(project / "run").videos) == (10, None)


def test_dry_run_prints_parsed_inputs_and_writes_nothing(project, capsys):
    arguments = ["run", project / "images", "--tags", project / "tags.csv", "--out", project / "new", "--dry-run"]
    with pytest.raises(SystemExit, match="0"):
        main(list(map(str, arguments)))
    car_count = sum("car" in tags for tags in project.tags().values())
    assert f"car: {car_count} images" in "".join(capsys.readouterr())
    assert not (project / "new").exists()


def test_tag_options_are_stored_in_run(project):
    expected = project.boxes()
    rows = (f"{name},{tags},night\n" for name, tags in project.tags().items())
    (project / "tags.csv").write_text("image,species,labels\n" + "".join(rows))
    project.run(tag_column="species")
    tt.transfer(project / "run", device="cpu")
    assert project.boxes() == expected
    with pytest.raises(tt.TrackTransferError, match="tag_colum: Extra inputs"):
        project.run(tag_colum="species")
