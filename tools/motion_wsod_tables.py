"""The table of the motion paper, with each row's difference from the row without motion, paired by seed.

Results are kept in the work directory, and only the missing ones are computed.
"""

from pathlib import Path

from benchmark_data import Benchmark, print_header, print_row
from paper_benchmark import format_difference, format_spread, parse_arguments, write_test_detections

import track_transfer as tt

FRAMES, SELECTED, IMAGES = "frames", "selected frames", "images"
NO_MOTION = "none"
# Each row's training set, motion, settings and published AP50. Each training set starts with its baseline.
ROWS = [
    (IMAGES, NO_MOTION, ["motion.source=none"], 27.5),
    (IMAGES, "hallucinated", [], 27.6),
    (FRAMES, NO_MOTION, ["motion.source=none"], 9.8),
    (FRAMES, "real", ["motion.source=real", "motion.camera=none"], 10.2),
    (FRAMES, "normalized", ["motion.source=real"], 10.4),
    (FRAMES, "hallucinated", [], 9.3),
    (SELECTED, NO_MOTION, ["detector.rounds=2", "motion.source=real", "motion.weight=0"], 9.2),
    (SELECTED, "real", ["detector.rounds=2", "motion.source=real", "motion.camera=none"], 10.6),
    (SELECTED, "normalized", ["detector.rounds=2", "motion.source=real"], 10.8),
    (SELECTED, "hallucinated", ["detector.rounds=2"], 10.1),
]


def score_run(benchmark: Benchmark, run: Path) -> float:
    if not (path := run / "detections.json").is_file():
        write_test_detections(benchmark, run, tt.load_detector(run).model, path)
    return benchmark.score_detections(path)["ap50"]


def main() -> None:
    benchmark, config, seeds = parse_arguments(__doc__, "motion_wsod")
    if not (frame_tags := benchmark.work / "frames" / "tags.csv").is_file():
        tt.frames(benchmark.videos, out=frame_tags.parent, config=config)
    notes, baselines = [], []
    print_header("trained on", "motion", "test AP50", "change", "paper", "CorLoc")
    for training_set, motion, settings, published in ROWS:
        is_images = training_set == IMAGES
        inputs = (benchmark.images, benchmark.tags, benchmark.videos) if is_images else (frame_tags.parent, frame_tags)
        scores, corlocs = [], []
        for seed in seeds:
            run = benchmark.work / f"mist {training_set} {motion} {seed}".replace(" ", "_")
            overrides = [*settings, f"seed={seed}"]
            summary = tt.run(*inputs, out=run, config=config, settings=overrides, cache=benchmark.cache)
            scores.append(score_run(benchmark, run))
            corlocs += [benchmark.score_labels(summary.path)["corloc"]] if is_images else []
            notes += [f"{run.name}: {note}" for note in summary.notes if note.startswith(("Motion", "Hallucinated"))]
        baselines = scores if motion == NO_MOTION else baselines
        change = "" if motion == NO_MOTION else format_difference(scores, baselines)
        print_row(
            training_set, motion, format_spread(scores), change, published, format_spread(corlocs) if corlocs else ""
        )
    print("", *notes, sep="\n")


if __name__ == "__main__":
    main()
