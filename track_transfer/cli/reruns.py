"""Answering a repeated command from its stored summary, before torch is imported, if nothing has changed."""

import logging
import os
import platform
import sys
from collections.abc import Callable
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError

import track_transfer as tt
from track_transfer.cli.session import Notice, get_notices
from track_transfer.structures.summary import Summary
from track_transfer.utils.files import hash_values, write_text
from track_transfer.utils.fingerprints import (
    RERUN_FILE_PREFIX,
    add_dependency,
    collect_dependencies,
    compute_fingerprint,
)

logger = logging.getLogger(__name__)


class _StoredResult(BaseModel):
    context_key: str
    options_key: str
    fingerprints: dict[str, str]
    notices: list[Notice]
    summary: Summary


def run_unless_unchanged(command: str, stage: str, directory: Path, /, **arguments: Any) -> Summary:
    """The result of the public function `command`, whose last stage is `stage`, on the run in `directory`."""
    if arguments.get("dry_run") or "RANK" in os.environ:  # Under torchrun, all processes must take the same path.
        return _get_function(command)(**arguments)
    options = _select_options(arguments)
    path, context_key = directory / f"{RERUN_FILE_PREFIX}.{stage}.json", _hash_context(directory, arguments["device"])
    with suppress(OSError, ValidationError):
        stored = _StoredResult.model_validate_json(path.read_bytes())
        # With no options, a command uses the inputs and settings that the last one stored in the run.
        has_same_options = not options or stored.options_key == hash_values(options)
        is_same_request = has_same_options and stored.context_key == context_key
        if is_same_request and all(
            compute_fingerprint(Path(name)) == value for name, value in stored.fingerprints.items()
        ):
            logger.info("Nothing has changed. These are the warnings and results of the earlier command.")
            for logger_name, level, message in stored.notices:  # `--strict` and `--json` depend on them.
                logging.getLogger(logger_name).log(level, "%s", message)
            return stored.summary

    with collect_dependencies() as dependencies:
        add_dependency(Path(tt.__file__).parent)  # The code, and with it the versions of the stages.
        summary = _get_function(command)(**arguments)
    if dependencies.is_complete:
        with suppress(OSError, ValueError, tt.TrackTransferError):  # The command itself has succeeded.
            result = _StoredResult(
                context_key=context_key,
                options_key=hash_values(options),
                fingerprints=dependencies.fingerprints,
                notices=get_notices(),
                summary=summary,
            )
            write_text(path, result.model_dump_json())
    return summary


def _get_function(command: str) -> Callable[..., Summary]:
    """This imports torch."""
    return getattr(tt, command)


def _select_options(arguments: dict[str, Any]) -> dict[str, str]:
    """The arguments that were given, except those that the stage and the context cover."""
    return {
        name: repr(value)
        for name, value in arguments.items()
        if value not in (None, ()) and name not in ("run", "out", "train", "dry_run", "device")
        if (name, value) != ("replace", False)
    }


def _hash_context(directory: Path, device: str | None) -> str:
    """What selects the code, the meaning of relative paths, and the hardware, whose precision is in the cache keys."""
    torch_spec = find_spec("torch")
    code = tt.__file__, sys.executable, torch_spec and compute_fingerprint(Path(str(torch_spec.origin)))
    hardware = device, platform.node(), os.environ.get("CUDA_VISIBLE_DEVICES")
    return hash_values(code, hardware, str(Path.cwd()), str(directory), str(directory.resolve()))
