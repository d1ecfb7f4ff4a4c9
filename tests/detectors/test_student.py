import json
import logging
from copy import deepcopy
from dataclasses import replace

import cv2
import numpy as np
import onnxruntime
import pytest
import torch
from PIL import Image

import track_transfer as tt
from track_transfer.detectors import onnx_export
from track_transfer.detectors.student_network import StudentNetwork
from track_transfer.structures.boxes import Detections, pairwise_iou
from track_transfer.structures.image_labels import ImageLabels, Instances, LabelSource
from track_transfer.training import distillation
from track_transfer.training.distillation_crops import CropSampler, LabeledImage
from track_transfer.utils.cache import Cache

CLASSES, COLORS = ("red", "blue"), ((230, 20, 20), (20, 20, 230))


def draw_squares(seed, size=(64, 64), side=18):
    """A square of each class, in opposite halves of the image."""
    rng, (width, height) = np.random.default_rng(seed), size
    pixels, classes, boxes = np.full((height, width, 3), 114, np.uint8), rng.permutation(2), []
    for half, index in enumerate(classes):
        x, y = half * width // 2 + rng.integers(width // 2 - side), rng.integers(height - side)
        pixels[y : y + side, x : x + side] = COLORS[index]
        boxes.append([x, y, x + side, y + side])
    detections = Detections(torch.tensor(boxes).float(), torch.from_numpy(classes), torch.ones(2))
    labels = ImageLabels.from_tags(size, [0, 1], 2).with_instances(
        Instances.from_detections(detections, LabelSource.USER)
    )
    return LabeledImage(str(seed), labels, lambda _: pixels)


def assert_finds_squares(image, boxes, classes, min_iou=0.5):
    truth = image.labels.instances
    overlaps = pairwise_iou(truth.boxes, torch.as_tensor(boxes)) * (truth.classes[:, None] == torch.as_tensor(classes))
    assert overlaps.amax(1).min() > min_iou


@pytest.fixture(scope="module")
def student(tmp_path_factory):
    images, cache = [draw_squares(seed) for seed in range(24)], Cache(tmp_path_factory.mktemp("cache"))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(distillation, "StudentNetwork", lambda count, pretrained: StudentNetwork(count))
        patch.setattr(distillation, "SCHEDULE", distillation.SCHEDULE.model_copy(update={"optimiser": "adamw"}))
        trained = distillation.train_student(CLASSES, images, 64, 50, 0, torch.device("cpu"), cache)
    return distillation.fit_thresholds(trained, images, [])


def test_crop_labels_enclose_the_pixels_of_their_class():
    sampler, label_count = CropSampler([draw_squares(seed, (160, 96), 30) for seed in range(3)], 160, 96), 0
    torch.manual_seed(0)
    for pixels, target in (sampler.sample_crop() for _ in range(20)):
        for box, index in zip(96 * target.labels.boxes, target.labels.classes.tolist(), strict=True):
            is_colored = pixels[..., 2 * index].astype(int) - pixels[..., 1] > 90
            x, y, width, height = cv2.boundingRect(is_colored.astype(np.uint8))
            assert box.tolist() == pytest.approx([x, y, x + width, y + height], abs=1)
            label_count += 1
    assert label_count >= 20


@pytest.mark.parametrize(
    ("size", "object_side", "expected"),
    [((2000, 1000), 400, 384), ((2000, 1000), 120, 640), ((640, 480), 8, 640), ((2000, 1000), 8, 768)],
)
def test_long_side_follows_object_size_up_to_the_image_and_the_teacher(size, object_side, expected):
    assert distillation.select_long_side([draw_squares(0, size, object_side)], teacher_side=768) == expected


def test_held_out_images_set_the_total_count(student):
    held_out = [draw_squares(seed) for seed in range(100, 110)]
    strict_labels = [
        replace(image, labels=replace(image.labels, instances=image.labels.instances[:1])) for image in held_out
    ]
    fitted = distillation.fit_thresholds(student, strict_labels, held_out)
    agreement = distillation.measure_agreement(fitted, held_out)
    assert [counts.teacher_boxes for counts in agreement.values()] == [10, 10]
    assert 20 <= sum(counts.student_boxes for counts in agreement.values()) <= 25
    assert sum(counts.matches for counts in agreement.values()) >= 16


def test_saved_student_is_small_and_gives_identical_detections(student, tmp_path):
    student.save(tmp_path)
    assert (tmp_path / "weights.safetensors").stat().st_size < 3e6
    loaded, image = tt.load_detector(tmp_path, "cpu"), draw_squares(200, (256, 256), 72)
    [expected], [actual] = student([image.read_pixels(0)]), loaded([image.read_pixels(0)])
    torch.testing.assert_close(vars(actual), vars(expected), rtol=0, atol=0)
    assert loaded.score_thresholds == student.score_thresholds
    assert_finds_squares(image, actual.boxes[:3], actual.classes[:3])


def test_onnx_graphs_take_any_size_and_match_torch(student, tmp_path, monkeypatch):
    student.save(tmp_path / "student")
    with pytest.raises(tt.TrackTransferError, match="--images"):
        tt.export(tmp_path / "student", "onnx", out=tmp_path / "int8", int8=True)
    # Both exports share one trace, which is most of their time.
    model = onnx_export._export_core(student.build_onnx_core((64, 64), 0.1))
    monkeypatch.setattr(onnx_export, "_export_core", lambda _: deepcopy(model))
    (tmp_path / "images").mkdir()
    for seed in range(4):
        Image.fromarray(draw_squares(seed).read_pixels(0)).save(tmp_path / f"images/{seed}.png")
    monkeypatch.setattr(logging.root, "handlers", [])
    paths = [
        tt.export(
            tmp_path / "student", "onnx", out=tmp_path / name, int8=name == "int8", images=tmp_path / "images"
        ).path
        for name in ("float32", "int8")
    ]
    assert not logging.root.handlers
    assert paths[1].stat().st_size < paths[0].stat().st_size / 2.5
    float_session, int8_session = map(onnxruntime.InferenceSession, paths)

    for size in (64, 64), (64, 32), (32, 64):
        pixels = draw_squares(300, size, 14).read_pixels(0)
        [expected], (boxes, scores, classes) = student([pixels], 0.1), float_session.run(None, {"image": pixels})
        assert classes.tolist() == expected.classes.tolist() != []
        np.testing.assert_allclose(scores, expected.scores, atol=2e-3)
        np.testing.assert_allclose(boxes, expected.boxes, atol=0.2)
    for session in float_session, int8_session:
        for image in draw_squares(301, (331, 290), 90), draw_squares(302, (50, 45), 14):
            boxes, _, classes = session.run(None, {"image": image.read_pixels(0)})
            assert_finds_squares(image, boxes[:3], classes[:3])
        assert session.run(None, {"image": np.zeros((1, 999, 3), np.uint8)})[0].shape[1] == 4
    metadata = json.loads(paths[1].with_suffix(".json").read_text())
    assert (metadata["precision"], metadata["width"], metadata["height"]) == ("int8", 64, 64)
