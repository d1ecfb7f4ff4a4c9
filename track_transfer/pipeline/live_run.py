"""Opening a run for live review: an existing one in any state, or a new one that has only images."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from track_transfer.config import Overrides
from track_transfer.datasets.class_list import CLASS_LIST_FILE, is_class_list, write_class_list
from track_transfer.datasets.tags import list_untagged_images
from track_transfer.labeling.decisions import Corrections
from track_transfer.pipeline.decision_store import lock_corrections
from track_transfer.pipeline.results import RunResults, read_results
from track_transfer.pipeline.run_inputs import RunRequest
from track_transfer.pipeline.run_record import RECORD_FILE
from track_transfer.pipeline.workspace import AnyPath, Recipe, Workspace, resume_run, start_run
from track_transfer.structures.boxes import Detections
from track_transfer.structures.summary import Summary


@contextmanager
def open_live_run(
    source: Path,
    out: Path | None,
    recipe: Recipe | None,
    settings: Overrides,
    device: str | None,
    cache: AnyPath | None,
) -> Iterator[Workspace]:
    """`source` is a run or, with `out`, a directory of images. The run is locked within the block."""
    if out is None:
        run_context = resume_run(source, recipe=recipe, settings=settings, device=device, cache=cache)
    else:
        class_list = None if (out / RECORD_FILE).exists() else out / CLASS_LIST_FILE
        if class_list and not class_list.exists():
            list_untagged_images(source)  # A wrong path must not leave a directory behind.
            write_class_list(class_list, ())
        run_context = start_run(out, RunRequest(source, class_list, None, recipe, settings, cache), device)
    with run_context as workspace:
        with lock_corrections(workspace.run.directory):
            # A detector from format 1 gets its record of the present decisions, which needs the run's lock.
            workspace.run.merge_corrections(Corrections())
        yield workspace


def read_live_results(workspace: Workspace) -> RunResults:
    """The run's newest boxes, or no boxes if it has none that cover its classes."""
    run, dataset = workspace.run, workspace.dataset
    if run.is_current("train") or run.is_current("transfer"):
        results = read_results(run)
        if results.boxes.classes == dataset.classes or not is_class_list(run.record.tags):
            return results
    images = list(dataset.all_images)
    return RunResults(
        "mine",
        dataset.to_annotation_set([Detections()] * len(dataset.images)),
        workspace.tags.root,
        images,
        frozenset(),
        workspace.corrections.match_images(images),
        Summary(path=run.directory, classes=[]),
        [],
    )
