"""What the two papers' tables share: their options, detection on the cached test images, and statistics over seeds."""

from collections.abc import Sequence
from pathlib import Path
from statistics import mean, stdev

from benchmark_accuracy import load_test_images, to_annotation_set
from benchmark_data import Benchmark, build_argument_parser

import track_transfer as tt
from track_transfer.datasets.coco import write_coco
from track_transfer.detectors.detector import Detector
from track_transfer.features.views import make_array_view, make_image_view
from track_transfer.papers.mist_detectors import ProposalMistDetector
from track_transfer.papers.rcnn import RcnnDetector
from track_transfer.parallel import parallel_map
from track_transfer.pipeline.workspace import resume_run
from track_transfer.proposals.propose import load_proposals
from track_transfer.structures.boxes import Detections

# Lower than the default of `tt detect`, since AP counts the whole ranking.
MIN_SCORE = 1e-3


def parse_arguments(description: str | None, recipe: str) -> tuple[Benchmark, tt.Config, Sequence[int]]:
    """The benchmark, the recipe's settings, and the seeds."""
    parser = build_argument_parser(description)
    parser.add_argument("--published", action="store_true", help="the full recipe in place of its quick variant")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--set", action="append", default=[], metavar="SECTION.KEY=VALUE", help="change a setting")
    arguments = parser.parse_args()
    config = tt.Config.load(recipe if arguments.published else f"{recipe}_quick").with_overrides(arguments.set)
    return Benchmark.from_arguments(arguments), config, arguments.seeds


def write_test_detections(benchmark: Benchmark, run: Path, detector: Detector, path: Path) -> None:
    """As `tt detect`, but all detectors share the test images' proposals, and frozen ones their features."""
    assert isinstance(detector, RcnnDetector | ProposalMistDetector)
    with resume_run(run) as workspace:
        test = load_test_images(benchmark, workspace)
        proposer, is_frozen = workspace.methods.proposer, workspace.config.detector.region_features == "contrast"

        def detect(index: int) -> Detections:
            view = make_image_view(test, index)
            view = view if is_frozen else make_array_view(view.pixels(), detector.extractor)
            return detector.score_proposals(view, load_proposals(test, index, proposer), MIN_SCORE)

        write_coco(path, to_annotation_set(test, parallel_map(detect, range(len(test.images)), "Detecting")))


def format_spread(values: Sequence[float], sign: str = "") -> str:
    """The mean, and the standard deviation if there are several values."""
    return f"{mean(values):{sign}.1f}" + (f" ± {stdev(values):.1f}" if len(values) > 1 else "")


def format_difference(values: Sequence[float], baselines: Sequence[float]) -> str:
    """Paired by seed."""
    return format_spread([value - baseline for value, baseline in zip(values, baselines, strict=True)], "+")
