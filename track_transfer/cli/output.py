"""Prints results. The tables are imported on use, so that `tt --help` does not import torch."""

import os
from collections.abc import Mapping
from typing import TYPE_CHECKING

from track_transfer.cli.session import set_result

if TYPE_CHECKING:
    from track_transfer.evaluation.comparison import Comparison
    from track_transfer.evaluation.metrics import Evaluation
    from track_transfer.pipeline.ratings import ClassReport
    from track_transfer.structures.summary import Summary


def print_summary(summary: Summary, counted: str = "boxes") -> None:
    import rich

    from track_transfer.cli.tables import build_summary_table

    set_result(summary)
    if os.environ.get("RANK", "0") == "0":  # Under torchrun, every process gets the summary.
        rich.print(build_summary_table(summary, counted))


def print_ratings(reports: Mapping[str, ClassReport]) -> None:
    import rich

    from track_transfer.cli.tables import build_ratings_table

    set_result(reports)
    rich.print(build_ratings_table(reports))


def print_evaluation(evaluation: Evaluation) -> None:
    import rich

    from track_transfer.cli.tables import build_evaluation_table

    rich.print(build_evaluation_table(evaluation))


def print_comparison(comparison: Comparison) -> None:
    import rich

    from track_transfer.cli.tables import build_comparison_table

    set_result(comparison)
    rich.print(build_comparison_table(comparison))
