"""The closing tables of the commands. Names go in as `Text`, so that brackets in them are never read as markup."""

from collections.abc import Mapping, Sequence
from dataclasses import astuple
from typing import TYPE_CHECKING

from rich.console import Group
from rich.table import Column, Table
from rich.text import Text

from track_transfer.datasets.names import format_examples
from track_transfer.structures.summary import ClassQuality, Summary

if TYPE_CHECKING:  # These import torch.
    from track_transfer.evaluation.comparison import Comparison
    from track_transfer.evaluation.metrics import DetectionMetrics, Evaluation
    from track_transfer.pipeline.ratings import ClassReport
    from track_transfer.utils.cache import CacheUsage

RATING_STYLES = {"good": "green", "unverified": "yellow", "poor": "bold red"}
METRIC_HEADERS = ("CorLoc", "at 0.75", "VOC07", "VOC10", "COCO AP", "AP50", "AP75")


def build_summary_table(summary: Summary, counted: str = "boxes") -> Group:
    with_videos = any(row.clips_used or row.clips_rejected or row.note for row in summary.classes)
    table = _build_table("class", "images", counted, *(["videos used", "videos rejected"] if with_videos else []))
    if any(row.quality for row in summary.classes):
        table.add_column("rating")
    remarks = list(summary.notes)
    for row in summary.classes:
        counts = [row.images, row.boxes, *([len(row.clips_used), len(row.clips_rejected)] if with_videos else [])]
        table.add_row(Text(row.name), *map(str, counts), *([_format_rating(row.quality)] if row.quality else []))
        remarks += [f"Rejected {video}: {reason}" for video, reason in row.clips_rejected.items()]
        remarks += [f"{row.name}: {row.note}"] if row.note else []
        remarks += _explain_rating(row.name, row.quality, row.wrong_tags, row.missing_tags) if row.quality else []
    if summary.skipped:
        remarks.append(f"Skipped as unreadable: {', '.join(summary.skipped)}")
    return Group(table, *map(Text, remarks), Text(f"Wrote {summary.path}"))


def build_ratings_table(reports: Mapping[str, ClassReport]) -> Group:
    table, remarks = _build_table("class", "rating", "precision", "recall"), []
    for name, report in reports.items():
        table.add_row(Text(name), _format_rating(report), str(report.precision or "-"), str(report.recall or "-"))
        remarks += _explain_rating(name, report, report.wrong_tags, report.missing_tags)
    return Group(table, *map(Text, remarks))


def build_evaluation_table(evaluation: Evaluation) -> Table:
    table = _build_table("class", "objects", *METRIC_HEADERS)
    for name, instance_count, metrics in _list_metric_rows(evaluation):
        table.add_row(Text(name), str(instance_count), *_format_metrics(metrics))
    return table


def build_comparison_table(comparison: Comparison) -> Group:
    first, *others = results = comparison.results
    remarks = [
        f"{result.name}: AP50 {100 * result.evaluation.mean.coco_ap50:.1f} {_format_interval(result.ap50_interval)}"
        for result in results
    ]
    remarks += [
        f"{result.name} minus {first.name}: AP50 {100 * result.ap50_difference:+.1f} "
        + _format_interval(result.ap50_difference_interval)
        for result in others
    ]
    if not others:
        return Group(build_evaluation_table(first.evaluation), *map(Text, remarks))
    by_class = _build_table("AP50", "objects", *(Text(result.name) for result in results))
    for rows in zip(*(_list_metric_rows(result.evaluation) for result in results), strict=True):
        name, instance_count, _ = rows[0]
        by_class.add_row(Text(name), str(instance_count), *(f"{100 * metrics.coco_ap50:.1f}" for *_, metrics in rows))
    means = _build_table("mean", *METRIC_HEADERS)
    for result in results:
        means.add_row(Text(result.name), *_format_metrics(result.evaluation.mean))
    return Group(by_class, "", means, "", *map(Text, remarks))


def build_cache_table(usage: Mapping[str, CacheUsage]) -> Table:
    table = _build_table("kind", "entries", "MB", "kB each")
    for kind, row in usage.items():
        table.add_row(Text(kind), str(row.entries), f"{row.bytes / 1e6:.1f}", f"{row.bytes / row.entries / 1e3:.1f}")
    table.add_row(
        "all", str(sum(row.entries for row in usage.values())), f"{sum(row.bytes for row in usage.values()) / 1e6:.1f}"
    )
    return table


def _format_rating(quality: ClassQuality) -> Text:
    return Text(quality.rating, RATING_STYLES[quality.rating])


def _explain_rating(
    name: str, quality: ClassQuality, wrong_tags: Sequence[str], missing_tags: Sequence[str]
) -> list[str]:
    lines = [f"{name} is {quality.rating}. {quality.reason}", f"  Next: {quality.next_step}"]
    names_by_heading = {"Tagged, but it seems absent": wrong_tags, "Not tagged, but it seems present": missing_tags}
    return lines + [f"  {heading}: {format_examples(names)}" for heading, names in names_by_heading.items() if names]


def _list_metric_rows(evaluation: Evaluation) -> list[tuple[str, int, DetectionMetrics]]:
    rows = [(name, evaluation.instances[name], metrics) for name, metrics in evaluation.per_class.items()]
    return [*rows, (f"mean, {evaluation.images} images", sum(evaluation.instances.values()), evaluation.mean)]


def _format_metrics(metrics: DetectionMetrics) -> list[str]:
    return [f"{100 * value:.1f}" for value in astuple(metrics)]


def _format_interval(interval: tuple[float, float]) -> str:
    return f"(95% interval {100 * interval[0]:.1f} to {100 * interval[1]:.1f})"


def _build_table(first: str, *numbers: str | Text) -> Table:
    return Table(first, *(Column(header, justify="right") for header in numbers), box=None, pad_edge=False)
