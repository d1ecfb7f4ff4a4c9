import json

import numpy as np
import pytest
import torch
from PIL import Image

from track_transfer.datasets.box_files import read_boxes
from track_transfer.datasets.coco import AnnotationSet, ImageDetections
from track_transfer.datasets.export import export_boxes
from track_transfer.errors import InputProblemsError
from track_transfer.structures.boxes import Detections

SIZES = {"day/a.jpg": (200, 100), "night/a.jpg": (200, 100), "b.png": (101, 50)}


def write_coco_file(directory, *images):
    """Each image is (file_name, size, bboxes)."""
    content = {"images": [], "annotations": [], "categories": [{"id": 5, "name": "cat"}]}
    for index, (name, (width, height), boxes) in enumerate(images):
        content["images"].append({"id": index, "file_name": name, "width": width, "height": height})
        content["annotations"] += [{"image_id": index, "category_id": 5, "bbox": box} for box in boxes]
    (path := directory / "boxes.json").write_text(json.dumps(content))
    return path


def get_boxes(annotation_set):
    return {image.name: image.detections.boxes.round().tolist() for image in annotation_set.images}


@pytest.mark.parametrize("format", ["coco", "yolo", "voc"])
def test_export_round_trip_restores_names_and_boxes(tmp_path, format):
    names = ["a.bmp", "day/a.jpg", "day_a.png", "night/a.jpg", "night/b v1.2.png", "empty.jpg"]
    images = []
    for index, name in enumerate(names):
        (path := tmp_path / "images" / name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(np.random.default_rng(index).integers(0, 255, (40, 60, 3), np.uint8)).save(path)
        detections = Detections.from_class(index % 2, torch.tensor([[index + 2.0, 5, 30, 25]]), torch.ones(1))
        images.append(ImageDetections(name, (60, 40), Detections() if name == "empty.jpg" else detections))
    expected = AnnotationSet(("cat", "dog"), tuple(images))
    export_boxes(expected, tmp_path / "images", tmp_path / "export", format, val_fraction=0.4)
    actual = read_boxes(tmp_path / "export", dict.fromkeys(names, (60, 40)))
    assert (actual.classes, get_boxes(actual)) == (expected.classes, get_boxes(expected))
    assert [image.detections.classes.tolist() for image in actual.images] == [[0], [1], [0], [1], [0], []]


def test_boxes_are_rescaled_and_listed_negatives_are_kept(tmp_path, caplog):
    path = write_coco_file(
        tmp_path,
        ("images/8f3a2b1c-night_a.jpg", (200, 100), []),
        ("s3://bucket/b.png", (1005, 500), [[100, 100, 200, 500], [7, 7, 0, 0]]),
        ("other.jpg", (9, 9), []),
    )
    assert get_boxes(read_boxes(path, SIZES)) == {"night/a.jpg": [], "b.png": [[10, 10, 30, 50]]}
    assert "other.jpg" in caplog.text and "skipping 1 boxes" in caplog.text


@pytest.mark.parametrize(
    ("images", "cause"),
    [
        ([("a.jpg", (200, 100), [])], "could be 'day/a.jpg' or 'night/a.jpg'"),
        ([("day/a.jpg", (200, 100), []), ("day_a.jpg", (200, 100), [])], "both match 'day/a.jpg'"),
        ([("day/a.jpg", (100, 200), [])], "100 x 200 .* 200 x 100"),
        ([("day/a.jpg", (200, 100), [[0.1, 0.1, 0.5, 0.5]])], "fractions"),
        ([("day/a.jpg", (200, 100), [[300, 10, 5, 5]])], "outside"),
        ([("day/a.jpg", (200, 100), [[]])], "has no bbox"),
        ([("other.jpg", (200, 100), [])], "lists none of the images"),
    ],
)
def test_mismatched_box_file_error_reports_cause(tmp_path, images, cause):
    with pytest.raises(InputProblemsError, match=cause):
        read_boxes(write_coco_file(tmp_path, *images), SIZES)


def test_yolo_labels_without_images_are_matched(tmp_path):
    (tmp_path / "obj_train_data/day").mkdir(parents=True)
    (tmp_path / "obj.names").write_text("cat\n")
    (tmp_path / "train.txt").write_text("data/obj_train_data/day/a.jpg\n")
    (tmp_path / "obj_train_data/day/a.txt").write_text("0 0.5 0.5 0.2 0.4\n")
    (tmp_path / "obj_train_data/b.txt").touch()
    assert get_boxes(read_boxes(tmp_path, SIZES)) == {"day/a.jpg": [[80, 30, 120, 70]], "b.png": []}
