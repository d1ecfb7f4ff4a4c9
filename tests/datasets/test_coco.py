import json

import pytest
import torch

from track_transfer.datasets.coco import AnnotationSet, ImageDetections, read_coco, write_coco
from track_transfer.errors import InputProblemsError
from track_transfer.structures.boxes import Detections

DETECTIONS = Detections(torch.tensor([[1.004, 2.5, 11.126, 22.5]]), torch.tensor([1]), torch.tensor([0.1234567]))
ANNOTATION_SET = AnnotationSet(
    ("cat", "vélo"), (ImageDetections("a/é.jpg", (40, 30), DETECTIONS), ImageDetections("b.jpg", (5, 6), Detections()))
)


def test_written_coco_file_has_required_fields(tmp_path):
    write_coco(path := tmp_path / "boxes.json", ANNOTATION_SET)
    written = json.loads(path.read_text())
    assert written["annotations"] == [
        {"id": 1, "image_id": 1, "category_id": 2, "bbox": [1, 2.5, 10.13, 20], "area": 202.6}
        | {"iscrowd": 0, "score": 0.12346}
    ]
    assert written["images"][1] == {"id": 2, "file_name": "b.jpg", "width": 5, "height": 6}
    assert written["licenses"] == [] and "model-labelled" in written["info"]["description"]


def test_coco_round_trip_is_lossless(tmp_path):
    write_coco(first := tmp_path / "first.json", ANNOTATION_SET)
    write_coco(second := tmp_path / "second.json", loaded := read_coco(first))
    assert first.read_bytes() == second.read_bytes()
    assert loaded.images[1].detections.boxes.shape == (0, 4)


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ('"image_id": 1', '"image_id": 7', "annotations.0: no image has the id 7"),
        ('"category_id": 2', '"category_id": 0', "no category has the id 0"),
        ('"id": 2, "file_name"', '"id": 1, "file_name"', "used twice"),
        ("10.13", "NaN", "annotations.0.bbox.2"),
        ('"width": 5, ', "", "no width"),
        ('"images"', '"pictures"', "images: Field required"),
        ("}]}", "", "not a COCO dataset"),
    ],
)
def test_invalid_coco_error_reports_location(tmp_path, old, new, cause):
    write_coco(path := tmp_path / "boxes.json", ANNOTATION_SET)
    path.write_text(path.read_text().replace(old, new))
    with pytest.raises(InputProblemsError, match=cause):
        read_coco(path)
