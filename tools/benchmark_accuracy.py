"""Test AP50 on several benchmarks: whole runs of each recipe, beside a text-prompted detector."""

import argparse
import json
import random
import shutil
import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import mean

import torch
from benchmark_cold_runs import print_cold_runs
from benchmark_data import Benchmark, print_header, print_row

import track_transfer as tt
from track_transfer.datasets.coco import AnnotationSet, write_coco
from track_transfer.datasets.images import find_images
from track_transfer.datasets.tags import TaggedImage, TagTable, read_tags, write_tags
from track_transfer.detectors.detector import MIN_SCORE
from track_transfer.detectors.ensemble_detector import EnsembleDetector
from track_transfer.detectors.nms import apply_nms
from track_transfer.features.image_dataset import ImageDataset, load_image_dataset
from track_transfer.labeling.predicted_labels import predict_regions
from track_transfer.parallel import parallel_map
from track_transfer.pipeline.region_source import read_region_teacher
from track_transfer.pipeline.run_directory import EVIDENCE_FILE
from track_transfer.pipeline.workspace import Workspace, resume_run
from track_transfer.structures.boxes import Detections
from track_transfer.utils.cache import Cache
from track_transfer.utils.sampling import sample_evenly

FEW_BOXES = 10
# The table of cold runs: a whole run on the first benchmark, and labels on the last.
TIMES = "times"


@dataclass(frozen=True)
class Experiment:
    """Without `trains`, the region classifier of the transfer stage is scored, and not the trained detector."""

    recipe: str = "default"
    trains: bool = False
    boxed_image_count: int = 0
    uses_names: bool = True
    shuffles_tags: bool = False
    settings: tuple[str, ...] = ()


TABLES = {
    "recipes": {
        "peer": None,
        "default": Experiment(trains=True),
        "classifier": Experiment(),
        "nonsense": Experiment(trains=True, uses_names=False),
        "nonsense-classifier": Experiment(uses_names=False),
        "weak": Experiment("weak", trains=True),
    },
    "boxes": {
        "10-boxed": Experiment(boxed_image_count=FEW_BOXES),
        "10-boxed-trained": Experiment(trains=True, boxed_image_count=FEW_BOXES),
        "all-boxed-trained": Experiment(trains=True, boxed_image_count=sys.maxsize),
    },
    "motion": {
        "no-siamese": Experiment(trains=True, settings=("motion.weight=0",)),
        "weight-1": Experiment(trains=True, settings=("motion.weight=1",)),
    },
    "controls": {"shuffled": Experiment(shuffles_tags=True)},
}
EXPERIMENTS = {name: experiment for table in TABLES.values() for name, experiment in table.items()}


def run_experiment(bench: Benchmark, name: str, experiment: Experiment | None) -> float:
    """Leaves the run and its detections in the work directory. `None` is the peer."""
    directory, classes = bench.work / bench.data.name / name, read_tags(bench.images, bench.tags).classes
    directory.mkdir(parents=True, exist_ok=True)
    run, options = directory / "run", experiment or Experiment()
    tags, videos = bench.tags, bench.videos if bench.videos.is_dir() else None
    if not options.uses_names:
        tags, videos = write_nonsense_inputs(bench, classes, directory)
    if options.shuffles_tags:
        tags, videos = write_shuffled_tags(bench, directory), None
    boxes = write_boxed_images(bench, options.boxed_image_count, directory) if options.boxed_image_count else None
    inputs = {"config": options.recipe, "settings": options.settings, "cache": bench.cache, "out": run, "replace": True}
    tt.run(bench.images, tags, videos, train=options.trains, **inputs, **({"boxes": boxes} if boxes else {}))
    with resume_run(run) as workspace:
        test = load_test_images(bench, workspace)
        if experiment is None:
            detections = detect_by_name(workspace, test)
        else:
            detections = (detect_with_detector if options.trains else detect_with_classifier)(workspace, test)
    predictions = to_annotation_set(test, detections)
    write_coco(
        directory / "detections.json", predictions if options.uses_names else AnnotationSet(classes, predictions.images)
    )
    scores = bench.score_detections(directory / "detections.json")
    print(bench.data.name, name, scores, file=sys.stderr, flush=True)
    return scores["ap50"]


def to_annotation_set(test: ImageDataset, detections: Sequence[Detections]) -> AnnotationSet:
    """`detections` are in fractions of their images."""
    return test.to_annotation_set(
        [predictions.rescale((1, 1), image.size) for predictions, image in zip(detections, test.images, strict=True)]
    )


def load_test_images(bench: Benchmark, workspace: Workspace) -> ImageDataset:
    """Through the cache, so that all experiments share their features. The tag only makes the images load."""
    classes = workspace.dataset.classes
    images = tuple(TaggedImage(name, frozenset(classes[:1])) for name in find_images(bench.test_images))
    return load_image_dataset(TagTable(bench.test_images, classes, images), workspace.extractor)


def detect_by_name(workspace: Workspace, test: ImageDataset) -> list[Detections]:
    """The peer: the candidate model's own scores for the class names."""
    generator = workspace.candidate_generator
    queries = generator.embed_names(test.classes, workspace.extractor.cache)

    def detect(index: int) -> Detections:
        candidates = generator.load(test, index)
        boxes = candidates.boxes[:, None].expand(-1, len(queries), -1)
        scores = candidates.compute_text_logits(queries).sigmoid()
        return apply_nms(scores, boxes, workspace.config.detector.nms, 1e-4, merge=False)

    return parallel_map(detect, range(len(test.images)), "Detecting")


def detect_with_classifier(workspace: Workspace, test: ImageDataset) -> list[Detections]:
    teacher = read_region_teacher(workspace, workspace.run.read_tensors(EVIDENCE_FILE))
    rows = range(len(test.images))
    return predict_regions(test, rows, teacher.generator, teacher.classifier, workspace.config.detector.nms)


def detect_with_detector(workspace: Workspace, test: ImageDataset) -> list[Detections]:
    """What `tt detect` computes, with the features from the cache."""
    detector = tt.load_detector(workspace.run.directory).model
    dense = detector.dense if isinstance(detector, EnsembleDetector) else detector
    dense.extractor.cache = Cache(workspace.extractor.cache.directory)
    enlarged = replace(test, extractor=dense.extractor).precompute_features()

    @torch.no_grad()
    def detect(index: int) -> Detections:
        tokens = enlarged.load_features(index).tokens
        if detector is dense:
            return dense.detect(tokens, None, MIN_SCORE)
        detections = detector.detect(tokens, workspace.candidate_generator.load(enlarged, index))
        return detections[detections.scores >= MIN_SCORE]

    return parallel_map(detect, range(len(test.images)), "Detecting")


def write_nonsense_inputs(bench: Benchmark, classes: Sequence[str], directory: Path) -> tuple[Path, Path | None]:
    """Tags and videos under meaningless class names, which sort as the real ones do."""
    names = {name: f"k{index:02}wub" for index, name in enumerate(classes)}
    images = read_tags(bench.images, bench.tags).images
    write_tags(
        directory / "tags.csv", [TaggedImage(image.name, frozenset(map(names.get, image.labels))) for image in images]
    )
    for path in bench.videos.glob("*"):
        shutil.copytree(
            path, directory / "videos" / names[path.name], dirs_exist_ok=True, copy_function=shutil.copyfile
        )
    return directory / "tags.csv", directory / "videos" if bench.videos.is_dir() else None


def write_shuffled_tags(bench: Benchmark, directory: Path) -> Path:
    images = read_tags(bench.images, bench.tags).images
    labels = random.Random(0).sample([image.labels for image in images], len(images))
    write_tags(
        directory / "tags.csv", [TaggedImage(image.name, tags) for image, tags in zip(images, labels, strict=True)]
    )
    return directory / "tags.csv"


def write_boxed_images(bench: Benchmark, count: int, directory: Path) -> Path:
    """The true boxes of `count` images: the first of `few_boxes.json`, and then an even sample of the others."""
    truth = json.loads(bench.truth.read_text())
    few = [image["file_name"] for image in json.loads((bench.data / "few_boxes.json").read_text())["images"]][:count]
    others = [image["file_name"] for image in truth["images"] if image["file_name"] not in few]
    names = {*few, *(sample_evenly(others, count - len(few)) if count > len(few) else ())}
    truth["images"] = [image for image in truth["images"] if image["file_name"] in names]
    ids = {image["id"] for image in truth["images"]}
    truth["annotations"] = [annotation for annotation in truth["annotations"] if annotation["image_id"] in ids]
    (directory / "boxes.json").write_text(json.dumps(truth))
    return directory / "boxes.json"


def build_parser(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--data", type=Path, nargs="+", required=True, help="the benchmarks' directories")
    parser.add_argument("--scorer", type=Path, required=True, help="the benchmarks' scoring program")
    parser.add_argument("--work", type=Path, required=True, help="directory for runs and their cache")
    return parser


def list_benchmarks(arguments: argparse.Namespace) -> list[Benchmark]:
    return [Benchmark(data, arguments.scorer, arguments.work, data / "tags.csv") for data in arguments.data]


def main() -> None:
    parser = build_parser(__doc__)
    parser.add_argument(
        "--only", nargs="+", choices=[*TABLES, *EXPERIMENTS, TIMES], default=["recipes", TIMES], help="tables or rows"
    )
    parser.add_argument("--baseline-python", type=Path, help="the interpreter of an environment with release 0.1.0")
    arguments = parser.parse_args()
    benchmarks = list_benchmarks(arguments)
    if names := [row for choice in arguments.only if choice != TIMES for row in TABLES.get(choice, [choice])]:
        print_header("test AP50", *(bench.data.name for bench in benchmarks), "mean")
    for name in names:
        scores = [run_experiment(bench, name, EXPERIMENTS[name]) for bench in benchmarks]
        print_row(name, *scores, mean(scores))
    if TIMES in arguments.only:
        arguments.work.mkdir(parents=True, exist_ok=True)
        print_cold_runs(benchmarks[0], benchmarks[-1], arguments.baseline_python)


if __name__ == "__main__":
    main()
