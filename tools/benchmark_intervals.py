"""Test AP50 from a benchmark's images joined into videos with an interval table, and the time of `tt add`."""

import csv
import shutil
from collections import defaultdict
from collections.abc import Sequence
from itertools import groupby
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmark_accuracy import detect_with_classifier, load_test_images
from benchmark_data import Benchmark, build_argument_parser, print_header, print_row
from timing import time_command

import track_transfer as tt
from track_transfer.datasets.coco import write_coco
from track_transfer.datasets.images import find_images, read_image, read_image_size
from track_transfer.datasets.tags import TaggedImage, read_tags
from track_transfer.datasets.video_writer import write_video
from track_transfer.pipeline.workspace import Recipe, resume_run
from track_transfer.utils.sampling import sample_evenly

FRAMES_PER_SECOND = 1
ADDED_SHARE = 0.1


def write_interval_inputs(bench: Benchmark, directory: Path) -> tuple[Path, Path]:
    """The table and the videos: one video for each image size, with one frame for each image, in the tags' order."""
    by_size = defaultdict(list)
    for image in read_tags(bench.images, bench.tags).images:
        by_size[read_image_size(bench.images / image.name)].append(image)
    rows = []
    for (width, height), images in by_size.items():
        name, frames = f"{width}x{height}.mp4", (read_image(bench.images / image.name).pixels for image in images)
        write_video(directory / "videos" / name, frames, FRAMES_PER_SECOND)
        # A video with no row would be untagged, and not a negative.
        rows += [(name, *interval) for interval in list_intervals(images)] or [(name, "", "", "")]
    with (directory / "intervals.csv").open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([("video", "start", "end", "class"), *rows])
    return directory / "intervals.csv", directory / "videos"


def list_intervals(images: Sequence[TaggedImage]) -> list[tuple[float, float, str]]:
    """The start and end, in seconds, and the class of each stretch of consecutive images that share a tag."""
    tags, intervals = [{"?"} if image.labels is None else image.labels for image in images], []
    for name in sorted(set().union(*tags)):
        start = 0
        for is_tagged, group in groupby(name in image_tags for image_tags in tags):
            end = start + len(list(group))
            if is_tagged:
                intervals.append((start / FRAMES_PER_SECOND, end / FRAMES_PER_SECOND, name))
            start = end
    return intervals


def compare_inputs(bench: Benchmark, recipe: Recipe = "default") -> tuple[float, float]:
    """The region classifier's test AP50 from the images and tags alone, and from the joined videos alone."""
    directory = bench.work / bench.data.name / "intervals"
    options = {"train": False, "config": recipe, "cache": bench.cache, "replace": True}
    tt.run(bench.images, bench.tags, out=directory / "from-images", **options)
    table, videos = write_interval_inputs(bench, directory)
    tt.run(None, table, videos, out=directory / "from-videos", fps=FRAMES_PER_SECOND, **options)
    return score_classifier(bench, directory / "from-images"), score_classifier(bench, directory / "from-videos")


def score_classifier(bench: Benchmark, run: Path) -> float:
    with resume_run(run) as workspace:
        test = load_test_images(bench, workspace)
        pairs = zip(detect_with_classifier(workspace, test), test.images, strict=True)
    path = run.with_suffix(".json")
    write_coco(path, test.to_annotation_set([detections.rescale((1, 1), image.size) for detections, image in pairs]))
    return bench.score_detections(path)["ap50"]


def time_added_batch(bench: Benchmark, trained_run: Path) -> tuple[int, float]:
    """The image count and seconds, start-up included, of `tt add` with untagged test images on a copy of the run."""
    count = max(1, round(ADDED_SHARE * len(find_images(bench.images))))
    names = sample_evenly(find_images(bench.test_images), count)
    with TemporaryDirectory(dir=bench.work) as scratch:
        run, batch = shutil.copytree(trained_run, Path(scratch, "run")), Path(scratch, "batch")
        batch.mkdir()
        for index, name in enumerate(names):
            shutil.copyfile(bench.test_images / name, batch / f"{index}{Path(name).suffix}")
        return len(names), time_command("add", run, batch).seconds


def main() -> None:
    parser = build_argument_parser(__doc__)
    parser.add_argument("--only", choices=["intervals", "add"], help="one of the two measurements")
    parser.add_argument("--trained-run", type=Path, help="a trained run on the benchmark's images; it is copied")
    parser.add_argument("--first-run-seconds", type=float, help="what that run took from an empty cache")
    arguments = parser.parse_args()
    if arguments.only != "intervals" and not (arguments.trained_run and arguments.first_run_seconds):
        parser.error("timing `tt add` needs --trained-run and --first-run-seconds; or pass --only intervals")
    bench = Benchmark.from_arguments(arguments)
    if arguments.only != "add":
        from_images, from_videos = compare_inputs(bench)
        print_header("test AP50 from images and tags", "from videos and intervals", "ratio")
        print_row(from_images, from_videos, f"{from_videos / from_images:.3f}" if from_images else "undefined")
    if arguments.only != "intervals":
        count, seconds = time_added_batch(bench, arguments.trained_run)
        print_header("images added", "seconds", "first run", "ratio")
        print_row(count, seconds, arguments.first_run_seconds, f"{seconds / arguments.first_run_seconds:.3f}")


if __name__ == "__main__":
    main()
