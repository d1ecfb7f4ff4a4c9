"""The `detect` command."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option, echo

import track_transfer as tt
from track_transfer.cli import options as opt
from track_transfer.cli.session import set_result


def detect(
    detector: Annotated[Path, Argument(metavar="RUN|DETECTOR", help="A trained run, or its detector directory.")],
    images: Annotated[Path, Argument(metavar="SOURCE", help="An image, a video, or a directory of both.")],
    out: Annotated[Path, Option(help="File to write: .json for COCO boxes, or .csv for counts.")],
    min_score: Annotated[float, Option(min=0, max=1, help="Lowest score kept. The default suits measuring AP.")] = 0.02,
    draw: Annotated[Path | None, Option(metavar="DIR", help="Directory for the images and videos with boxes.")] = None,
    draw_score: Annotated[
        float | None,
        Option(
            "--draw-score",
            "--threshold",
            min=0,
            max=1,
            help="Lowest score drawn, counted and tracked. Default: the detector's, for each class.",
        ),
    ] = None,
    draw_video: Annotated[bool, Option(help="Write a copy of a video with its boxes.")] = True,
    fps: Annotated[float | None, Option(metavar="N", help="Frames a second to sample. Default: all.")] = None,
    track: Annotated[bool, Option("--track", help="Link detections into tracks, and count each object once.")] = False,
    device: opt.Device = None,
    cluster: opt.Cluster = None,
) -> None:
    """Find or count objects in new images and videos."""
    from track_transfer.pipeline.detect import TRACKS_SUFFIX, get_annotated_video_path, is_video

    result = tt.detect(
        detector,
        images,
        out=out,
        min_score=min_score,
        draw=draw,
        draw_score=draw_score,
        draw_video=draw_video,
        fps=fps,
        track=track,
        device=device,
        cluster=cluster,
    )
    tracks_path = out.with_suffix(TRACKS_SUFFIX) if track else None
    if is_video(images):
        draw = get_annotated_video_path(images, out, draw) if draw_video else None
    # Not the boxes, which are in `out`: a long video has millions.
    paths = {"path": out, "tracks_path": tracks_path, "drawn_path": draw}
    set_result(paths | {"image_count": len(result.images), "counts": result.counts})
    content = (
        "counts" if out.suffix.lower() == ".csv" else f"{sum(len(image.detections) for image in result.images)} boxes"
    )
    echo(f"Wrote {out}: {content} in {len(result.images)} images.")
    if tracks_path:
        echo(f"Wrote {tracks_path}")
    if draw:
        echo(f"See the boxes in {draw}")
