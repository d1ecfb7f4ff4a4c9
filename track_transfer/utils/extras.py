"""Checks for optional dependencies, made before a command writes anything."""

from importlib.util import find_spec

from track_transfer.errors import TrackTransferError

EXTRA_PACKAGES = {"selectivesearch": ("selectivesearch",), "onnx": ("onnx", "onnxscript"), "ray": ("ray",)}


def require_extra(extra: str, feature: str) -> None:
    """Raise a one-line error if a package of `extra` is not installed. `feature` names what needs it."""
    packages = EXTRA_PACKAGES[extra]
    if not all(map(find_spec, packages)):
        constraint = ", which needs Python 3.14" if extra == "ray" else ""
        raise TrackTransferError(f"{feature} needs the extra `{extra}`{constraint}: pip install {' '.join(packages)}")
