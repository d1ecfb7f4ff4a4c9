"""The time of whole runs from an empty cache, over a baseline that is timed in the same call."""

from pathlib import Path
from tempfile import TemporaryDirectory

from baselines import time_backbone_baseline
from benchmark_data import Benchmark, print_header, print_row
from timing import ResourceUsage, time_command

from track_transfer.utils.devices import select_device


def time_cold_run(bench: Benchmark, *options: str, python: Path | None = None) -> ResourceUsage:
    """`python` is the interpreter of an environment that holds another release."""
    videos = ("--videos", bench.videos) if bench.videos.is_dir() else ()
    with TemporaryDirectory(dir=bench.work) as scratch:
        outputs = "--out", Path(scratch, "run"), "--cache", Path(scratch, "cache")
        return time_command("run", bench.images, "--tags", bench.tags, *videos, *outputs, *options, python=python)


def print_cold_runs(whole: Benchmark, labels: Benchmark, baseline_python: Path | None) -> None:
    """Times labels and detector on `whole`, and each recipe's labels on `labels`."""

    def print_usage(name: str, usage: ResourceUsage, baseline: float | None) -> None:
        print_row(name, *usage, *((baseline, f"{usage.seconds / baseline:.2f}") if baseline else ("", "")))

    print_header("from an empty cache", "seconds", "peak GB", "baseline", "ratio")
    earlier_release = time_cold_run(whole, python=baseline_python).seconds if baseline_python else None
    print_usage(f"{whole.data.name}, labels and detector", time_cold_run(whole), earlier_release)
    plain_pass = time_backbone_baseline(labels, select_device())
    for recipe in "weak", "default":
        usage = time_cold_run(labels, "--config", recipe, "--no-train")
        print_usage(f"{labels.data.name}, {recipe} labels", usage, plain_pass)
