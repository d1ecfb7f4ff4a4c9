import base64
import io
import json
import re
import subprocess
import sys
from dataclasses import astuple

import numpy as np
import pytest
from PIL import Image
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

import track_transfer as tt
from track_transfer.cli import main
from track_transfer.evaluation.alignment import align_results
from track_transfer.evaluation.bootstrap import ClassRanking, compute_interval
from track_transfer.evaluation.box_tables import read_result, read_truth
from track_transfer.evaluation.matching import find_overlaps, match_coco
from track_transfer.visualization.drawing import get_class_color

CATEGORIES = [{"id": 3, "name": "cat"}, {"id": 7, "name": "<dog>"}, {"id": 8, "name": "herd"}]


def make_annotation(image_id, category_id, bbox, **fields):
    return {"image_id": image_id, "category_id": category_id, "bbox": bbox, "area": 1, "iscrowd": 0} | fields


def make_dataset(image_ids, annotations, categories=CATEGORIES, size=(100, 100)):
    images = [{"id": index, "file_name": f"{index}.jpg", "width": size[0], "height": size[1]} for index in image_ids]
    annotations = [annotation | {"id": index} for index, annotation in enumerate(annotations, 1)]
    return {"info": {}, "images": images, "categories": categories, "annotations": annotations}


def write_json(path, content):
    path.write_text(json.dumps(content))
    return path


def generate_boxes(seed, score_digits=1):
    """Overlapping objects, crowds, a class with only crowds, tied scores and tied IoUs."""
    rng, image_ids = np.random.default_rng(seed), [*range(20, 0, -1)]
    truth, detections = [], []
    for image_id in image_ids:
        for _ in range(rng.integers(7)):
            box, category_id = rng.integers([0, 0, 5, 5], [6, 6, 9, 9]) * 4, int(rng.choice([3, 7, 8]))
            is_crowd = int(category_id == 8 or rng.random() < 0.15)
            truth.append(make_annotation(image_id, category_id, box.tolist(), iscrowd=is_crowd))
            for _ in range(rng.integers(4)):
                shifted, score = box + rng.integers(-2, 3, 4) * 2, round(rng.random(), score_digits)
                detections.append(make_annotation(image_id, category_id, shifted.tolist(), score=score))
    return make_dataset(image_ids, truth), detections


def run_pycocotools(truth_path, detections, **params):
    truth = COCO(truth_path)
    scorer = COCOeval(truth, truth.loadRes([dict(detection) for detection in detections]), "bbox")
    vars(scorer.params).update({"areaRng": [[0, 1e10]], "maxDets": [1000]} | params)
    scorer.evaluate()
    scorer.accumulate()
    precision = np.ma.masked_less(scorer.eval["precision"], 0)
    return pytest.approx((precision.mean(), precision[0].mean(), precision[5].mean()))


@pytest.mark.parametrize("seed", range(8))
def test_results_list_matches_pycocotools(tmp_path, seed):
    truth, detections = generate_boxes(seed)
    truth_path = write_json(tmp_path / "truth.json", truth)
    actual = tt.eval(write_json(tmp_path / "list.json", detections), truth_path)
    assert astuple(actual.mean)[4:] == run_pycocotools(truth_path, detections)
    assert list(actual.per_class) == ["cat", "<dog>"]


def test_missing_images_and_classes_are_misses_unless_subset_is_set(tmp_path, caplog):
    truth, detections = generate_boxes(0)
    truth_path, image_ids = write_json(tmp_path / "truth.json", truth), [*range(1, 11)]
    detections = [entry for entry in detections if entry["image_id"] in image_ids and entry["category_id"] == 3]
    path = write_json(tmp_path / "half.json", make_dataset(image_ids, detections, CATEGORIES[:1]))
    assert astuple(tt.eval(path, truth_path).mean)[4:] == run_pycocotools(truth_path, detections)
    assert "lacks 10 images and 1 classes" in caplog.text
    expected = run_pycocotools(truth_path, detections, imgIds=image_ids, catIds=[3])
    assert astuple(tt.eval(path, truth_path, subset=True).mean)[4:] == expected


def test_truth_at_another_resolution_is_rescaled(tmp_path):
    result = write_json(tmp_path / "a.json", make_dataset([1], [make_annotation(1, 3, [10, 20, 30, 40])]))
    doubled = make_dataset([1], [make_annotation(1, 3, [20, 40, 60, 80])], size=(200, 200))
    assert tt.eval(result, write_json(tmp_path / "truth.json", doubled)).mean.coco_ap == 1
    write_json(tmp_path / "truth.json", make_dataset([1], [make_annotation(1, 3, [20, 20, 60, 40])], size=(200, 100)))
    with pytest.raises(tt.TrackTransferError, match=r"100 x 100, but 200 x 100.*--stretch"):
        tt.eval(result, tmp_path / "truth.json")
    assert tt.eval(result, tmp_path / "truth.json", stretch=True).mean.coco_ap == 1


def test_detections_per_image_are_not_limited(tmp_path):
    boxes = [make_annotation(1, 3, [index % 20 * 5, index // 20 * 5, 4, 4]) for index in range(400)]
    truth = write_json(tmp_path / "truth.json", make_dataset([1], boxes))
    assert astuple(tt.eval(write_json(tmp_path / "all.json", boxes), truth).mean) == (1,) * 7
    assert astuple(tt.eval(write_json(tmp_path / "none.json", []), truth).mean) == (0,) * 7
    with pytest.raises(tt.TrackTransferError, match="category_id 0 is not defined"):
        tt.eval(write_json(tmp_path / "zero.json", [make_annotation(1, 0, [0, 0, 4, 4])]), truth)


def test_weighted_ap_matches_pycocotools_on_resampled_images(tmp_path):
    dataset, detections = generate_boxes(1, score_digits=9)
    truth = read_truth(write_json(tmp_path / "truth.json", dataset))
    aligned = align_results([read_result(write_json(tmp_path / "list.json", detections), truth)], truth)
    overlaps = find_overlaps(aligned.results[0], aligned.truth.table)
    draw = np.random.default_rng(0).integers(20, size=20)
    ranking = ClassRanking(overlaps, match_coco(overlaps)[0], aligned.image_indices, 0)
    [actual] = ranking.compute_weighted_ap(np.bincount(draw, minlength=20)[:, None].astype(np.float32))

    def resample(entries):
        pairs = enumerate(draw + 1)
        return [entry | {"image_id": new} for new, old in pairs for entry in entries if entry["image_id"] == old]

    resampled = write_json(tmp_path / "resampled.json", make_dataset(range(20), resample(dataset["annotations"])))
    expected = run_pycocotools(resampled, resample(detections), catIds=[3]).expected[1]
    assert actual == pytest.approx(expected, abs=2e-3)


def test_paired_interval_detects_difference_that_separate_intervals_hide(tmp_path):
    boxes = [make_annotation(index, 3, [0, 0, 9, 9]) for index in range(200)]
    truth = write_json(tmp_path / "truth.json", make_dataset(range(200), boxes))
    paths = [write_json(tmp_path / f"{count}.json", boxes[:count]) for count in (100, 112)]
    first, second = tt.eval(paths, truth).results
    # AP50 is the recall here: a binomial proportion, with the interval 0.5 +- 1.96 * sqrt(0.25 / 200).
    assert first.ap50_interval == pytest.approx((0.43, 0.57), abs=0.015)
    assert second.ap50_interval[0] < first.ap50_interval[1]
    assert second.ap50_difference_interval == pytest.approx((0.03, 0.09), abs=0.015)


def test_command_writes_json_and_report_with_errors_by_type(tmp_path, capsys):
    objects = [(3, [0, 0, 20, 20]), (3, [30, 0, 20, 20]), (7, [0, 60, 20, 20])]
    truth = write_json(tmp_path / "truth.json", make_dataset([1], [make_annotation(1, *entry) for entry in objects]))
    boxes = {
        "correct": [0, 0, 20, 20],
        "duplicate": [1, 1, 20, 20],
        "confused": [0, 60, 20, 20],
        "merged": [0, 0, 50, 20],
        "loose": [25, 0, 40, 40],
        "part": [32, 2, 5, 5],
        "shifted": [40, 5, 20, 20],
        "background": [70, 70, 20, 20],
    }
    detections = [make_annotation(1, 3, box, score=0.9) for box in boxes.values()]
    result = write_json(tmp_path / "a.json", [*detections, make_annotation(1, 3, [30, 0, 20, 20], score=0.1)])
    Image.new("RGB", (50, 50)).save(tmp_path / "1.jpg")
    outputs = [f"--out={tmp_path / 'scores.json'}", f"--report={tmp_path / 'report.html'}", f"--images={tmp_path}"]
    with pytest.raises(SystemExit, match=r"^0$"):
        main(["eval", str(result), str(truth), f"--truth={truth}", *outputs])
    assert "truth.json minus a.json: AP50 +" in capsys.readouterr().out
    first, _ = json.loads((tmp_path / "scores.json").read_text())["results"]
    assert first["errors"]["cat"] == dict.fromkeys([*boxes, "missed"], 1)
    assert first["evaluation"]["instances"] == {"cat": 2, "<dog>": 1}
    report = (tmp_path / "report.html").read_text()
    assert report.count("<polyline") == 4 and "<dog>" not in report and str(tmp_path) not in report
    [encoded] = re.findall(r'base64,([^"]+)', report)
    pixel = Image.open(io.BytesIO(base64.b64decode(encoded))).getpixel((512, 574))  # On the background box's edge.
    assert pixel == pytest.approx(get_class_color(8), abs=70)
    with pytest.raises(tt.TrackTransferError, match="is an input"):
        tt.eval(result, truth, out=result)


def test_interval_contains_estimate_although_resampling_inflates_ap():
    assert compute_interval(np.linspace(0.6, 0.7, 1001), 0.5, minimum=0) == pytest.approx((0.4525, 0.5475))
    assert compute_interval(np.linspace(0.6, 0.7, 1001), 0.99, minimum=0)[1] == 1


def test_scoring_and_status_do_not_import_torch():
    modules = "track_transfer.pipeline.evaluate, track_transfer.pipeline.run_status, track_transfer.cli.tables"
    program = f"import sys, {modules}; print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", program], text=True).strip() == "False"
