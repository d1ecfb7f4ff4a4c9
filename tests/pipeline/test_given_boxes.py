"""`--boxes`, untagged images and quality.json, with the tiny backbone."""

import json
import shutil

import pytest
from PIL import Image

import track_transfer as tt
from track_transfer.cli import main
from track_transfer.labeling import assessment
from track_transfer.pipeline import transfer_sources
from track_transfer.pipeline.box_import import import_corrections
from track_transfer.pipeline.run_directory import open_run
from track_transfer.pipeline.workspace import resume_run
from track_transfer.structures.image_labels import UNKNOWN

BOX, OTHER_BOX = [10, 12, 50, 60], [60, 20, 100, 70]


def write_box_file(project, boxes, classes=("car", "fish"), name="boxes.json"):
    """`boxes` maps image names to rows of (class name, corners)."""
    rows = [(image_id, *row) for image_id, image_rows in enumerate(boxes.values()) for row in image_rows]
    content = {
        "categories": [{"id": index, "name": label} for index, label in enumerate(classes)],
        "images": [{"id": index, "file_name": file_name} for index, file_name in enumerate(boxes)],
        "annotations": [
            {"image_id": image_id, "category_id": classes.index(label), "bbox": [x1, y1, x2 - x1, y2 - y1]}
            for image_id, label, (x1, y1, x2, y2) in rows
        ],
    }
    (project / name).write_text(json.dumps(content))
    return project / name


def find_image(project, label, index=0):
    return [name for name, tags in project.single_tagged().items() if tags == label][index]


def export_boxes(project, run="run", **options):
    tt.export(project / run, out=project / "export", val_fraction=0, min_score=0, **options)
    return project.boxes("export/annotations/instances_train.json")


def test_new_boxes_rerun_neither_mining_nor_tracking(project, monkeypatch):
    name, stages = find_image(project, "car"), json.loads((project / "run/run.json").read_text())["stages"]
    monkeypatch.setattr(transfer_sources, "analyze_videos", None)
    monkeypatch.setattr(transfer_sources, "fit_class_models", None)

    summary = tt.transfer(project / "run", boxes=write_box_file(project, {name: [("car", BOX)]}))

    assert json.loads((project / "run/run.json").read_text())["stages"]["mine"] == stages["mine"]
    assert project.boxes()[name] == export_boxes(project)[name] == [("car", BOX, 1)]
    quality = json.loads((project / "run/quality.json").read_text())
    assert quality["car"]["recall"] is not None
    assert quality["car"]["source_weights"].keys() <= summary.classes[0].source_weights.keys()
    assert {label: entry["rating"] for label, entry in quality.items()} == {
        row.name: row.quality.rating for row in summary.classes
    }
    assert not (project / "run/corrections.json").exists()


@pytest.mark.parametrize(
    ("classes", "is_partial", "expected"),
    [(("CAR", "fish"), None, {0, 1}), (("CAR",), None, {0}), (("CAR",), True, set())],
)
def test_listed_image_is_settled_for_classes_of_file(project, classes, is_partial, expected):
    name = find_image(project, "car")
    boxes = write_box_file(project, {name: [("CAR", BOX)]}, classes)

    with resume_run(project / "run", boxes=boxes, partial_boxes=is_partial) as workspace:
        status = workspace.review_statuses[name]

    assert (status.settled, status.checked.boxes.tolist()) == (expected, [BOX])


def test_later_of_correction_and_box_file_applies(project):
    name = find_image(project, "car")
    project.correct({name: {"checked": [("car", OTHER_BOX)], "complete": True}})
    with resume_run(project / "run", boxes=write_box_file(project, {name: [("car", BOX)]})):
        pass
    assert export_boxes(project)[name] == [("car", BOX, 1)]

    project.correct({name: {"checked": [("car", OTHER_BOX)], "complete": True}}, time=2**50)
    assert export_boxes(project)[name] == [("car", OTHER_BOX, 1)]

    write_box_file(project, {name: [("car", [1, 2, 30, 40])]})
    assert export_boxes(project)[name] == [("car", [1, 2, 30, 40], 1)]

    (project / "boxes.json").unlink()
    assert export_boxes(project)[name] == [("car", [1, 2, 30, 40], 1)]


def test_boxes_of_untagged_class_are_refused(project):
    boxes = write_box_file(project, {find_image(project, "car"): [("cars", BOX)]}, ("cars",))

    with pytest.raises(tt.TrackTransferError, match=r"boxes of cars, but no image is tagged.*Did you mean 'car'"):
        tt.transfer(project / "run", boxes=boxes)


@pytest.mark.parametrize("is_partial", [False, True])
def test_boxes_alone_label_every_image(project, is_partial):
    boxes = {find_image(project, "car"): [("car", BOX)], find_image(project, "fish"): [("fish", OTHER_BOX)]}
    (project / "all").mkdir()
    shutil.move(project / "images", project / "all/day 1")
    options = {"config": project.config, "cache": project / "cache", "partial_boxes": is_partial}

    summary = tt.run(project / "all", boxes=write_box_file(project, boxes), out=project / "new", **options)

    assert [row.name for row in summary.classes] == ["car", "fish"]
    actual = project.boxes("new/refined_gt.json")
    assert len(actual) == 12
    assert all((*rows[0], 1) in actual[f"day 1/{name}"] for name, rows in boxes.items())


def test_untagged_images_are_labeled_but_never_mined(project, monkeypatch):
    marked, unlisted = find_image(project, "car"), find_image(project, "fish")
    project.retag({marked: "?", unlisted: None})
    monkeypatch.setattr("track_transfer.labeling.predicted_labels.LABEL_SCORE", 0)

    project.run()

    with resume_run(project / "run") as workspace:
        assert not {marked, unlisted} & {image.name for image in workspace.dataset.images}
    exported = export_boxes(project)
    assert exported[marked]
    assert exported[unlisted] == project.boxes()[unlisted] != []


def test_export_round_trip_becomes_corrections(project):
    name = find_image(project, "car")
    (project / "images/day 1").mkdir()
    Image.open(project / "images" / name).rotate(180).save(project / "images/day 1/a.b.png")
    project.retag({"day 1/a.b.png": "car"})
    project.run()
    assert "day_1_a_b.png" in export_boxes(project)

    with open_run(project / "run") as run:
        import_corrections(run, write_box_file(project, {"day_1_a_b.png": [("fish", BOX)]}))

    assert list(json.loads((project / "run/corrections.json").read_text())["photos"]) == ["day 1/a.b.png"]
    assert export_boxes(project)["day_1_a_b.png"] == [("fish", BOX, 1)]


def test_poor_rating_is_printed_and_repeated_by_export(project, capsys, caplog):
    record = json.loads((project / "run/run.json").read_text())
    car, fish = record["stages"]["transfer"]["summary"]["classes"]
    car |= {"quality": {"rating": "poor", "reason": "Why.", "next_step": "Box."}, "wrong_tags": list("abcdefg")}
    fish["quality"] = None
    (project / "run/run.json").write_text(json.dumps(record))

    with pytest.raises(SystemExit):
        main(["assess", str(project / "run")])
    export_boxes(project)

    output, quality = capsys.readouterr().out, json.loads((project / "run/quality.json").read_text())
    assert all(text in output for text in ("car is poor. Why.", "Next: Box.", "e and 2 more", "fish is unverified"))
    assert quality["car"]["wrong_tags"] == list("abcdefg")
    assert "car are rated poor. Why. Box." in caplog.text


@pytest.mark.parametrize("command", ["transfer", "run"])
def test_second_box_file_cannot_drop_boxes_of_first(project, command):
    first, second = ({find_image(project, "car", index): [("car", BOX)]} for index in (0, 1))
    with resume_run(project / "run", boxes=write_box_file(project, first)):
        pass

    def apply_boxes(boxes):
        path = write_box_file(project, boxes, name="second.json")
        return project.run(boxes=path) if command == "run" else tt.transfer(project / "run", boxes=path)

    with pytest.raises(tt.TrackTransferError, match=r"lacks 1 of the images that boxes\.json lists"):
        apply_boxes(second)
    apply_boxes(first | second)
    assert all(project.boxes()[name] == [("car", BOX, 1)] for name in first | second)


def test_rating_of_boxes_alone_ignores_tags_that_follow_from_boxes(project, monkeypatch):
    boxes = {find_image(project, "car"): [("car", BOX)], find_image(project, "fish"): [("fish", OTHER_BOX)]}
    presence, select_labels = [], assessment.select_labels

    def record_presence(tags, *arguments):
        presence.extend(image.presence.tolist() for image in tags)
        return select_labels(tags, *arguments)

    monkeypatch.setattr(assessment, "select_labels", record_presence)
    options = {"config": project.config, "cache": project / "cache", "train": False}
    tt.run(project / "images", boxes=write_box_file(project, boxes), out=project / "new", **options)

    assert presence == [[UNKNOWN, UNKNOWN]] * 2


def test_first_boxes_renew_tile_count(project, monkeypatch):
    monkeypatch.setattr("track_transfer.pipeline.workspace.select_tile_count", lambda *arguments: 2)
    path = write_box_file(project, {find_image(project, "car"): [("car", BOX)]})

    for boxes, expected in (None, 1), (path, 2):
        with resume_run(project / "run", boxes=boxes) as workspace:
            assert workspace.extractor.tiles == expected
