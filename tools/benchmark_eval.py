"""CPU seconds of `tt eval` on two generated results, with 80 classes and 7 objects an image, as in COCO's val2017."""

import argparse
import json
import resource
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from benchmark_data import print_header, print_row
from timing import time_command

CLASS_COUNT, OBJECTS_PER_IMAGE = 80, 7


def write_inputs(directory: Path, image_count: int, detections_per_image: int) -> None:
    """truth.json, and two results. Half of an image's detections are jittered copies of its objects."""
    rng = np.random.default_rng(0)

    def generate_objects(count: int) -> tuple[np.ndarray, np.ndarray]:
        boxes = rng.uniform([0, 0, 20, 20], [440, 280, 200, 200], (image_count, count, 4))
        return boxes, rng.integers(1, CLASS_COUNT + 1, (image_count, count))

    def write_file(name: str, boxes: np.ndarray, classes: np.ndarray, scores: np.ndarray) -> None:
        ids = np.arange(image_count).repeat(classes.shape[1])
        columns = (column.tolist() for column in (ids, classes.ravel(), boxes.reshape(-1, 4).round(2), scores.ravel()))
        content = {
            "images": [{"id": i, "file_name": f"{i}.jpg", "width": 640, "height": 480} for i in range(image_count)],
            "categories": [{"id": i, "name": f"class {i}"} for i in range(1, CLASS_COUNT + 1)],
            "annotations": [
                {"id": i, "image_id": image, "category_id": category, "bbox": box, "iscrowd": 0, "score": score}
                for i, (image, category, box, score) in enumerate(zip(*columns, strict=True))
            ],
        }
        (directory / name).write_text(json.dumps(content))

    true_boxes, true_classes = generate_objects(OBJECTS_PER_IMAGE)
    write_file("truth.json", true_boxes, true_classes, np.ones(true_classes.shape))
    copied = np.arange(detections_per_image // 2) % OBJECTS_PER_IMAGE
    for name, jitter in ("first.json", 0.1), ("second.json", 0.12):
        boxes, classes = generate_objects(detections_per_image)
        originals = true_boxes[:, copied]
        boxes[:, : len(copied)] = originals + rng.normal(0, jitter, originals.shape) * np.tile(originals[..., 2:], 2)
        classes[:, : len(copied)] = true_classes[:, copied]
        write_file(name, boxes, classes, rng.random(classes.shape).round(5))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=int, default=5000)
    parser.add_argument("--detections", type=int, nargs="+", default=[20, 100], help="for each image")
    arguments = parser.parse_args()
    print_header("detections an image", "CPU seconds", "peak GB")
    for count in arguments.detections:
        with TemporaryDirectory() as name:
            write_inputs(directory := Path(name), arguments.images, count)
            before = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
            results = directory / "first.json", directory / "second.json"
            usage = time_command("eval", *results, "--truth", directory / "truth.json")
            print_row(count, sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before, usage.gigabytes)


if __name__ == "__main__":
    main()
