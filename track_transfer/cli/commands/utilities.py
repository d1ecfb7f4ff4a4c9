"""The `frames`, `track`, `status`, `download`, `cache` and `demo` commands."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option, echo

import track_transfer as tt
from track_transfer.cli import options as opt
from track_transfer.cli.output import print_evaluation, print_summary
from track_transfer.cli.session import set_result


def frames(
    videos: Annotated[Path, Argument(metavar="VIDEOS", help="Directory with a directory of videos for each class.")],
    out: Annotated[Path, Option(metavar="IMAGES", help="Directory to write.")],
    config: opt.Recipe = "default",
    settings: opt.Settings = None,
    device: opt.Device = None,
) -> None:
    """Sample frames with their tags and real flow, to train on."""
    set_result(tags := tt.frames(videos, out=out, config=config, settings=settings or (), device=device))
    echo(f"Wrote {tags}")


def track(
    videos: opt.VideosArgument,
    out: Annotated[Path, Option(help="JSON file to write.")],
    config: opt.Recipe = "default",
    settings: opt.Settings = None,
    device: opt.Device = None,
    cache: opt.CacheDirectory = None,
    cluster: opt.Cluster = None,
) -> None:
    """Track what moves in each video, with no images."""
    tracks = tt.track(
        videos, out=out, config=config, settings=settings or (), device=device, cache=cache, cluster=cluster
    )
    set_result(tracks)
    echo(f"Wrote {out}: tracks in {sum(tracks.values())} of {len(tracks)} videos.")


def status(run: opt.RunDirectory) -> None:
    """Show whether a run is running, finished, failed or killed, and which stages are up to date."""
    set_result(result := tt.get_run_status(run))
    echo(f"{result.state}: {result.error}" if result.error else result.state)
    for stage, state in result.stages.items():
        echo(f"  {stage}: {state}")


def download(config: opt.Recipe = "default", settings: opt.Settings = None) -> None:
    """Fetch a recipe's pretrained models, for a machine with no network."""
    set_result(result := tt.download_models(config, settings=settings or ()))
    echo(f"Models: {', '.join(result.models) or 'none are needed'}")
    for directory in result.directories:
        echo(f"Stored in {directory}")


def cache(
    folder: Annotated[Path | None, Argument(metavar="DIR", help="Default: ~/.cache/track_transfer.")] = None,
    max_gb: Annotated[float | None, Option(min=0, help="Delete the longest unused entries down to this size.")] = None,
) -> None:
    """Show what the feature cache holds, or prune it."""
    import rich

    from track_transfer.cli.tables import build_cache_table

    set_result(usage := tt.cache(folder, max_gb=max_gb))
    rich.print(build_cache_table(usage))


def demo(
    out: Annotated[Path, Option(help="Directory to write.")] = Path("tt-demo"),
    settings: opt.Settings = None,
    device: opt.Device = None,
    cache: opt.CacheDirectory = None,
) -> None:
    """Run the whole pipeline on drawn images and videos."""
    result = tt.demo(out, settings=settings or (), device=device, cache=cache)
    print_summary(result.summary)
    print_evaluation(result.evaluation)
    echo(f"See the boxes in {result.picture}")
