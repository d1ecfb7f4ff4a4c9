import json
from dataclasses import astuple, replace

import pytest
import torch
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from track_transfer.datasets.coco import AnnotationSet, ImageDetections, write_coco
from track_transfer.errors import InputProblemsError
from track_transfer.evaluation.detections import evaluate
from track_transfer.structures.boxes import Detections

LEFT, RIGHT, ELSEWHERE = (0, 0, 10, 10), (20, 0, 30, 10), (50, 50, 60, 60)


def make_cat_annotations(images):
    """Image name -> rows of (corners, score)."""

    def make_image(name, rows):
        boxes = torch.tensor([box for box, _ in rows], dtype=torch.float32).reshape(-1, 4)
        return ImageDetections(
            name, (100, 100), Detections.from_class(0, boxes, torch.tensor([score for _, score in rows]))
        )

    return AnnotationSet(("cat",), tuple(make_image(*item) for item in images.items()))


def write_truth(directory, images, flag=None):
    """`flag` is set on the last box."""
    write_coco(
        directory / "truth.json",
        make_cat_annotations({name: [(box, 1) for box in boxes] for name, boxes in images.items()}),
    )
    coco = json.loads((directory / "truth.json").read_text())
    if flag:
        coco["annotations"][-1][flag] = 1
    (directory / "truth.json").write_text(json.dumps(coco))
    return directory / "truth.json"


def test_metrics_match_hand_computed_example(tmp_path, capsys):
    truth = write_truth(tmp_path, {"a": [LEFT, RIGHT], "b": [LEFT], "c": [LEFT], "d": [], "unlisted": [LEFT]})
    predictions = {
        "a": [(LEFT, 0.8), (LEFT, 0.9), (RIGHT, 0.5)],
        "b": [((0, 0, 10, 7), 0.6)],
        "c": [],
        "d": [(LEFT, 0.7)],
    }
    result = evaluate(make_cat_annotations(predictions), truth, subset=True)
    # Ranked: TP, duplicate, FP, TP, TP. Precision is 1 up to recall 1/4, and 3/5 up to 3/4.
    assert astuple(result.mean)[:4] == pytest.approx((2 / 3, 1 / 3, (3 + 5 * 0.6) / 11, 0.25 + 0.5 * 0.6))
    assert result.mean.coco_ap50 == pytest.approx((26 + 50 * 0.6) / 101)
    assert (result.images, capsys.readouterr().out) == (4, "")


def test_iou_of_exactly_half_and_missing_box_count_as_misses(tmp_path):
    truth = write_truth(tmp_path, {"a": [LEFT]})
    assert astuple(evaluate(make_cat_annotations({"a": [((0, 0, 10, 5), 1)]}), truth).mean)[:4] == (0,) * 4
    assert astuple(evaluate(make_cat_annotations({"a": []}), truth).mean) == (0,) * 7


@pytest.mark.parametrize("flag", ["difficult", "iscrowd"])
def test_difficult_objects_count_for_corloc_only(tmp_path, flag):
    truth = write_truth(tmp_path, {"a": [LEFT], "b": [RIGHT]}, flag)
    assert astuple(
        evaluate(make_cat_annotations({"a": [(LEFT, 0.5)], "b": [(RIGHT, 0.9)]}), truth).mean
    ) == pytest.approx((1,) * 7)
    assert astuple(evaluate(make_cat_annotations({"a": [(LEFT, 0.5)], "b": []}), truth).mean) == pytest.approx(
        (0.5, 0.5, 1, 1, 1, 1, 1)
    )


def test_coco_metrics_match_pycocotools(tmp_path):
    generator = torch.Generator().manual_seed(0)
    truth, predictions = [], []
    for index in range(30):
        corners = torch.randint(60, (3, 2), generator=generator).float()
        true_detections = Detections(
            torch.cat([corners, corners + 30], 1), torch.randint(2, (3,), generator=generator), torch.ones(3)
        )
        jitter = torch.randint(-24, 25, (3, 4), generator=generator) / 4
        truth.append(ImageDetections(f"{index}.jpg", (100, 100), true_detections))
        jittered = Detections(
            true_detections.boxes + jitter, true_detections.classes, torch.rand(3, generator=generator)
        )
        predictions.append(replace(truth[-1], detections=jittered))
    predictions = AnnotationSet(("cat", "dog"), tuple(predictions))
    write_coco(tmp_path / "truth.json", replace(predictions, images=tuple(truth)))

    reference = COCO(tmp_path / "truth.json")
    write_coco(tmp_path / "detections.json", predictions)
    scorer = COCOeval(reference, COCO(tmp_path / "detections.json"), "bbox")
    scorer.evaluate()
    scorer.accumulate()
    scorer.summarize()
    assert astuple(evaluate(predictions, tmp_path / "truth.json").mean)[4:] == pytest.approx(tuple(scorer.stats[:3]))


def test_voc_coordinates_are_one_based(tmp_path):
    corners = "<xmin>1</xmin><ymin>1</ymin><xmax>2</xmax><ymax>2</ymax>"
    (tmp_path / "a.xml").write_text(
        f"<annotation><object><name>Cat</name><bndbox>{corners}</bndbox></object></annotation>"
    )
    assert evaluate(make_cat_annotations({"a.jpg": [((0, 0, 2, 2), 1)]}), tmp_path).mean.coco_ap == pytest.approx(1)


def test_images_match_across_directories_without_basename_collisions(tmp_path, caplog):
    truth = write_truth(tmp_path, {"day/a.jpg": [LEFT], "night/a.jpg": [RIGHT], "b.jpg": [LEFT], "x/c.jpg": [LEFT]})
    predictions = {
        "night/a.jpg": RIGHT,
        "all/day/a.jpg": LEFT,
        "copy/b.jpg": ELSEWHERE,
        "b.jpg": LEFT,
        "y/c.jpg": ELSEWHERE,
    }
    result = evaluate(make_cat_annotations({name: [(box, 1)] for name, box in predictions.items()}), truth, subset=True)
    assert (result.images, result.mean.corloc) == (3, 1)
    assert "Not scoring 2 images" in caplog.text


def test_unrelated_ground_truth_raises_error(tmp_path):
    truth = write_truth(tmp_path, {"a.jpg": [LEFT]})
    with pytest.raises(InputProblemsError, match="Do the names match"):
        evaluate(make_cat_annotations({"b.jpg": []}), truth)
    with pytest.raises(InputProblemsError, match=r"no box .* dog"):
        evaluate(replace(make_cat_annotations({"a.jpg": []}), classes=("dog",)), truth)
    with pytest.raises(InputProblemsError, match="not a COCO"):
        evaluate(make_cat_annotations({"a.jpg": []}), tmp_path)
