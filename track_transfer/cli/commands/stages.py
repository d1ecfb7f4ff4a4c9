"""The commands that compute or rate the boxes of a run."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

import track_transfer as tt
from track_transfer.cli import options as opt
from track_transfer.cli.output import print_ratings, print_summary
from track_transfer.cli.session import set_result

if TYPE_CHECKING:
    from track_transfer.structures.summary import Summary


@opt.add_tag_options
def run(
    out: opt.NewRun,
    images: opt.OptionalImages = None,
    tags: opt.Tags = None,
    videos: opt.Videos = None,
    train: Annotated[bool, Option(help="Train a detector after labelling.")] = True,
    boxes: opt.Boxes = None,
    partial_boxes: opt.PartialBoxes = None,
    tracks: opt.Tracks = None,
    proposals: opt.Proposals = None,
    config: opt.NewRecipe = None,
    settings: opt.Settings = None,
    replace: opt.Replace = False,
    dry_run: opt.DryRun = False,
    device: opt.Device = None,
    cache: opt.CacheDirectory = None,
    cluster: opt.Cluster = None,
    **tag_options: Any,
) -> None:
    """Mine, transfer and train in one go."""
    summary = _run_stages(
        "run",
        "train" if train else "transfer",
        out,
        images=images,
        tags=tags,
        videos=videos,
        out=out,
        train=train,
        boxes=boxes,
        partial_boxes=partial_boxes,
        tracks=tracks,
        proposals=proposals,
        config=config,
        settings=settings or (),
        replace=replace,
        dry_run=dry_run,
        device=device,
        cache=cache,
        cluster=cluster,
        **tag_options,
    )
    set_result(summary)
    if not dry_run:
        print_summary(summary)


@opt.add_tag_options
def mine(
    images: opt.Images,
    out: opt.NewRun,
    tags: opt.Tags = None,
    boxes: opt.Boxes = None,
    partial_boxes: opt.PartialBoxes = None,
    proposals: opt.Proposals = None,
    config: opt.NewRecipe = None,
    settings: opt.Settings = None,
    replace: opt.Replace = False,
    dry_run: opt.DryRun = False,
    device: opt.Device = None,
    cache: opt.CacheDirectory = None,
    cluster: opt.Cluster = None,
    **tag_options: Any,
) -> None:
    """Start a run: find each class's discriminative regions."""
    summary = _run_stages(
        "mine",
        "mine",
        out,
        images=images,
        tags=tags,
        out=out,
        boxes=boxes,
        partial_boxes=partial_boxes,
        proposals=proposals,
        config=config,
        settings=settings or (),
        replace=replace,
        dry_run=dry_run,
        device=device,
        cache=cache,
        cluster=cluster,
        **tag_options,
    )
    set_result(summary)
    if not dry_run:
        print_summary(summary, "regions")


def transfer(
    run: opt.RunDirectory,
    videos: opt.Videos = None,
    boxes: opt.Boxes = None,
    partial_boxes: opt.PartialBoxes = None,
    tracks: opt.Tracks = None,
    proposals: opt.Proposals = None,
    config: opt.NewRecipe = None,
    settings: opt.Settings = None,
    device: opt.Device = None,
    cache: opt.CacheDirectory = None,
    cluster: opt.Cluster = None,
) -> None:
    """Find the images' boxes, from the tags, the videos' tracks and any boxes that you gave."""
    print_summary(
        _run_stages(
            "transfer",
            "transfer",
            run,
            run=run,
            videos=videos,
            boxes=boxes,
            partial_boxes=partial_boxes,
            tracks=tracks,
            proposals=proposals,
            config=config,
            settings=settings or (),
            device=device,
            cache=cache,
            cluster=cluster,
        )
    )


def train(
    run: opt.RunDirectory,
    videos: opt.Videos = None,
    boxes: opt.Boxes = None,
    partial_boxes: opt.PartialBoxes = None,
    tracks: opt.Tracks = None,
    proposals: opt.Proposals = None,
    config: opt.NewRecipe = None,
    settings: opt.Settings = None,
    device: opt.Device = None,
    cache: opt.CacheDirectory = None,
    cluster: opt.Cluster = None,
) -> None:
    """Train a detector, and refine the boxes with it."""
    print_summary(
        _run_stages(
            "train",
            "train",
            run,
            run=run,
            videos=videos,
            boxes=boxes,
            partial_boxes=partial_boxes,
            tracks=tracks,
            proposals=proposals,
            config=config,
            settings=settings or (),
            device=device,
            cache=cache,
            cluster=cluster,
        )
    )


@opt.add_tag_options
def add(
    run: opt.RunDirectory,
    images: opt.OptionalImages = None,
    tags: opt.Tags = None,
    videos: opt.Videos = None,
    boxes: opt.Boxes = None,
    partial_boxes: opt.PartialBoxes = None,
    device: opt.Device = None,
    cluster: opt.Cluster = None,
    **tag_options: Any,
) -> None:
    """Add a batch to a trained run, and label it with the run's detector."""
    summary = tt.add_images(
        run,
        images,
        tags,
        videos,
        boxes=boxes,
        partial_boxes=partial_boxes,
        device=device,
        cluster=cluster,
        **tag_options,
    )
    print_summary(summary)


def assess(run: opt.RunDirectory) -> None:
    """Rate each class's boxes, with the reason and the next step."""
    print_ratings(tt.assess_quality(run))


def _run_stages(command: str, stage: str, directory: Path, /, **arguments: Any) -> Summary:
    from track_transfer.cli.reruns import run_unless_unchanged  # `tt --help` need not import pydantic.

    return run_unless_unchanged(command, stage, directory, **arguments)
