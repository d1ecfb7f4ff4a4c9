"""The `export` command."""

from pathlib import Path
from typing import Annotated

from typer import Option, echo

import track_transfer as tt
from track_transfer.cli import options as opt
from track_transfer.cli.session import set_result


def export(
    run: opt.RunDirectory,
    out: Annotated[Path, Option(metavar="DIR", help="Directory to write.")],
    format: Annotated[str, Option(metavar="coco|yolo|voc|onnx", help="A dataset, or onnx for the detector.")] = "coco",
    min_score: Annotated[
        float | None, Option(min=0, max=1, help="Lowest score kept. Default: 0.15, or 0.02 for onnx.")
    ] = None,
    val_fraction: Annotated[float, Option("--val", help="Share of the images that go to validation.")] = 0.2,
    seed: Annotated[int, Option(help="Of the split.")] = 0,
    aspect: Annotated[
        tuple[int, int] | None, Option(metavar="W H", help="Shape of the images, for onnx. Default: that of --images.")
    ] = None,
    masks: Annotated[bool, Option("--masks", help="Add COCO segmentation or YOLO outlines where known.")] = False,
    int8: Annotated[bool, Option("--int8", help="Quantize the onnx model.")] = False,
    images: Annotated[Path | None, Option(metavar="DIR", help="Typical images, for onnx. Default: the run's.")] = None,
) -> None:
    """Write the boxes as a dataset, or the detector as ONNX."""
    from track_transfer.pipeline.detector_export import OnnxSummary

    summary = tt.export(
        run,
        format,
        out=out,
        min_score=min_score,
        val_fraction=val_fraction,
        seed=seed,
        aspect=aspect,
        masks=masks,
        int8=int8,
        images=images,
    )
    set_result(summary)
    if isinstance(summary, OnnxSummary):
        echo(
            f"Wrote {summary.path}, which takes images of any size and works at {summary.size[0]} x {summary.size[1]}."
        )
        return
    echo(f"Wrote {out}: {summary.boxes} boxes in {summary.train} training and {summary.val} validation images.")
    if summary.left_out:
        reasons = "not labelled, changed, unreadable, or without a good box for a tag"
        echo(f"Left out {len(summary.left_out)} images, such as {summary.left_out[0]}: {reasons}.")
