"""A self-contained HTML report of a comparison: metrics, precision-recall curves, errors and the worst images."""

import base64
import io
import logging
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import torch
from jinja2 import Environment, PackageLoader
from PIL import Image

from track_transfer.datasets.images import find_images, get_image_directory, read_image, resize_image
from track_transfer.datasets.names import NameIndex
from track_transfer.errors import UnreadableFileError
from track_transfer.evaluation.box_tables import BoxCollection
from track_transfer.evaluation.comparison import Comparison
from track_transfer.evaluation.error_analysis import MISSED, OUTCOMES, ErrorAnalysis
from track_transfer.structures.boxes import Detections, get_size
from track_transfer.structures.sizes import scale_to_long_side
from track_transfer.visualization.drawing import draw_detections, get_class_color

logger = logging.getLogger(__name__)

WORST_IMAGE_COUNT = 12
IMAGE_SIDE = 640


def render_report(
    comparison: Comparison, analyses: Sequence[ErrorAnalysis], truth: BoxCollection, images: Path | None
) -> str:
    """Without `images`, the worst images are only listed."""
    name_index = NameIndex(find_images(images) if images else ())

    def iter_worst_images(analysis: ErrorAnalysis) -> Iterator[tuple[str, int, str]]:
        for image_index, error_count in analysis.list_worst_images(WORST_IMAGE_COUNT):
            name, encoded = truth.image_names[image_index], ""
            if images:
                candidates = name_index.candidates(name)
                path = get_image_directory(images) / (candidates[0] if len(candidates) == 1 else name)
                try:
                    encoded = _encode_jpeg(_draw_outcomes(path, analysis, truth, image_index))
                except UnreadableFileError as error:
                    logger.warning("Not drawing %s", error)
            yield name, error_count, encoded

    environment = Environment(loader=PackageLoader(__package__), autoescape=True, trim_blocks=True)
    environment.filters["percent"] = lambda value: f"{100 * value:.1f}"
    return environment.get_template("evaluation_report.html").render(
        results=comparison.results,
        min_score=comparison.min_score,
        outcomes=OUTCOMES,
        outcome_colors=[get_class_color(index) for index in range(len(OUTCOMES))],
        worst_images=[list(iter_worst_images(analysis)) for analysis in analyses],
        has_images=images is not None,
    )


def _draw_outcomes(path: Path, analysis: ErrorAnalysis, truth: BoxCollection, image_index: int) -> np.ndarray:
    image, is_in_image = read_image(path, IMAGE_SIDE), analysis.boxes.image_indices == image_index
    pixels = resize_image(image.pixels, scale_to_long_side(image.size, IMAGE_SIDE))
    table, outcomes = analysis.boxes[is_in_image], analysis.outcomes[is_in_image]
    corners, sizes = torch.from_numpy(table.boxes_xywh).split(2, 1)
    detections = Detections(
        torch.cat([corners, corners + sizes], 1), torch.from_numpy(outcomes), torch.from_numpy(table.scores)
    )
    labels = [
        f"{truth.classes[class_index]}: {OUTCOMES[outcome]}" + ("" if outcome == MISSED else f" {score:.2f}")
        for class_index, outcome, score in zip(table.class_indices, outcomes, table.scores, strict=True)
    ]
    true_size = (1, 1) if truth.is_relative else truth.image_sizes[image_index] or image.size
    return draw_detections(pixels, detections.rescale(true_size, get_size(pixels)), OUTCOMES, labels)


def _encode_jpeg(pixels: np.ndarray) -> str:
    Image.fromarray(pixels).save(buffer := io.BytesIO(), "JPEG", quality=85)
    return base64.b64encode(buffer.getvalue()).decode()
