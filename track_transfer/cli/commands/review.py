"""The `review` command."""

from pathlib import Path
from typing import Annotated

from typer import Argument, BadParameter, Option, echo

import track_transfer as tt
from track_transfer.cli import options as opt
from track_transfer.cli.session import set_result


def review(
    run: Annotated[Path, Argument(metavar="RUN", help="Run directory. With --out, a directory of images.")],
    corrections: Annotated[
        list[Path] | None,
        Option(metavar="FILE", help="A file saved from the page, or COCO, YOLO or VOC boxes, to merge into the run."),
    ] = None,
    partial_boxes: Annotated[
        bool, Option("--partial-boxes", help="The images that such boxes list may show further objects.")
    ] = False,
    serve: Annotated[bool, Option("--serve", help="Serve the page live: it saves by itself, and learns.")] = False,
    out: Annotated[Path | None, Option(metavar="RUN", help="With --serve: start this run from images alone.")] = None,
    port: Annotated[int | None, Option(min=0, max=65535, help="With --serve: the port on 127.0.0.1.")] = None,
    config: opt.NewRecipe = None,
    settings: opt.Settings = None,
    device: opt.Device = None,
    cache: opt.CacheDirectory = None,
) -> None:
    """Check and correct the boxes in a browser."""
    if serve:
        tt.serve_review(
            run,
            out=out,
            corrections=corrections or (),
            partial_boxes=partial_boxes,
            port=port,
            config=config,
            settings=settings or (),
            device=device,
            cache=cache,
            on_ready=lambda address: echo(f"Open {address}\nPress Ctrl+C to stop."),
        )
    elif any(value is not None for value in (out, port, config, settings, device, cache)):
        raise BadParameter("--out, --port, --config, --set, --device and --cache need --serve.")
    else:
        page = tt.review(run, corrections=corrections or (), partial_boxes=partial_boxes)
        set_result(page)
        echo(f"Open {page.absolute().as_uri()}")
