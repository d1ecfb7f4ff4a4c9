"""Taking boxes from another annotation tool as corrections."""

import logging
from pathlib import Path

from track_transfer.datasets.box_files import read_boxes
from track_transfer.datasets.image_sources import align_classes
from track_transfer.labeling.decisions import Corrections
from track_transfer.pipeline.given_boxes import get_decision_time
from track_transfer.pipeline.results import read_results
from track_transfer.pipeline.run_directory import CORRECTIONS_FILE, RunDirectory

logger = logging.getLogger(__name__)


def import_corrections(run: RunDirectory, path: Path, is_partial: bool = False) -> Corrections:
    """Merge the COCO, YOLO or VOC boxes at `path` into corrections.json, and return all the run's decisions.

    They replace earlier decisions on the images that the file lists, under their own names or those of an export.
    """
    results = read_results(run)
    images, classes = [image for image in results.images if image.name not in results.changed], results.boxes.classes
    boxes = align_classes(read_boxes(path, {image.name: image.size for image in images}), path, classes)
    run.merge_corrections(Corrections.from_boxes(boxes, images, classes, is_partial, get_decision_time(run)))
    logger.info("Took the boxes of %d images from %s into %s.", len(boxes.images), path, run / CORRECTIONS_FILE)
    return run.corrections
