"""The directory of a saved detector: its weights and its metadata."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pydantic import BaseModel
from safetensors.torch import load_file
from torch import Tensor

from track_transfer.errors import TrackTransferError
from track_transfer.utils.cache import Tensors, serialize_tensors
from track_transfer.utils.files import hash_file, write_bytes, write_text

DETECTOR_FORMAT = 2
METADATA_FILE, WEIGHTS_FILE = "detector.json", "weights.safetensors"


class DetectorMetadata(BaseModel):
    """The content of detector.json. `kind` names the class that reads `spec`. `weights` is the weights file's hash."""

    format: int = DETECTOR_FORMAT
    kind: str
    classes: tuple[str, ...]
    weights: str
    spec: dict[str, Any]


def write_detector(
    directory: Path, kind: str, classes: tuple[str, ...], spec: BaseModel, weights: Mapping[str, Tensor]
) -> None:
    write_bytes(directory / WEIGHTS_FILE, serialize_tensors(weights))
    digest = hash_file(directory / WEIGHTS_FILE)
    write_metadata(directory, DetectorMetadata(kind=kind, classes=classes, weights=digest, spec=spec.model_dump()))


def write_metadata(directory: Path, metadata: DetectorMetadata) -> None:
    write_text(directory / METADATA_FILE, metadata.model_dump_json(indent=2))


def read_weights(directory: Path, metadata: DetectorMetadata) -> Tensors:
    path = directory / WEIGHTS_FILE
    if not path.is_file() or hash_file(path) != metadata.weights:
        raise TrackTransferError(f"{path} is missing, damaged or another detector's. Copy or train it again.")
    return load_file(path)
