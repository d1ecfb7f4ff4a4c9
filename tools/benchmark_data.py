"""What the scripts here share: a benchmark's files, its scorer, and tables. docs/results.md describes the layout."""

import argparse
import json
import subprocess
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from track_transfer.datasets.tags import TaggedImage, read_tags, write_tags
from track_transfer.datasets.videos import Video
from track_transfer.utils.sampling import sample_evenly


@dataclass(frozen=True)
class Benchmark:
    """`work` holds the runs and their shared cache."""

    data: Path
    scorer: Path
    work: Path
    tags: Path

    @classmethod
    def from_arguments(cls, arguments: argparse.Namespace) -> Benchmark:
        arguments.work.mkdir(parents=True, exist_ok=True)
        return cls(arguments.data, arguments.scorer, arguments.work, arguments.data / arguments.tags)

    @property
    def images(self) -> Path:
        return self.data / "images"

    @property
    def test_images(self) -> Path:
        return self.data / "test_images"

    @property
    def videos(self) -> Path:
        return self.data / "videos"

    @property
    def cache(self) -> Path:
        return self.work / "cache"

    @property
    def truth(self) -> Path:
        return self.data / "truth" / "train.json"

    def make_single_class_subset(
        self,
        directory: Path,
        name: str,
        videos: Sequence[Video],
        positives: int | None = None,
        negatives: int | None = None,
    ) -> Benchmark:
        """A benchmark in `directory`, with these videos and an even sample of the images with and without a class."""
        (directory / "videos" / name).mkdir(parents=True)
        for video in videos:
            (directory / "videos" / name / video.path.name).symlink_to(video.path.absolute())
        (directory / "truth").symlink_to((self.data / "truth").absolute())
        listed = read_tags(self.images, self.tags).images
        images = [TaggedImage(image.name, image.labels & {name}) for image in listed if image.labels is not None]
        tagged, others = ([image for image in images if bool(image.labels) == requested] for requested in (True, False))
        selected = sample_evenly(tagged, positives) + sample_evenly(others, negatives)
        write_tags(directory / "tags.csv", selected)
        for image in selected:  # Only these, since a run also labels the images that its table does not list.
            (directory / "images" / image.name).parent.mkdir(parents=True, exist_ok=True)
            (directory / "images" / image.name).symlink_to((self.images / image.name).absolute())
        return replace(self, data=directory, tags=directory / "tags.csv")

    def score_labels(self, result_path: Path, *options: str) -> dict[str, float]:
        return self._score("labels", "train.json", result_path, "--tags", str(self.tags), *options)

    def score_detections(self, result_path: Path, *options: str) -> dict[str, float]:
        return self._score("detect", "test.json", result_path, *options)

    def score_tracks(self, result_path: Path) -> dict[str, float]:
        return self._score("tracks", "tracks.json", result_path)

    def _score(self, mode: str, truth: str, result_path: Path, *options: str) -> dict[str, float]:
        command = [str(self.scorer), mode, str(self.data / "truth" / truth), str(result_path), *options]
        return json.loads(subprocess.run(command, check=True, capture_output=True, text=True).stdout.splitlines()[-1])


def build_argument_parser(description: str | None, tags: str = "tags.csv") -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--data", type=Path, required=True, help="the benchmark's directory")
    parser.add_argument("--scorer", type=Path, required=True, help="the benchmark's scoring program")
    parser.add_argument("--work", type=Path, required=True, help="directory for runs and their cache")
    parser.add_argument("--tags", default=tags, help="tag table in the benchmark's directory")
    return parser


def print_header(*columns: str) -> None:
    """Starts a Markdown table."""
    print()
    print_row(*columns)
    print("|---" * len(columns) + "|", flush=True)


def print_row(*cells: object) -> None:
    print("|", " | ".join(f"{cell:.1f}" if isinstance(cell, float) else str(cell) for cell in cells), "|", flush=True)
