"""Reading the versioned JSON records of run directories and detectors."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from track_transfer.errors import TrackTransferError


class DamagedFileError(TrackTransferError):
    """A record is not valid JSON, or does not match its schema."""


def read_versioned_json[Record: BaseModel](
    path: Path, kind: type[Record], migrate: Callable[[dict[str, Any]], dict[str, Any]] = dict
) -> Record:
    """The default of `kind`'s field `format` is the version that this release writes. `migrate` converts to it."""
    try:
        content = json.loads(path.read_bytes())
        if content["format"] > kind.model_fields["format"].default:
            raise TrackTransferError(f"{path} was written by a newer track_transfer. Upgrade to open it.")
        return kind.model_validate(migrate(content))
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise DamagedFileError(f"{path} is damaged, or was not written by track_transfer: {error}") from None
