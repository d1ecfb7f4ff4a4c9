"""What every command shares: its log lines, `--json`, `--strict` and its exit code."""

import json
import logging
import os
import sys
from collections.abc import Callable
from contextlib import redirect_stdout
from contextvars import ContextVar
from datetime import datetime
from functools import wraps
from typing import Annotated, Any

from typer import Exit, Option

from track_transfer.cli.options import append_options
from track_transfer.errors import TrackTransferError
from track_transfer.utils.skipped_inputs import skip_logger

EXIT_ERROR, EXIT_SKIPPED_INPUT = 1, 3
SESSION_OPTIONS = {
    "as_json": Annotated[bool, Option("--json", help="Print one JSON object, and all else on standard error.")],
    "strict": Annotated[bool, Option("--strict", help=f"Exit with {EXIT_SKIPPED_INPUT} if any input was skipped.")],
}

# A log record's logger name, level and message.
type Notice = tuple[str, int, str]


class Session(logging.Handler):
    """Prints one command's log, and collects what `--json` and `--strict` report."""

    def __init__(self) -> None:
        super().__init__()
        self.result: object = None
        self.warnings: list[str] = []
        self.skipped: list[str] = []
        self.notices: list[Notice] = []

    def emit(self, record: logging.LogRecord) -> None:
        from track_transfer.utils.progress import console

        message, is_warning = record.getMessage(), record.levelno >= logging.WARNING
        self.warnings += [message] if is_warning else []
        is_skip = record.name == skip_logger.name
        self.skipped += message.splitlines()[:1] if is_skip else []
        if is_warning or is_skip:
            self.notices.append((record.name, record.levelno, message))
        if not console.is_terminal:
            timestamp = datetime.fromtimestamp(record.created).astimezone().isoformat(timespec="seconds")
            message = "\n".join(f"{timestamp} {record.levelname} {line}" for line in message.splitlines())
        # Through the progress bars' console, so that lines appear above a running bar.
        style = "yellow" if is_warning else None
        console.print(message, style=style, markup=False, highlight=False, emoji=False, soft_wrap=True)

    def print_json(self, exit_code: int, error: str | None) -> None:
        from pydantic_core import to_jsonable_python

        result = to_jsonable_python(self.result, inf_nan_mode="null")
        report = {"exit_code": exit_code, "error": error, "result": result}
        if os.environ.get("RANK", "0") == "0":  # Under torchrun, every process runs the command.
            print(json.dumps(report | {"warnings": self.warnings, "skipped": self.skipped}))


_current_session = ContextVar[Session]("session")


def set_result(result: object) -> None:
    """What `--json` prints as the running command's `result`."""
    if session := _current_session.get(None):
        session.result = result


def get_notices() -> list[Notice]:
    """Each warning or report of a skipped input that the running command has logged."""
    return session.notices if (session := _current_session.get(None)) else []


def wrap_command(command: Callable[..., None]) -> Callable[..., None]:
    """`command`, run in a `Session`, with the options `--json` and `--strict`."""

    @wraps(command)
    def run_command(*, as_json: bool, strict: bool, **arguments: Any) -> None:
        logger, session = logging.getLogger("track_transfer"), Session()
        logger.setLevel(logging.INFO)
        logger.addHandler(session)
        _current_session.set(session)
        try:
            with redirect_stdout(sys.stderr if as_json else sys.stdout):
                command(**arguments)
        except (TrackTransferError, OSError) as error:
            if as_json:
                session.print_json(EXIT_ERROR, str(error))
            sys.exit(f"Error: {error}")
        finally:
            logger.removeHandler(session)
        message = f"--strict: an input was skipped. {session.skipped[0]}" if strict and session.skipped else None
        if as_json:
            session.print_json(EXIT_SKIPPED_INPUT if message else 0, message)
        if message:
            print(f"Error: {message}", file=sys.stderr)
            raise Exit(EXIT_SKIPPED_INPUT)

    return append_options(run_command, SESSION_OPTIONS, False)
