"""Whether the ratings and the counts are right, from the runs that benchmark_accuracy.py left in the work directory."""

import json
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from statistics import mean

from benchmark_accuracy import build_parser, list_benchmarks
from benchmark_data import Benchmark, print_header, print_row

import track_transfer as tt
from track_transfer.datasets.coco import read_coco
from track_transfer.labeling.predicted_labels import LABEL_SCORE

EXPERIMENTS = ("classifier", "10-boxed", "shuffled")
RATINGS = ("good", "unverified", "poor")
CORLOC_BANDS = {"under 30": (-1, 30), "30 to 75": (30, 75), "over 75": (75, 100)}


def list_ratings(bench: Benchmark, run: Path) -> Iterator[tuple[float, str]]:
    """Each class's true CorLoc, and its rating."""
    for name, quality in json.loads((run / "quality.json").read_text()).items():
        yield bench.score_labels(run / "pseudo_gt.json", "--classes", name)["corloc"], quality["rating"]


def measure_count_error(bench: Benchmark, directory: Path) -> float:
    """The mean relative error, in percent, of the number of objects in a test image at the default thresholds."""
    predictions, detector = read_coco(directory / "detections.json"), directory / "run" / "detector"
    thresholds = (
        tt.load_detector(detector).score_thresholds if detector.is_dir() else [LABEL_SCORE] * len(predictions.classes)
    )
    expected = {
        Path(image.name).name: len(image.detections) for image in read_coco(bench.data / "truth/test.json").images
    }
    errors = []
    for image in (image for image in predictions.images if expected[image.name]):
        detections = image.detections
        count = int((detections.scores >= detections.scores.new_tensor(thresholds)[detections.classes]).sum())
        errors.append(abs(count / expected[image.name] - 1))
    return 100 * mean(errors)


def main() -> None:
    benchmarks = list_benchmarks(build_parser(__doc__).parse_args())
    print_header("run", "true CorLoc", *RATINGS)
    for name in EXPERIMENTS:
        runs = [(bench, bench.work / bench.data.name / name / "run") for bench in benchmarks]
        ratings = [pair for bench, run in runs if run.is_dir() for pair in list_ratings(bench, run)]
        for band, (low, high) in CORLOC_BANDS.items():
            counts = Counter(rating for corloc, rating in ratings if low < corloc <= high)
            print_row(name, band, *(counts[rating] for rating in RATINGS))
    print_header("run", "benchmark", "count error, %")
    for name in "10-boxed", "10-boxed-trained":
        for bench in benchmarks:
            if (directory := bench.work / bench.data.name / name).is_dir():
                print_row(name, bench.data.name, measure_count_error(bench, directory))


if __name__ == "__main__":
    main()
