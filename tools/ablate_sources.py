"""The region classifier's test AP50 without each label source, and with more and more boxed images."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from statistics import mean

from benchmark_accuracy import build_parser, list_benchmarks, load_test_images, to_annotation_set, write_boxed_images
from benchmark_data import Benchmark, print_header, print_row

import track_transfer as tt
from track_transfer.datasets.box_files import read_boxes
from track_transfer.datasets.coco import write_coco
from track_transfer.labeling.corrections import ReviewStatus
from track_transfer.labeling.predicted_labels import predict_regions
from track_transfer.labeling.region_labeling import RegionLearner
from track_transfer.labeling.source_evidence import VideoSources
from track_transfer.pipeline.region_source import create_region_learner
from track_transfer.pipeline.transfer_sources import load_tracked_videos, load_window_transfer
from track_transfer.pipeline.workspace import resume_run

BOXED_IMAGE_COUNTS = {"1": 1, "3": 3, "10": 10, "30": 30, "all": 10**9}


def iter_scores(bench: Benchmark) -> Iterator[tuple[str, float]]:
    """All rows refit on one run's candidates, as a rerun of the transfer stage would."""
    directory = bench.work / bench.data.name / "classifier"
    videos = bench.videos if bench.videos.is_dir() else None
    tt.run(bench.images, bench.tags, videos, out=directory / "run", train=False, cache=bench.cache)
    with resume_run(directory / "run") as workspace:
        tracked, test = load_tracked_videos(workspace), load_test_images(bench, workspace)
        learner = create_region_learner(workspace, tracked, load_window_transfer(workspace, tracked))
        dataset, settings = learner.dataset, learner.settings
        untagged = replace(dataset, images=tuple(replace(image, classes=None) for image in dataset.images))
        no_videos = VideoSources({}, [{} for _ in dataset.classes])
        untagged_learner = RegionLearner(untagged, learner.generator, no_videos, settings)

        def score(fitting: RegionLearner, statuses: list[ReviewStatus]) -> float:
            classifier, rows = fitting.fit(statuses).classifier, range(len(test.images))
            detections = predict_regions(test, rows, fitting.generator, classifier, workspace.config.detector.nms)
            write_coco(directory / "ablation.json", to_annotation_set(test, detections))
            return bench.score_detections(directory / "ablation.json")["ap50"]

        for source in *settings.sources, None:
            sources = tuple(name for name in settings.sources if name != source)
            learner.settings = settings.model_copy(update={"sources": sources})
            yield (
                f"without {source}" if source else "classifier",
                score(learner, [ReviewStatus()] * len(dataset.images)),
            )
        for name, count in BOXED_IMAGE_COUNTS.items():
            boxes = read_boxes(
                write_boxed_images(bench, count, directory), {record.name: record.size for record in dataset.images}
            )
            assert boxes.classes == dataset.classes
            settled = frozenset(range(len(dataset.classes)))
            by_name = {image.name: ReviewStatus(image.detections, settled=settled) for image in boxes.images}
            statuses = [by_name.get(image.name, ReviewStatus()) for image in dataset.images]
            yield f"{name}-boxed", score(learner, statuses)
            if name != "all":
                yield f"{name}-boxed-alone", score(untagged_learner, statuses)


def plot_boxed_images(means: Mapping[str, float], path: Path) -> None:
    import matplotlib.pyplot as plt

    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "0"})
    figure, axes = plt.subplots(figsize=(5, 3), layout="constrained")
    counts = ["0", "1", "3", "10", "30", "all"]
    with_tags = [means["classifier"], *(means[f"{count}-boxed"] for count in counts[1:])]
    axes.plot(counts, with_tags, marker="o", label="With tags and videos")
    axes.plot(counts[1:-1], [means[f"{count}-boxed-alone"] for count in counts[1:-1]], marker="o", label="Boxes alone")
    axes.set(xlabel="Boxed images", ylabel="Mean test AP50", ylim=(0, 80))
    axes.legend()
    figure.savefig(path, metadata={"Date": None, "Creator": None})


def main() -> None:
    parser = build_parser(__doc__)
    parser.add_argument("--plot", type=Path, help="SVG file for AP50 against the boxed images; needs matplotlib")
    arguments = parser.parse_args()
    benchmarks = list_benchmarks(arguments)
    columns = [dict(iter_scores(bench)) for bench in benchmarks]
    means = {name: mean(column[name] for column in columns) for name in columns[0]}
    print_header("test AP50", *(bench.data.name for bench in benchmarks), "mean")
    for name, value in means.items():
        print_row(name, *(column[name] for column in columns), value)
    if arguments.plot:
        plot_boxed_images(means, arguments.plot)


if __name__ == "__main__":
    main()
