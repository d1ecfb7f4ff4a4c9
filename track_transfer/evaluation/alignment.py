"""Expressing results in the images, classes and coordinates of the ground truth."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import PurePosixPath

import numpy as np

from track_transfer.datasets.names import NameIndex, match_class
from track_transfer.errors import InputProblemsError
from track_transfer.evaluation.box_tables import BoxCollection, BoxTable
from track_transfer.structures.sizes import has_same_aspect_ratio

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class AlignedResults:
    """All tables use the indices of `truth`. The scored images and classes are the same for every result."""

    truth: BoxCollection
    results: list[BoxTable]
    image_indices: np.ndarray
    class_indices: list[int]


def align_results(
    results: Sequence[BoxCollection], truth: BoxCollection, subset: bool = False, stretch: bool = False
) -> AlignedResults:
    """With `subset`, only the images and classes that every result lists are scored. Otherwise the rest are misses."""
    aligned = [_align_result(result, truth, stretch) for result in results]
    image_indices, class_indices = set(range(len(truth.image_names))), set(range(len(truth.classes)))
    if subset:
        image_indices = image_indices.intersection(*(images for _, images, _ in aligned))
        class_indices = class_indices.intersection(*(classes for _, _, classes in aligned))

    def select_scored(table: BoxTable) -> BoxTable:
        return table[np.isin(table.image_indices, [*image_indices]) & np.isin(table.class_indices, [*class_indices])]

    truth_table = select_scored(truth.table)
    scored_classes = set(truth_table.class_indices[~truth_table.is_difficult].tolist())
    listed_classes = set().union(*(classes for _, _, classes in aligned))
    if not scored_classes or not (
        scored_classes & listed_classes or any(not result.lists_images for result in results)
    ):
        names = ", ".join(results[0].classes)
        raise InputProblemsError([f"{truth.path}: has no box in these images for: {names}"])
    if unscored := sorted((listed_classes & class_indices) - scored_classes):
        names = ", ".join(truth.classes[index] for index in unscored)
        logger.warning("Not scoring the classes with no true box, or only difficult or crowd boxes: %s", names)
    for result, (_, images, classes) in zip(results, aligned, strict=True):
        missing_counts = len(image_indices - images), len(scored_classes - classes)
        if result.lists_images and any(missing_counts):
            message = "%s lacks %d images and %d classes of the truth, which count as misses. --subset leaves them out."
            logger.warning(message, result.path, *missing_counts)
    tables = [select_scored(table) for table, _, _ in aligned]
    return AlignedResults(
        replace(truth, table=truth_table), tables, np.array(sorted(image_indices)), sorted(scored_classes)
    )


def _align_result(result: BoxCollection, truth: BoxCollection, stretch: bool) -> tuple[BoxTable, set[int], set[int]]:
    """The table, and the indices of the truth's images and classes that the result lists."""
    table = result.table
    if not result.lists_images:
        return table, set(table.image_indices.tolist()), set(table.class_indices.tolist())
    image_map = _pair_images(result.image_names, truth.image_names)
    if (image_map < 0).all():
        message = f"{truth.path}: has none of the {len(image_map)} images of {result.path}. Do the names match?"
        raise InputProblemsError([message])
    if unknown_count := int((image_map < 0).sum()):
        logger.warning("Not scoring %d images of %s that are not in %s", unknown_count, result.path, truth.path)
    true_names = [match_class(name, truth.classes) for name in result.classes]
    class_map = np.array([-1 if name is None else truth.classes.index(name) for name in true_names], int)
    if unknown := [name for name, true_name in zip(result.classes, true_names, strict=True) if true_name is None]:
        logger.warning("Not scoring the classes that are not in %s: %s", truth.path, ", ".join(unknown))
    scales = np.ones((len(image_map), 2))
    for index, true_index in enumerate(image_map.tolist()):
        if true_index >= 0:
            scales[index] = _compute_scale(result, index, truth, true_index, stretch)
    table = replace(
        table,
        image_indices=image_map[table.image_indices],
        class_indices=class_map[table.class_indices],
        boxes_xywh=table.boxes_xywh * np.tile(scales, 2)[table.image_indices],
    )
    return table, set(image_map.tolist()) - {-1}, set(class_map.tolist()) - {-1}


def _compute_scale(
    result: BoxCollection, index: int, truth: BoxCollection, true_index: int, stretch: bool
) -> tuple[float, float]:
    name, size = result.image_names[index], result.image_sizes[index]
    true_size = (1, 1) if truth.is_relative else truth.image_sizes[true_index]
    if size is None and truth.is_relative:
        raise InputProblemsError([f"{result.path}: '{name}' has no width and height"])
    if size is None or true_size is None:
        return 1, 1
    if not (stretch or truth.is_relative or has_same_aspect_ratio(size, true_size)):
        sizes = "{} x {}, but {} x {}".format(*size, *true_size)
        advice = "If one is a stretched copy, pass --stretch. If it is rotated, cropped or padded, correct the truth."
        raise InputProblemsError([f"{result.path}: '{name}' is {sizes} in {truth.path}. {advice}"])
    return true_size[0] / size[0], true_size[1] / size[1]


def _pair_images(names: Sequence[str], true_names: Sequence[str]) -> np.ndarray:
    """Each name's index in `true_names`, or -1. Either side may have further leading directories, or no extension."""
    unmatched = {name: index for index, name in enumerate(true_names)}
    name_index, true_indices = NameIndex(unmatched), np.full(len(names), -1)
    for prefix_length in range(max((name.count("/") + 1 for name in names), default=0)):
        for index in np.flatnonzero(true_indices < 0).tolist():
            parts = names[index].split("/")[prefix_length:]
            if not (path := PurePosixPath(*parts)).name:
                continue
            matches = name_index.candidates("/".join(parts)) or name_index.candidates(str(path.with_suffix("")))
            # `day/a.jpg` may be the truth's `a.jpg`, but never its `night/a.jpg`.
            if (
                len(matches) == 1
                and matches[0] in unmatched
                and not (prefix_length and matches[0].count("/") >= len(parts))
            ):
                true_indices[index] = unmatched.pop(matches[0])
    return true_indices
