"""The review page: one HTML file and a directory of images, which open from disk."""

import json
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader

from track_transfer.errors import TrackTransferError
from track_transfer.labeling.decisions import Corrections
from track_transfer.pipeline.box_import import import_corrections
from track_transfer.pipeline.decision_store import lock_corrections
from track_transfer.pipeline.results import read_results
from track_transfer.pipeline.run_directory import CORRECTIONS_FILE, REVIEW_DIRECTORY, RunDirectory, open_run
from track_transfer.pipeline.workspace import AnyPath
from track_transfer.utils.files import write_text
from track_transfer.webapp.review_data import build_page_data
from track_transfer.webapp.review_images import ReviewImageStore

logger = logging.getLogger(__name__)

PAGE = "index.html"


def review(run: AnyPath, *, corrections: Sequence[AnyPath] = (), partial_boxes: bool = False) -> Path:
    """Write the run's review page, and return its path.

    `corrections` are merged in first: files saved from the page, or COCO, YOLO or VOC boxes. With `partial_boxes`, the
    images that such boxes list may show further objects.
    """
    with open_run(Path(run)) as run_directory:
        merge_correction_files(run_directory, corrections, partial_boxes)
        results = read_results(run_directory)
        image_store = ReviewImageStore(run_directory / REVIEW_DIRECTORY)
        write_text(image_store.directory / PAGE, render_page(build_page_data(run_directory, results, image_store)))
        image_store.remove_unused()
    return image_store.directory / PAGE


def render_page(data: dict[str, Any]) -> str:
    """Styles, scripts and data all go inline: browsers let a page on disk neither fetch files nor import modules."""
    templates = Environment(loader=PackageLoader(__package__, "page"), autoescape=True)
    templates.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    return templates.get_template(PAGE).render(data=data)


def merge_correction_files(run: RunDirectory, paths: Sequence[AnyPath], partial_boxes: bool) -> None:
    for path in map(Path, paths):
        if not path.exists():
            raise TrackTransferError(f"{path}: no such file")
        with lock_corrections(run.directory):  # A review server may be saving to the same file.
            if _is_page_file(path):
                run.merge_corrections(Corrections.read(path))
            else:
                import_corrections(run, path, partial_boxes)
        logger.info(
            "%s now holds decisions on %d images and %d videos. `tt transfer`, `tt train` and `tt export` follow them.",
            *(run / CORRECTIONS_FILE, len(run.corrections.photos), len(run.corrections.clips)),
        )


def _is_page_file(path: Path) -> bool:
    """Whether `path` is a JSON object without COCO's `images`, or a `.json` file that does not parse."""
    if path.is_dir():
        return False
    try:
        content = json.loads(path.read_bytes())
    except ValueError:
        return path.suffix.lower() == ".json"
    return isinstance(content, dict) and "images" not in content
