"""What the live server learns, on drawn scenes with known boxes."""

import json
import shutil

import pytest
import torch
from torchvision.ops import box_convert, box_iou


@pytest.fixture(scope="module")
def truth(demo_dataset):
    """Each image's (class, corners)."""
    coco = json.loads(demo_dataset.truth.read_text())
    classes = {category["id"]: category["name"] for category in coco["categories"]}
    return {
        image["file_name"]: [
            (classes[entry["category_id"]], box_convert(torch.tensor(entry["bbox"]), "xywh", "xyxy").tolist())
            for entry in coco["annotations"]
            if entry["image_id"] == image["id"]
        ]
        for image in coco["images"]
    }


def count_matches(expected, actual):
    """Both are lists of (class, corners)."""
    return sum(
        any(
            label == other_label and box_iou(torch.tensor([box]), torch.tensor([other])) > 0.5
            for other_label, other in actual
        )
        for label, box in expected
    )


def measure_predictions(update, truth, names):
    """The precision and the recall on these images."""
    predicted = {
        entry["name"]: [(box["label"], box["box"]) for box in entry["boxes"]] for entry in update["predictions"]
    }
    match_count = sum(count_matches(truth[name], predicted[name]) for name in names)
    return [match_count / sum(len(boxes[name]) for name in names) for boxes in (predicted, truth)]


def test_finished_images_teach_boxes_ratings_and_clicks(labeled_run, demo_dataset, truth, tmp_path, start_server):
    server, names = (
        start_server(shutil.copytree(labeled_run, tmp_path / "run")),
        [name for name in truth if truth[name]],
    )
    assert server.wait_until_learned(0)["predictions"] == []
    finished, others = names[::2], names[1::2]
    for name in finished:
        server.save_decision(demo_dataset.images / name, checked=truth[name], complete=True)
    update = server.wait_until_learned(len(finished))
    assert min(measure_predictions(update, truth, others)) > 0.6
    ratings = update["status"]["ratings"].values()
    assert ratings and all(rating["recall"]["value"] > 0.5 for rating in ratings)

    hits = []
    for name in others:
        for label, (x1, y1, x2, y2) in truth[name]:
            boxes = server.post_json("extents", image=name, label=label, point=[(x1 + x2) / 2, (y1 + y2) / 2])["boxes"]
            hits.append(count_matches([(label, [x1, y1, x2, y2])], [(label, box) for box in boxes[:1]]))
    assert sum(hits) > 0.7 * len(hits)


def test_stored_boxes_give_way_after_three_finished_images_even_outside_working_set(project, start_server, monkeypatch):
    monkeypatch.setattr("track_transfer.pipeline.active_learning.WORKING_SET_SIZE", 3)
    server, stored = start_server(project / "run"), project.boxes()
    server.wait_until_learned(0)
    for count, name in enumerate(list(project.tags())[1:4], start=1):
        server.save_decision(project / "images" / name, checked=[("car", [40, 30, 80, 70])], complete=True)
        update = server.wait_until_learned(count)
        assert len(update["predictions"]) == (12 if count == 3 else 0)
    assert update["status"]["ratings"].keys() == {"car"}
    for entry in update["predictions"]:
        kept = [box["box"] for box in entry["boxes"] if box["label"] != "car"]
        assert kept == [pytest.approx(box, abs=0.011) for label, box, _ in stored[entry["name"]] if label != "car"]
