"""The student beside its teacher and the newest YOLO nano: test AP50, speed in onnxruntime, size and training time.

The peer is built with random weights by `--peer-python`, an interpreter that has ultralytics and onnx. Results are kept
in WORK/NAME, and only the missing ones are computed. Times are CPU seconds, so other load on the machine counts little.
"""

import argparse
import json
import math
import os
import subprocess
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from statistics import median

import cv2
import numpy as np
import onnxruntime
import torch
from benchmark_data import Benchmark, build_argument_parser, print_header, print_row

import track_transfer as tt
from track_transfer.datasets.coco import AnnotationSet, ImageDetections, write_coco
from track_transfer.datasets.images import find_images, read_image
from track_transfer.structures.boxes import Detections, Size, get_size
from track_transfer.utils.sampling import sample_evenly

PEER, PEER_SIDE, PEER_STRIDE, PEER_MIN_SCORE, PEER_PADDING = "yolo26n", 640, 32, 0.25, 114
# With one class, its head is at its smallest.
PEER_PROGRAM = """
import sys, yaml
from ultralytics import YOLO
from ultralytics.nn.tasks import yaml_model_load
name, width, height = sys.argv[1], int(sys.argv[2]), int(sys.argv[3])
architecture = yaml_model_load(name) | {"nc": 1}
with open(name, "w") as file:
    yaml.safe_dump(architecture, file)
YOLO(name).export(format="onnx", imgsz=(height, width), simplify=False)
"""
TIMED_IMAGES = 20


def open_session(path: Path) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.add_session_config_entry("session.set_denormal_as_zero", "1")  # Random weights must not slow the peer.
    return onnxruntime.InferenceSession(path, options)


def load_peer(python: Path, work: Path, size: Size) -> Callable[[np.ndarray], object]:
    """A function from an RGB image to the peer's boxes, with the image padded to `size`."""
    (width, height), directory = size, work.absolute() / "peer_{}x{}".format(*size)
    if not (path := directory / f"{PEER}.onnx").is_file():
        directory.mkdir(exist_ok=True)
        offline = {"YOLO_OFFLINE": "true", "YOLO_AUTOINSTALL": "false", "YOLO_CONFIG_DIR": str(directory)}
        command = [python.absolute(), "-c", PEER_PROGRAM, f"{PEER}.yaml", str(width), str(height)]
        subprocess.run(command, cwd=directory, env=os.environ | offline, check=True, stdout=subprocess.DEVNULL)
    session = open_session(path)

    def detect(image: np.ndarray) -> np.ndarray:
        scale = min(width / image.shape[1], height / image.shape[0])
        image = cv2.resize(image, None, fx=scale, fy=scale)
        margins = 0, height - image.shape[0], 0, width - image.shape[1]
        padded = cv2.copyMakeBorder(image, *margins, cv2.BORDER_CONSTANT, value=(PEER_PADDING,) * 3)
        [[rows]] = session.run(None, {"images": cv2.dnn.blobFromImage(padded, 1 / 255)})
        rows = rows.T if len(rows) < rows.shape[1] else rows
        return rows[rows[:, 4] > PEER_MIN_SCORE, :4] / scale

    return detect


def load_graph(detector: Path, directory: Path, images: Path, int8: bool) -> Callable[[np.ndarray], list[np.ndarray]]:
    if not (directory / "detector.onnx").is_file():
        tt.export(detector, "onnx", out=directory, int8=int8, images=images)
    session = open_session(directory / "detector.onnx")
    return lambda image: session.run(None, {"image": image})


def score_graph(bench: Benchmark, detect: Callable[[np.ndarray], list[np.ndarray]], directory: Path) -> float:
    if not (path := directory.with_suffix(".json")).is_file():
        images = []
        for name in find_images(bench.test_images):
            image = read_image(bench.test_images / name)
            boxes, scores, classes = map(torch.from_numpy, detect(image.pixels))
            images.append(ImageDetections(name, image.size, Detections(boxes, classes, scores)))
        class_names = json.loads((directory / "detector.json").read_text())["class_names"]
        write_coco(path, AnnotationSet(tuple(class_names), tuple(images)))
    return bench.score_detections(path)["ap50"]


def measure_milliseconds(functions: Sequence[Callable[[np.ndarray], object]], images: list[np.ndarray]) -> list[float]:
    """The median of each function. They take turns on each image."""
    rows = [[measure_seconds(function, image) for function in functions] for image in images]
    return [1000 * median(column) for column in zip(*rows, strict=True)]


def measure_seconds(function: Callable[..., object], *arguments: object, **options: object) -> float:
    start = time.process_time()
    function(*arguments, **options)
    return time.process_time() - start


def train_detectors(bench: Benchmark) -> list[str]:
    """The CPU minutes of `tt run` and of `tt distill`, where this script ran them."""
    run, student = bench.work / "run", bench.work / "student"
    paths = [bench.work / f"{name}_seconds.txt" for name in ("run", "distill")]
    if not (run / "detector").is_dir():
        inputs = bench.images, bench.tags, bench.videos if bench.videos.is_dir() else None
        paths[0].write_text(str(measure_seconds(tt.run, *inputs, out=run, cache=bench.cache)))
    if not (student / "detector.json").is_file():
        paths[1].write_text(str(measure_seconds(tt.distill_detector, run, out=student, cache=bench.cache)))
    return [f"{float(path.read_text()) / 60:.1f}" if path.is_file() else "-" for path in paths]


def print_student_row(bench: Benchmark, peer_python: Path, peer_directory: Path) -> None:
    minutes, student = train_detectors(bench), bench.work / "student"
    if not (teacher_boxes := bench.work / "detections.json").is_file():
        tt.detect(bench.work / "run", bench.test_images, out=teacher_boxes)
    teacher_ap = bench.score_detections(teacher_boxes)["ap50"]
    directories = [bench.work / "student_float32", bench.work / "student_int8"]
    graphs = [load_graph(student, path, bench.images, bool(int8)) for int8, path in enumerate(directories)]
    float_ap, int8_ap = (score_graph(bench, *pair) for pair in zip(graphs, directories, strict=True))

    images = [read_image(bench.test_images / name).pixels for name in find_images(bench.test_images)]
    size = max(sizes := [get_size(image) for image in images], key=sizes.count)
    images = sample_evenly([image for image in images if get_size(image) == size], TIMED_IMAGES)
    width, height = (math.ceil(side * PEER_SIDE / max(size) / PEER_STRIDE) * PEER_STRIDE for side in size)
    peers = [
        load_peer(peer_python, peer_directory, peer_size) for peer_size in ((width, height), (PEER_SIDE, PEER_SIDE))
    ]
    float_ms, int8_ms, *peer_ms = measure_milliseconds([*graphs, *peers], images)
    files = student / "weights.safetensors", *(path / "detector.onnx" for path in directories)
    print_row(
        f"{bench.data.name}, {tt.load_detector(student).image_side} px",
        teacher_ap,
        f"{float_ap:.1f} ({float_ap / teacher_ap:.0%})",
        int8_ap,
        f"{float_ms:.1f}, {int8_ms:.1f}",
        ", ".join(f"{milliseconds:.0f}" for milliseconds in peer_ms),
        ", ".join(f"{milliseconds / float_ms:.1f}x" for milliseconds in peer_ms),
        ", ".join(f"{path.stat().st_size / 1e6:.1f}" for path in files),
        ", ".join(minutes),
    )


def print_teacher_rows(bench: Benchmark) -> None:
    names = sample_evenly(find_images(bench.test_images), 3)
    images = [read_image(bench.test_images / name).pixels for name in names]
    directories = [bench.work / "teacher_float32", bench.work / "teacher_int8"]
    graphs = [load_graph(bench.work / "run", path, bench.images, bool(int8)) for int8, path in enumerate(directories)]
    for graph, path, milliseconds in zip(graphs, directories, measure_milliseconds(graphs, images), strict=True):
        megabytes = (path / "detector.onnx").stat().st_size / 1e6
        print_row(bench.data.name, path.name, score_graph(bench, graph, path), milliseconds, megabytes)


def main(arguments: argparse.Namespace) -> None:
    cv2.setNumThreads(1)
    if arguments.peer_python:
        accuracy, speed = ("teacher AP50", "student AP50", "int8 AP50"), ("ms: float32, int8", "peer ms: fit, square")
        print_header("set", *accuracy, *speed, "speed-up", "MB: weights, float32, int8", "minutes: run, distill")
    else:
        print_header("set", "graph", "AP50", "ms", "MB")
    for name in arguments.names:
        (work := arguments.work / name).mkdir(parents=True, exist_ok=True)
        bench = Benchmark(arguments.data / name, arguments.scorer, work, arguments.data / name / arguments.tags)
        if arguments.peer_python:
            print_student_row(bench, arguments.peer_python, arguments.work)
        else:
            train_detectors(bench)
            print_teacher_rows(bench)


if __name__ == "__main__":
    parser = build_argument_parser(__doc__)
    parser.add_argument("names", nargs="+", help="the benchmarks, as directories in --data")
    table = parser.add_mutually_exclusive_group(required=True)
    table.add_argument("--peer-python", type=Path, help="print the student's table, with this interpreter's YOLO")
    table.add_argument("--teacher", action="store_true", help="print the table of the teacher's ONNX graphs")
    main(parser.parse_args())
