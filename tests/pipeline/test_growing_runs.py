"""Runs from videos alone, added batches, and stable IDs, with the tiny backbone."""

import json
import shutil

import pytest
from PIL import Image, ImageOps

import track_transfer as tt


def read_json(path):
    return json.loads(path.read_text())


def export_coco(project, run="run", **options):
    """Each split's content."""
    tt.export(project / run, out=project / "export", min_score=0, **{"val_fraction": 0} | options)
    return [read_json(path) for path in sorted((project / "export/annotations").iterdir())]


def get_ids(coco, key):
    return {entry.get("file_name") or entry["name"]: entry["id"] for entry in coco[key]}


def write_batch(project, directory, tags):
    """Mirror images of the first images, under the same names."""
    (project / directory).mkdir(parents=True)
    names = list(project.tags())[: len(tags)]
    for name in names:
        ImageOps.mirror(Image.open(project / "images" / name)).save(project / directory / name)
    (project / "batch.csv").write_text("image,labels\n" + "".join(map("{},{}\n".format, names, tags, strict=True)))
    return names


def test_videos_alone_become_tagged_frames(project):
    summary = tt.run(
        project / "videos", out=project / "new", train=False, config=project.config, cache=project / "cache"
    )

    assert [(row.name, len(row.clips_used) + len(row.clips_rejected)) for row in summary.classes] == [
        ("car", 2),
        ("fish", 2),
    ]
    [coco] = export_coco(project, "new")
    classes = {category["id"]: category["name"] for category in coco["categories"]}
    videos = {image["id"]: image["video"] for image in coco["images"]}
    assert len(set(videos.values())) == 4
    assert all(videos[box["image_id"]].startswith(classes[box["category_id"]]) for box in coco["annotations"])


def test_interval_run_keeps_times_and_groups_and_takes_a_batch(project):
    rows = [f"{name}/clip_{index}.mp4,2,13,{name},site {index}\n" for name in ("car", "fish") for index in (0, 1)]
    (project / "intervals.csv").write_text("video,start frame,end frame,class,group\n" + "".join(rows))
    options = {"out": project / "new", "config": project.config, "cache": project / "cache", "fps": 6}

    summary = tt.run(videos=project / "videos", tags=project / "intervals.csv", **options)

    assert all(len(row.clips_used) + len(row.clips_rejected) == 2 for row in summary.classes)
    splits = [
        {image["video"].split("/")[1] for image in coco["images"]}
        for coco in export_coco(project, "new", val_fraction=0.5)
    ]
    assert sorted(map(sorted, splits)) == [["clip_0.mp4"], ["clip_1.mp4"]]

    (project / "week 2").mkdir()
    shutil.copy(project / "videos/car/clip_0.mp4", project / "week 2/case.mp4")
    (project / "week 2.csv").write_text("video,start,end,class\ncase,0.1,0.4,Car\n")
    tt.add_images(project / "new", project / "week 2", project / "week 2.csv")
    images = read_json(project / "new/refined_gt.json")["images"]
    assert [image["timestamp"] for image in images if image["video"] == "case.mp4"] == [0, 0.167, 0.333, 0.5]
    assert tt.review(project / "new").is_file()


@pytest.mark.parametrize("directory", ["week 2", "images/week 2"])
def test_batch_is_labeled_and_changes_no_earlier_label(project, directory):
    project.run(train=True)
    earlier, earlier_ids = project.boxes("run/refined_gt.json"), get_ids(export_coco(project)[0], "images")
    car, negative, ant = (f"week 2/{name}" for name in write_batch(project, directory, ["CAR", "", "ant"]))

    for expected_count in 1, 0:
        summary = tt.add_images(project / "run", project / directory, project / "batch.csv")
        assert [row.images for row in summary.classes] == [expected_count, 0, expected_count]

    actual = project.boxes("run/refined_gt.json")
    assert {label for label, *_ in actual.pop(car)} == {"car"}
    assert actual == earlier | {negative: [], ant: []}
    [coco] = export_coco(project)
    assert get_ids(coco, "images") == earlier_ids | {"week_2_photo_000.jpg": 13, "week_2_photo_001.jpg": 14}
    assert ant in tt.review(project / "run").read_text()

    summary = project.run(train=True)

    changes = read_json(project / "run/label_changes.json")
    assert {box["label"] for box in changes[ant]["added"]} == {"ant"}
    assert f"labels of {len(changes)} of 15 earlier images changed" in summary.notes[-1]
    assert tt.load_detector(project / "run").classes == ("car", "fish", "ant")


def test_batch_directory_is_not_taken_for_a_class(project):
    for name, label in project.single_tagged().items():
        (project / "sorted" / label).mkdir(parents=True, exist_ok=True)
        shutil.copy(project / "images" / name, project / "sorted" / label)
    tt.run(project / "sorted", out=project / "new", config=project.config, cache=project / "cache")
    write_batch(project, "sorted/week 2/car", ["", ""])

    summary = tt.add_images(project / "new", project / "sorted/week 2")

    assert [(row.name, row.images) for row in summary.classes] == [("car", 2), ("fish", 0)]


def test_batch_needs_a_detector(project):
    with pytest.raises(tt.TrackTransferError, match="no up-to-date detector"):
        tt.add_images(project / "run", project / "images")


def test_ids_survive_added_and_removed_classes_and_images(project):
    earlier_ids = get_ids(read_json(project / "run/pseudo_gt.json"), "images")
    (project / "images/photo_000.jpg").rename(project / "images/renamed.jpg")
    (project / "images/photo_001.jpg").unlink()
    ImageOps.flip(Image.open(project / "images/photo_002.jpg")).save(project / "images/a.jpg")
    project.retag({name: tags.replace("car", "bus") for name, tags in project.tags().items()})
    project.retag({"photo_000.jpg": None, "photo_001.jpg": None, "renamed.jpg": "fish", "a.jpg": "bus"})
    (project / "videos/car").rename(project / "videos/bus")

    project.run()

    [coco] = export_coco(project)
    assert get_ids(coco, "categories") == {"car": 1, "fish": 2, "bus": 3}
    assert get_ids(coco, "images").items() <= (earlier_ids | {"renamed.jpg": 1, "a.jpg": 13}).items()
    assert {box["category_id"] for box in coco["annotations"] if box["image_id"] == 13} == {3}


def test_group_column_keeps_images_in_one_split(project):
    rows = [f"{name},{tags},{index % 2}\n" for index, (name, tags) in enumerate(project.tags().items())]
    (project / "tags.csv").write_text("image,labels,Group\n" + "".join(rows))

    splits = export_coco(project, val_fraction=0.5)

    assert sorted([*{image["id"] % 2 for image in coco["images"]}] for coco in splits) == [[0], [1]]
