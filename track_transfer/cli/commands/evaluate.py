"""The `eval` command."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option, echo

import track_transfer as tt
from track_transfer.cli.output import print_comparison


def evaluate(
    boxes: Annotated[list[Path], Argument(metavar="BOXES.json...", help="COCO datasets or results lists to score.")],
    truth: Annotated[Path, Option(help="True boxes: a COCO, VOC or YOLO dataset.")],
    subset: Annotated[bool, Option("--subset", help="Score only the images and classes in every result.")] = False,
    stretch: Annotated[bool, Option("--stretch", help="Accept truth that has another aspect ratio.")] = False,
    out: Annotated[Path | None, Option(metavar="FILE.json", help="Write all figures as JSON.")] = None,
    report: Annotated[Path | None, Option(metavar="FILE.html", help="Write curves, errors and worst images.")] = None,
    images: Annotated[Path | None, Option(metavar="DIR", help="The images, for drawing in the report.")] = None,
    min_score: Annotated[float, Option(min=0, max=1, help="Lowest score at which errors are counted.")] = 0.3,
) -> None:
    """Score and compare boxes: CorLoc, VOC AP and COCO AP."""
    print_comparison(
        tt.eval(
            boxes, truth, subset=subset, stretch=stretch, min_score=min_score, out=out, report=report, images=images
        )
    )
    for path in filter(None, (out, report)):
        echo(f"Wrote {path}")
