"""The command that scores and compares results."""

import os
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import asdict
from pathlib import Path
from typing import TypedDict, Unpack, overload

from track_transfer.datasets.output_directory import replace_file
from track_transfer.errors import TrackTransferError
from track_transfer.evaluation.alignment import align_results
from track_transfer.evaluation.box_tables import read_result, read_truth
from track_transfer.evaluation.comparison import Comparison, compare_results
from track_transfer.evaluation.metrics import Evaluation
from track_transfer.utils.files import write_json, write_text

# The alias in `workspace` would import the models, which takes longer than scoring.
type AnyPath = str | os.PathLike[str]


class _Options(TypedDict, total=False):
    subset: bool
    stretch: bool
    min_score: float
    out: AnyPath | None
    report: AnyPath | None
    images: AnyPath | None


@overload
def eval(boxes: AnyPath, truth: AnyPath, **options: Unpack[_Options]) -> Evaluation: ...  # type: ignore[overload-overlap]
@overload
def eval(boxes: Sequence[AnyPath], truth: AnyPath, **options: Unpack[_Options]) -> Comparison: ...
def eval(
    boxes: AnyPath | Sequence[AnyPath],
    truth: AnyPath,
    *,
    subset: bool = False,
    stretch: bool = False,
    min_score: float = 0.3,
    out: AnyPath | None = None,
    report: AnyPath | None = None,
    images: AnyPath | None = None,
) -> Evaluation | Comparison:
    """Score a COCO JSON file against a COCO, VOC or YOLO dataset, or compare a list of such files.

    Images and classes that a result lacks are misses, unless `subset` is set. `stretch` accepts truth of another aspect
    ratio. `out` gets JSON, and `report` an HTML page with the worst of `images`. Errors are counted from `min_score`.
    """
    is_single = isinstance(boxes, str | os.PathLike)
    paths = [Path(boxes)] if isinstance(boxes, str | os.PathLike) else [*map(Path, boxes)]
    if not paths:
        raise TrackTransferError("boxes must name at least one file to score.")
    with ExitStack() as stack:
        staged = {}
        for suffix, path in (".json", out), (".html", report):
            if path is not None:
                if Path(path).suffix.lower() != suffix:
                    raise TrackTransferError(f"{path}: the name of this output must end in {suffix}.")
                staged[suffix] = stack.enter_context(replace_file(Path(path), "eval", [*paths, Path(truth)]))
        ground_truth = read_truth(Path(truth))
        aligned = align_results([read_result(path, ground_truth) for path in paths], ground_truth, subset, stretch)
        comparison, analyses = compare_results(_get_short_names(paths), aligned, min_score)
        if out is not None:
            write_json(staged[".json"], asdict(comparison))
        if report is not None:
            from track_transfer.visualization.evaluation_report import render_report  # It imports torch.

            image_root = None if images is None else Path(images)
            write_text(staged[".html"], render_report(comparison, analyses, aligned.truth, image_root))
    return comparison.results[0].evaluation if is_single else comparison


def _get_short_names(paths: Sequence[Path]) -> list[str]:
    """The fewest trailing path components that tell the files apart, so that a report holds no absolute path."""
    parts = [path.absolute().parts[1:] for path in paths]
    length = 1
    while len({path_parts[-length:] for path_parts in parts}) < len(set(parts)):
        length += 1
    return ["/".join(path_parts[-length:]) for path_parts in parts]
