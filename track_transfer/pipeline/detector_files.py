"""Loading a detector directory of any format."""

import json
from pathlib import Path
from typing import Any

from track_transfer.detectors.detector import Detector
from track_transfer.detectors.storage import (
    DETECTOR_FORMAT,
    METADATA_FILE,
    WEIGHTS_FILE,
    DetectorMetadata,
    read_weights,
)
from track_transfer.errors import TrackTransferError
from track_transfer.pipeline.methods import DETECTOR_KINDS
from track_transfer.utils.devices import select_device


def read_detector(directory: Path, device: str | None = None) -> Detector:
    metadata = read_metadata(directory)
    if metadata.kind not in DETECTOR_KINDS:
        raise TrackTransferError(
            f"{directory / METADATA_FILE}: kind must be one of {', '.join(DETECTOR_KINDS)}; got '{metadata.kind}'. "
            "If a newer track_transfer wrote it, upgrade."
        )
    weights = read_weights(directory, metadata)
    try:
        return DETECTOR_KINDS[metadata.kind](metadata.classes, metadata.spec, weights, select_device(device))
    except (ValueError, RuntimeError) as error:
        raise TrackTransferError(
            f"Cannot load {directory / WEIGHTS_FILE} as the detector that {METADATA_FILE} describes. "
            f"If that file was edited, copy or train it again.\nCause: {str(error)[:400]}"
        ) from error


def read_metadata(directory: Path) -> DetectorMetadata:
    path = directory / METADATA_FILE
    if not path.is_file():
        raise TrackTransferError(f"{directory} holds no detector. Train one with `tt train RUN`.")
    try:
        content = json.loads(path.read_bytes())
        if content["format"] > DETECTOR_FORMAT:
            raise TrackTransferError(f"{path} was written by a newer track_transfer. Upgrade to open it.")
        return DetectorMetadata.model_validate(_migrate_format_1(content) if content["format"] == 1 else content)
    except (ValueError, KeyError, TypeError) as error:
        raise TrackTransferError(f"{path} is damaged, or was not written by track_transfer: {error}") from None


def _migrate_format_1(content: dict[str, Any]) -> dict[str, Any]:
    """Format 1 stored every setting. A kind ignores the values of `spec` that it does not need."""
    config = content["config"]
    mist = config["mist"] if config["mist"]["enabled"] else None
    if config["rcnn"]["enabled"]:
        kind = "rcnn"
    elif not config["detector"]["dense"]:
        kind = "proposal_mist"
    else:
        kind = "dense_pretrained_mist" if mist and mist["pretrained"] else "dense"
    spec = {name: config[name] for name in ("features", "proposals", "rcnn")} | config["detector"] | {"mist": mist}
    return {"kind": kind, "classes": content["classes"], "weights": content["weights"], "spec": spec}
