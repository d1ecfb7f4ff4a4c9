"""Runs, corrections and detectors of format 1 give the results that they gave when they were written."""

import json
import lzma
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import track_transfer as tt
from track_transfer.pipeline.input_sources import read_run_images
from track_transfer.pipeline.run_record import read_run_record

FIXTURES = Path(__file__).parent / "format_1"
DETECTOR_DIRECTORIES = {"dense": "run", "mist": "detectors/mist", "rcnn": "detectors/rcnn"}

# The heads run in bfloat16 where the CPU has it, which moves these boxes by up to 0.3 px and their scores by 0.008.
BOX_TOLERANCE_PIXELS = 1.0
SCORE_TOLERANCE = 0.025
# Among boxes with lower scores, rounding can change which one non-maximum suppression keeps.
MIN_COMPARED_SCORE = 0.3


@pytest.fixture
def root(tmp_path):
    return unpack_fixtures(shutil.copytree(FIXTURES, tmp_path / "format_1"))


def unpack_fixtures(directory):
    """Decompress the weights in a copy of the fixtures, and point the paths in run.json at the copy."""
    for archive in list(directory.rglob("*.xz")):
        archive.with_suffix("").write_bytes(lzma.decompress(archive.read_bytes()))
        archive.unlink()
    record = directory / "run" / "run.json"
    escaped_path = json.dumps(directory.as_posix())[1:-1]
    record.write_text(record.read_text().replace("FIXTURE_DIRECTORY", escaped_path))
    return directory


def read_json(path):
    return json.loads(path.read_bytes())


def read_boxes(*paths):
    """Maps each image name in the COCO files to its rows of (class name, x1, y1, x2, y2, score)."""
    boxes = {}
    for coco in map(read_json, paths):
        class_names = {category["id"]: category["name"] for category in coco["categories"]}
        rows = {image["id"]: boxes.setdefault(image["file_name"], []) for image in coco["images"]}
        for annotation in coco["annotations"]:
            x, y, width, height = annotation["bbox"]
            box_xyxy = x, y, round(x + width, 2), round(y + height, 2)
            rows[annotation["image_id"]].append(
                (class_names[annotation["category_id"]], *box_xyxy, annotation["score"])
            )
    return boxes


def export_boxes(root):
    tt.export(root / "run", "coco", out=root / "export")
    return read_boxes(*(root / "export" / "annotations").glob("*.json"))


def assert_corrections_applied(boxes):
    decisions = read_json(FIXTURES / "run" / "corrections.json")["photos"]
    assert len(decisions) == 13
    for name, decision in decisions.items():
        compared_rows = [row for row in boxes[name] if decision["complete"] or row[5] == 1]
        assert sorted(compared_rows) == sorted((box["label"], *box["box"], 1.0) for box in decision["checked"])
        for box in decision["rejected"]:
            assert not any(row[1:5] == pytest.approx(box["box"], abs=BOX_TOLERANCE_PIXELS) for row in boxes[name])


def is_same_detection(first, second):
    return (
        first[0] == second[0]
        and first[1:5] == pytest.approx(second[1:5], abs=BOX_TOLERANCE_PIXELS)
        and first[5] == pytest.approx(second[5], abs=SCORE_TOLERANCE)
    )


def find_unmatched(boxes, reference):
    return [
        (name, row)
        for name, rows in boxes.items()
        for row in rows
        if row[5] >= MIN_COMPARED_SCORE and not any(is_same_detection(row, other) for other in reference[name])
    ]


def assert_detections_match(actual, kind, fixtures=FIXTURES):
    expected = read_boxes(fixtures / "expected" / f"detections_{kind}.json")
    assert sum(row[5] >= MIN_COMPARED_SCORE for rows in expected.values() for row in rows) >= 20
    assert actual.keys() == expected.keys()
    assert find_unmatched(expected, actual) == []
    assert find_unmatched(actual, expected) == []


@pytest.mark.parametrize("split", ["train", "val"])
def test_export_equals_stored_export(root, split):
    tt.export(root / "run", "coco", out=root / "export")

    actual = read_json(root / "export" / "annotations" / f"instances_{split}.json")
    expected = read_json(FIXTURES / "expected" / f"instances_{split}.json")
    for key in "categories", "images", "annotations":
        assert actual[key] == expected[key]
    for name in (image["file_name"] for image in expected["images"]):
        assert (root / "export" / "images" / split / name).read_bytes() == (FIXTURES / "images" / name).read_bytes()


@pytest.mark.parametrize("kind", DETECTOR_DIRECTORIES)
def test_detect_matches_stored_detections(root, kind):
    tt.detect(root / DETECTOR_DIRECTORIES[kind], root / "images", out=root / "detections.json", device="cpu")

    assert_detections_match(read_boxes(root / "detections.json"), kind)


def test_detector_loads_without_run_directory_or_backbone_file(root):
    directory = shutil.move(root / "run" / "detector", root / "standalone")
    shutil.rmtree(root / "run")
    (root / "backbone.safetensors").unlink()
    paths = sorted((root / "images").iterdir())

    detector = tt.load_detector(directory, device="cpu")
    results = detector([np.array(Image.open(path)) for path in paths])

    assert tuple(detector.classes) == ("car", "fish")
    actual = {
        path.name: [
            (detector.classes[class_index], *box, score)
            for class_index, box, score in zip(
                result.classes.tolist(), result.boxes.tolist(), result.scores.tolist(), strict=True
            )
        ]
        for path, result in zip(paths, results, strict=True)
    }
    assert_detections_match(actual, "dense")


def test_export_applies_stored_corrections(root):
    assert_corrections_applied(export_boxes(root))


def test_merging_new_corrections_preserves_stored_corrections(root):
    stored = read_json(FIXTURES / "run" / "corrections.json")
    expected = read_boxes(*(FIXTURES / "expected").glob("instances_*.json"))
    decision = stored["photos"]["photo_000.jpg"]
    update = decision | {"time": decision["time"] + 1, "checked": [{"label": "car", "box": [10, 20, 50, 60]}]}
    (root / "update.json").write_text(json.dumps({"format": 1, "photos": {"photo_000.jpg": update}}))

    page = tt.review(root / "run", corrections=[root / "update.json"])

    assert page.read_bytes() != (FIXTURES / "run" / "review" / "index.html").read_bytes()
    merged = read_json(root / "run" / "corrections.json")
    assert merged["photos"] == stored["photos"] | {"photo_000.jpg": update}
    assert merged["clips"] == stored["clips"]
    assert export_boxes(root) == expected | {"photo_000.jpg": [("car", 10, 20, 50, 60, 1.0)]}


def test_corrections_survive_recomputing_transfer_stage(root):
    summary = tt.transfer(root / "run", settings={"voting.modes": 3, "candidates.model": None}, device="cpu")

    assert [name for row in summary.classes for name in row.clips_rejected] == ["fish/clip_1.mp4"]
    assert_corrections_applied(read_boxes(root / "run" / "pseudo_gt.json"))


@pytest.mark.parametrize("class_name", ["empty", "unknown", "no car"])
def test_class_name_that_is_now_reserved_stays_a_class(root, class_name):
    (root / "tags.csv").write_text((root / "tags.csv").read_text().replace("fish", class_name))
    shutil.copy(root / "images" / "photo_000.jpg", root / "images" / "unlisted.jpg")

    table, _ = read_run_images(read_run_record(root / "run"))

    assert table.classes == ("car", class_name)
    assert len(table.images) == 20


def test_run_opens_with_unreadable_tags(root):
    (root / "tags.csv").write_text("not a table")

    assert export_boxes(root) == read_boxes(*(FIXTURES / "expected").glob("instances_*.json"))
    assert tt.review(root / "run").is_file()
    assert {report.rating for report in tt.assess_quality(root / "run").values()} == {"unverified"}
