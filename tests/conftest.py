import json
import os
import shutil
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
from hypothesis import settings

import track_transfer as tt
from track_transfer.features.extractor import FeatureExtractor
from track_transfer.synthetic.scenes import generate_demo_dataset
from track_transfer.utils.cache import Cache
from track_transfer.utils.files import hash_file

# Read when huggingface_hub is imported. Its HTTP client raises OverflowError on a timeout above 2**31 milliseconds.
os.environ["HF_HUB_ETAG_TIMEOUT"] = "600"

settings.register_profile("quick", derandomize=True, max_examples=40, deadline=None, database=None)
settings.load_profile("quick")


@pytest.fixture(autouse=True)
def private_default_cache(tmp_path, monkeypatch):
    monkeypatch.setattr(
        "track_transfer.pipeline.workspace.get_default_cache_directory", lambda: tmp_path / "default-cache"
    )


@pytest.fixture(scope="session")
def demo_dataset(tmp_path_factory):
    return generate_demo_dataset(tmp_path_factory.mktemp("demo"), images=24, frames=20, long_side=224)


@pytest.fixture(scope="session")
def cache_directory(tmp_path_factory):
    return tmp_path_factory.mktemp("cache")


@pytest.fixture(scope="session")
def quick():
    """The weak recipe, which needs no box model, with its pretrained backbone, on small images and a short schedule."""
    return tt.Config.load("weak").with_overrides(
        {
            "features.long_side": 224,
            "proposals.count": 30,
            "mining.clusters": 40,
            "masks.part": None,  # Instance separation takes 70 uncached backbone passes per run.
            "crowds.composites": 12,
            "detector.width": 32,
            "mist.proposals": 18,
            "mist.channels": 8,
            "mist.hidden": 32,
            "motion.long_side": 112,
            "motion.frames_per_clip": 3,
            "motion.hallucinator_steps": 5,
            "training.steps": 60,
            "training.batch_size": 6,
            "training.learning_rate": 6e-3,
        }
    )


@pytest.fixture(scope="session")
def extractor(quick, cache_directory):
    return FeatureExtractor(quick.features, torch.device("cpu"), Cache(cache_directory))


@pytest.fixture(scope="session")
def labeled_run(tmp_path_factory, demo_dataset, quick, cache_directory):
    """Shared between tests: copy it before changing it."""
    directory = tmp_path_factory.mktemp("labelled") / "run"
    tt.run(
        demo_dataset.images,
        demo_dataset.tags,
        demo_dataset.videos,
        out=directory,
        train=False,
        config=quick,
        device="cpu",
        cache=cache_directory,
    )
    return directory


@pytest.fixture(scope="session")
def trained_run(tmp_path_factory, labeled_run):
    """Shared between tests: copy it before changing it."""
    directory = shutil.copytree(labeled_run, tmp_path_factory.mktemp("trained") / "run")
    tt.train(directory, device="cpu")
    return directory


@dataclass(frozen=True)
class Project:
    """Images, videos, a run and a cache in one directory, with a tiny random backbone: fast but inaccurate."""

    directory: Path
    config: tt.Config

    def __truediv__(self, name):
        return self.directory / name

    def run(self, out="run", cache="cache", train=False, **options):
        inputs = self / "images", self / "tags.csv", self / "videos"
        return tt.run(
            *inputs, out=self / out, train=train, config=self.config, device="cpu", cache=self / cache, **options
        )

    def boxes(self, name="run/pseudo_gt.json"):
        """Each image's (class, corners, score) tuples, parsed independently of the package."""
        coco = json.loads((self / name).read_text())
        names = {image["id"]: image["file_name"] for image in coco["images"]}
        classes = {category["id"]: category["name"] for category in coco["categories"]}
        boxes = {name: [] for name in names.values()}
        for annotation in coco["annotations"]:
            x, y, width, height = annotation["bbox"]
            corners = [x, y, round(x + width, 2), round(y + height, 2)]
            boxes[names[annotation["image_id"]]].append(
                (classes[annotation["category_id"]], corners, annotation["score"])
            )
        return boxes

    def tags(self):
        return dict(line.split(",") for line in (self / "tags.csv").read_text().splitlines()[1:])

    def retag(self, changes):
        rows = (f"{name},{tags}\n" for name, tags in (self.tags() | changes).items() if tags is not None)
        (self / "tags.csv").write_text("image,labels\n" + "".join(rows))

    def single_tagged(self):
        return {name: tags for name, tags in self.tags().items() if tags not in ("", "?") and ";" not in tags}

    def correct(self, images=None, videos=(), file="run/corrections.json", time=1):
        """`images` maps names to the fields of a decision, with boxes as (class, corners)."""
        content = {"format": 1, "photos": {}, "clips": {}}
        for name, fields in (images or {}).items():
            boxes = {
                state: [{"label": label, "box": box} for label, box, *_ in fields.get(state, [])]
                for state in ("checked", "rejected")
            }
            tags = [tag for tag in self.tags()[name].split(";") if tag not in ("", "?")]
            digest = hash_file(self / "images" / name)
            content["photos"][name] = {"digest": digest, "time": time, "tags": tags} | fields | boxes
        for name in videos:
            content["clips"][name] = {"digest": hash_file(self / "videos" / name), "time": time, "rejected": True}
        (self / file).write_text(json.dumps(content))
        return self / file


@pytest.fixture(scope="session")
def first_project(tmp_path_factory, quick):
    tiny = {
        "features.backbone": "test_vit",
        "features.weights": "random",
        "features.long_side": 128,
        "mining.dimensions": 16,
        "tracking.min_agreement": 0,
        "crowds.composites": 6,
        "motion.long_side": 64,
        "motion.hallucinator_steps": 2,
        "training.steps": 6,
        "training.batch_size": 3,
    }
    project = Project(tmp_path_factory.mktemp("project"), quick.with_overrides(tiny))
    generate_demo_dataset(project.directory, images=12, frames=14, long_side=128)
    project.run()
    return project


@pytest.fixture
def project(first_project, tmp_path):
    """A private copy of `first_project`, labeled but not trained."""
    return Project(shutil.copytree(first_project.directory, tmp_path / "project"), first_project.config)
