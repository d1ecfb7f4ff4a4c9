"""The demo: the whole pipeline on synthetic scenes."""

from dataclasses import dataclass
from pathlib import Path

from PIL import Image

from track_transfer.config import Overrides
from track_transfer.datasets.coco import read_coco
from track_transfer.datasets.images import read_image
from track_transfer.datasets.output_directory import replace_directory_contents
from track_transfer.evaluation.detections import evaluate
from track_transfer.evaluation.metrics import Evaluation
from track_transfer.pipeline.labels import run
from track_transfer.pipeline.workspace import AnyPath, resolve_config
from track_transfer.structures.summary import Summary
from track_transfer.synthetic.crowds import add_crowd_images
from track_transfer.synthetic.scenes import generate_demo_dataset
from track_transfer.utils.files import atomic_path
from track_transfer.visualization.drawing import draw_detections, make_image_grid

DEMO_SETTINGS = {"features.long_side": 336}
IMAGE_COUNT, CROWD_IMAGE_COUNT = 40, 8
SHOWN_IMAGES, COLUMNS = 20, 5
SHOWN_SCORE = 0.2


@dataclass(frozen=True)
class DemoResult:
    """`evaluation` compares the boxes with the ground truth. `picture` is the path of an image grid that shows them."""

    summary: Summary
    evaluation: Evaluation
    picture: Path


def demo(
    out: AnyPath = "tt-demo", *, settings: Overrides = (), device: str | None = None, cache: AnyPath | None = None
) -> DemoResult:
    """Draw images and videos in `out`/data, label them in `out`/run, and draw the boxes in `out`/run/boxes.jpg."""
    data, directory = Path(out) / "data", Path(out) / "run"
    config = resolve_config("default", DEMO_SETTINGS).with_overrides(settings)
    with replace_directory_contents(data, last=["tags.csv"], command="demo") as staging:
        dataset = generate_demo_dataset(staging, images=IMAGE_COUNT)
        add_crowd_images(dataset, CROWD_IMAGE_COUNT)
    images, tags, videos, truth = (
        data / path.name for path in (dataset.images, dataset.tags, dataset.videos, dataset.truth)
    )
    summary = run(images, tags, videos, out=directory, config=config, device=device, cache=cache)

    annotations = read_coco(summary.path)
    image_arrays = [
        draw_detections(
            read_image(images / image.name).pixels,
            image.detections[image.detections.scores > SHOWN_SCORE],
            annotations.classes,
        )
        for image in annotations.images[:SHOWN_IMAGES]
    ]
    with atomic_path(directory / "boxes.jpg") as partial:
        Image.fromarray(make_image_grid(image_arrays, COLUMNS)).save(partial, quality=90)
    return DemoResult(summary, evaluate(annotations, truth), directory / "boxes.jpg")
