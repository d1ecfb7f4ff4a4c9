"""The `distill` command."""

from pathlib import Path
from typing import Annotated

from typer import Option, echo

import track_transfer as tt
from track_transfer.cli import options as opt
from track_transfer.cli.session import set_result


def distill(
    run: opt.RunDirectory,
    out: Annotated[Path, Option(metavar="DETECTOR", help="Directory to write.")],
    steps: Annotated[int | None, Option(help="Training steps. Default: 4 per image, from 400 to 4000.")] = None,
    long_side: Annotated[
        int | None, Option(metavar="PIXELS", help="The size at which it sees images. Default: from the objects' size.")
    ] = None,
    device: opt.Device = None,
    cache: opt.CacheDirectory = None,
) -> None:
    """Train a small, fast detector from a run's detector."""
    summary = tt.distill_detector(run, out=out, steps=steps, long_side=long_side, device=device, cache=cache)
    set_result(summary)
    if summary.held_out:
        echo(f"Agreement with the run's detector on {len(summary.held_out)} images and frames kept out of training:")
        for name, counts in summary.agreement.items():
            total = counts.teacher_boxes + counts.student_boxes
            percentage = f"{2 * counts.matches / total:.0%}" if total else "unknown"
            echo(
                f"  {name}: {percentage} ({counts.matches} matches among its {counts.teacher_boxes} boxes and the "
                f"student's {counts.student_boxes})"
            )
    else:
        echo("The agreement with the run's detector is unknown: the images are too few or too alike to keep any aside.")
    echo(f"Wrote {out}: {summary.weight_bytes / 1e6:.1f} MB, for a long side of {summary.long_side} px.")
