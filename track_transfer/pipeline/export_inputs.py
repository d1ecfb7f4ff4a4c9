"""What an export takes from a run besides its boxes: masks, settings and quality ratings."""

import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Literal, TypedDict

import numpy as np
from pydantic import TypeAdapter, ValidationError

from track_transfer.config import Config
from track_transfer.datasets.coco import AnnotationSet
from track_transfer.datasets.export import Masks, Provenance
from track_transfer.datasets.text_files import read_text
from track_transfer.labeling.evidence import Evidence
from track_transfer.pipeline.results import RunResults
from track_transfer.pipeline.run_directory import EVIDENCE_FILE, QUALITY_FILE, RunDirectory
from track_transfer.structures.boxes import pairwise_iou, rescale_boxes
from track_transfer.structures.tensor_table import group_rows_by_value

logger = logging.getLogger(__name__)

# A box that training or a correction has moved further than this no longer fits the mask.
MIN_MASK_IOU = 0.7


class _ClassQuality(TypedDict):
    rating: Literal["good", "unverified", "poor"]


def read_masks(run: RunDirectory, results: RunResults, boxes: AnnotationSet) -> Masks:
    """Each box gets the mask of the transferred box of its class that it overlaps most."""
    if not run.is_current("transfer"):  # Training from tags skips it, and older evidence may index other images.
        return {}
    evidence = Evidence.from_tensors(run.read_tensors(EVIDENCE_FILE), len(boxes.classes))
    rows_of_image = {results.images[index].name: rows for index, rows in group_rows_by_value(evidence.images)}
    masks: dict[str, list[np.ndarray | None]] = {}
    for image in boxes.images:
        if (rows := rows_of_image.get(image.name)) is None:
            continue
        ious = pairwise_iou(image.detections.boxes, rescale_boxes(evidence.boxes[rows], (1, 1), image.size))
        best_ious, nearest = (ious * (image.detections.classes[:, None] == evidence.classes[rows])).max(1)
        masks[image.name] = [
            evidence.masks[row].numpy() if iou >= MIN_MASK_IOU else None
            for iou, row in zip(best_ious.tolist(), rows[nearest].tolist(), strict=True)
        ]
    return masks


def read_provenance(run: RunDirectory, results: RunResults) -> Provenance:
    settings = {"stage": results.stage} | dict(_iter_changed_settings(run.record.config))
    input_files = [path for source in run.record.sources for path in (source.tags, source.boxes) if path]
    return Provenance(settings, _read_ratings(run / QUALITY_FILE), input_files)


def _iter_changed_settings(config: Config) -> Iterator[tuple[str, object]]:
    """Paths are cut to the file name, since their directories may name the user."""
    defaults = Config().model_dump(mode="json")
    for section, values in config.model_dump(mode="json").items():
        for key, value in values.items() if isinstance(values, dict) else ():
            if value != defaults[section][key]:
                yield f"{section}.{key}", Path(value).name if isinstance(value, str) else value


def _read_ratings(path: Path) -> dict[str, str]:
    if not path.is_file():
        return {}
    try:
        qualities = TypeAdapter(dict[str, _ClassQuality]).validate_json(read_text(path))
    except ValidationError:
        logger.warning("%s is damaged, so the export's README has no quality ratings.", path)
        return {}
    return {name: quality["rating"] for name, quality in qualities.items()}
