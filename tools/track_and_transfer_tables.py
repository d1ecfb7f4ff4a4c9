"""The tables of Track and Transfer: CorLoc, and AP after each step, from transferred boxes and from true ones.

Results are kept in the work directory, and only the missing ones are computed.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from benchmark_data import Benchmark, print_header, print_row
from paper_benchmark import format_difference, format_spread, parse_arguments, write_test_detections

import track_transfer as tt
from track_transfer.datasets.coco import read_coco, write_coco
from track_transfer.features.image_dataset import ImageDataset
from track_transfer.papers.rcnn_training import train_rcnn
from track_transfer.pipeline.mine_stage import read_mined_regions
from track_transfer.pipeline.run_directory import PSEUDO_GT_FILE, TRACKS_FILE
from track_transfer.pipeline.train_stage import load_initial_labels
from track_transfer.pipeline.workspace import resume_run
from track_transfer.structures.boxes import Detections, full_image_box, rescale_boxes
from track_transfer.structures.image_labels import ImageLabels, Instances, LabelSource
from track_transfer.utils.cache import Cache

# The rows of the paper's Table 4: the settings, and the published mean AP on VOC 2007.
STEPS = {
    "initial boxes": (["rcnn.latent_update=false", "rcnn.regression=false", "detector.fine_tune=false"], 34.4),
    "latent update": (["rcnn.regression=false", "detector.fine_tune=false"], 36.9),
    "box regression": (["detector.fine_tune=false"], 39.7),
    "fine-tuning": ([], 41.9),
}
# The rows of its Table 1: the file in a run, and the published mean CorLoc.
LABELS = {
    "whole image": ("whole_image.json", ""),
    "best mined region": ("best_region.json", ""),
    "initial boxes": (PSEUDO_GT_FILE, 40.9),
    "latent update": ("latent update.labels.json", 51.7),
}
PUBLISHED_TRACK_IOU = {"iou": 45.1, "best_of_9": 61.9}


def load_true_labels(benchmark: Benchmark, dataset: ImageDataset, labels: Sequence[ImageLabels]) -> list[ImageLabels]:
    """The true boxes as a label source's, which the latent update may move. It would leave a user's boxes alone."""
    truth = read_coco(benchmark.truth)
    class_indices = torch.tensor([dataset.classes.index(name) for name in truth.classes])
    boxes = {
        image.name: replace(image.detections, classes=class_indices[image.detections.classes]) for image in truth.images
    }
    return [
        image_labels.with_instances(Instances.from_detections(boxes[image.name], LabelSource.DETECTOR))
        for image, image_labels in zip(dataset.images, labels, strict=True)
    ]


def score_step(benchmark: Benchmark, run: Path, step: str, uses_truth: bool) -> float:
    name = f"{step} on true boxes" if uses_truth else step
    if not (path := run / f"{name}.detections.json").is_file():
        with resume_run(run) as workspace, TemporaryDirectory() as checkpoints:
            dataset, config = (
                workspace.dataset.with_reserve_negatives(),
                workspace.config.with_overrides(STEPS[step][0]),
            )
            labels, statuses = load_initial_labels(workspace, dataset, from_boxes=True)
            labels = load_true_labels(benchmark, dataset, labels) if uses_truth else labels
            checkpoint = partial(Cache(Path(checkpoints)).get_entry, "training")
            trained = train_rcnn(config, dataset, labels, statuses, [], checkpoint)
        boxes = [image.instances.to_detections() for image in trained.labels]
        write_coco(run / f"{name}.labels.json", dataset.to_annotation_set(boxes))
        write_test_detections(benchmark, run, trained.detector, path)
    return benchmark.score_detections(path)["ap50"]


def write_baselines(run: Path) -> None:
    """The boxes that transfer must beat: the whole image, and its region from the best cluster."""
    with resume_run(run) as workspace:
        dataset, mined = workspace.dataset, read_mined_regions(workspace.run, len(workspace.dataset.classes))

    def get_best_region(index: int, tag: int) -> torch.Tensor:
        return rescale_boxes(mined[tag].boxes[mined[tag].images == index][:1], (1, 1), dataset.images[index].size)

    baselines = {
        "whole image": lambda index, _: full_image_box(dataset.images[index].size),
        "best mined region": get_best_region,
    }
    for row, get_boxes in baselines.items():
        labels = []
        for index, image in enumerate(dataset.images):
            by_tag = [(tag, get_boxes(index, tag)) for tag in image.tags]
            labels.append(
                Detections.join([Detections.from_class(tag, boxes, torch.ones(len(boxes))) for tag, boxes in by_tag])
            )
        write_coco(run / LABELS[row][0], dataset.to_annotation_set(labels))


def main() -> None:
    benchmark, config, seeds = parse_arguments(__doc__, "track_and_transfer")
    runs, inputs = [], (benchmark.images, benchmark.tags, benchmark.videos)
    for seed in seeds:
        runs.append(run := benchmark.work / f"track_and_transfer_{seed}")
        tt.run(*inputs, out=run, config=config, settings={"seed": seed}, cache=benchmark.cache, train=False)
        write_baselines(run)

    print_header("test AP50", "ours", "change", "paper", "from true boxes")
    previous = None
    for step, (_, published) in STEPS.items():
        scores = [score_step(benchmark, run, step, uses_truth=False) for run in runs]
        change = format_difference(scores, previous) if previous else ""
        print_row(step, format_spread(scores), change, published, score_step(benchmark, runs[0], step, uses_truth=True))
        previous = scores
    print_header("CorLoc", "ours", "paper")
    for row, (name, published) in LABELS.items():
        print_row(row, format_spread([benchmark.score_labels(run / name)["corloc"] for run in runs]), published)
    print_header("tracks", "ours", "paper")
    for key, published in PUBLISHED_TRACK_IOU.items():
        print_row(key, format_spread([benchmark.score_tracks(run / TRACKS_FILE)[key] for run in runs]), published)


if __name__ == "__main__":
    main()
