"""quality.json: each class's rating, with the reason, the next step and the evidence."""

import logging
from os import PathLike
from pathlib import Path

from pydantic import TypeAdapter

from track_transfer.pipeline.run_directory import QUALITY_FILE, RunDirectory, open_run
from track_transfer.structures.summary import ClassQuality, ClassSummary, Summary
from track_transfer.utils.files import write_if_changed

logger = logging.getLogger(__name__)

UNMEASURED = ClassQuality(
    rating="unverified",
    reason="The recipe or release that made these boxes does not measure their quality.",
    next_step="Check the boxes with `tt review`, or run again with the default recipe.",
)


class ClassReport(ClassQuality):
    """A class's entry in quality.json. The further fields are those of `ClassSummary`."""

    source_weights: dict[str, float]
    tag_auc: float | None
    wrong_tags: list[str]
    missing_tags: list[str]


def assess_quality(run: str | PathLike[str]) -> dict[str, ClassReport]:
    """Rate each class of the run's newest boxes as `good`, `unverified` or `poor`. Also writes `quality.json`."""
    with open_run(Path(run)) as run_directory:
        record = run_directory.record.stages[run_directory.get_newest_stage()]
        if record.corrections_key not in (None, run_directory.corrections.key):
            logger.warning("The ratings predate the latest corrections. `tt transfer %s` updates them.", run)
        return _build_reports(record_ratings(run_directory, Summary.model_validate(record.summary)))


def record_ratings(run: RunDirectory, summary: Summary) -> Summary:
    """Write quality.json. Returns `summary` with a rating for every class."""
    content = TypeAdapter(dict[str, ClassReport]).dump_json(_build_reports(summary), indent=2)
    write_if_changed(run / QUALITY_FILE, content)
    rows = [row.model_copy(update={"quality": row.quality or UNMEASURED}) for row in summary.classes]
    return summary.model_copy(update={"classes": rows})


def warn_of_poor_ratings(summary: Summary) -> None:
    for row in summary.classes:
        if row.quality and row.quality.rating == "poor":
            logger.warning("The boxes of %s are rated poor. %s %s", row.name, row.quality.reason, row.quality.next_step)


def _build_reports(summary: Summary) -> dict[str, ClassReport]:
    def build_report(row: ClassSummary) -> ClassReport:
        return ClassReport.model_validate(row.model_dump() | (row.quality or UNMEASURED).model_dump())

    return {row.name: build_report(row) for row in summary.classes}
