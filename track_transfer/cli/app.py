"""The Typer application. `tt --help` lists the commands in registration order."""

from typing import Annotated

from typer import Exit, Option, Typer, echo

from track_transfer.cli.commands import detect, distill, evaluate, export, review, stages, utilities
from track_transfer.cli.session import wrap_command

app = Typer(
    help="Boxes and a detector from tagged images and a few videos.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


def _print_version(is_requested: bool) -> None:
    if is_requested:
        from importlib.metadata import version

        echo(f"tt {version('track-transfer')}")
        raise Exit


@app.callback()
def _add_global_options(
    version: Annotated[bool, Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    pass


app.command("run")(stages.run)
app.command("mine")(stages.mine)
app.command("transfer")(stages.transfer)
app.command("train")(stages.train)
app.command("add")(stages.add)
app.command("status")(utilities.status)
app.command("assess")(stages.assess)
app.command("detect")(detect.detect)
app.command("distill")(distill.distill)
app.command("review")(review.review)
app.command("export")(export.export)
app.command("frames")(utilities.frames)
app.command("track")(utilities.track)
app.command("eval")(evaluate.evaluate)
app.command("download")(utilities.download)
app.command("cache")(utilities.cache)
app.command("demo")(utilities.demo)

for _command in app.registered_commands:
    _command.callback = _command.callback and wrap_command(_command.callback)
