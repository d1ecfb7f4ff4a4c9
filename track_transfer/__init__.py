"""Boxes and a detector from tagged images and a few videos. Each `tt` command calls one function here."""

from importlib import import_module
from typing import TYPE_CHECKING

from track_transfer.errors import TrackTransferError

if TYPE_CHECKING:
    from track_transfer.config import Config
    from track_transfer.pipeline.batches import add_images
    from track_transfer.pipeline.cache_maintenance import cache
    from track_transfer.pipeline.demo import demo
    from track_transfer.pipeline.detect import detect
    from track_transfer.pipeline.detectors import load_detector, train
    from track_transfer.pipeline.distill import distill_detector
    from track_transfer.pipeline.evaluate import eval
    from track_transfer.pipeline.frame_export import frames
    from track_transfer.pipeline.labels import mine, run, track, transfer
    from track_transfer.pipeline.model_download import download_models
    from track_transfer.pipeline.outputs import export
    from track_transfer.pipeline.ratings import assess_quality
    from track_transfer.pipeline.run_status import get_run_status
    from track_transfer.pipeline.stages import open_stages
    from track_transfer.webapp.review_page import review
    from track_transfer.webapp.server import serve_review

__all__ = [
    "Config",
    "TrackTransferError",
    "add_images",
    "assess_quality",
    "cache",
    "demo",
    "detect",
    "distill_detector",
    "download_models",
    "eval",
    "export",
    "frames",
    "get_run_status",
    "load_detector",
    "mine",
    "open_stages",
    "review",
    "run",
    "serve_review",
    "track",
    "train",
    "transfer",
]

_MODULES = {
    "config": ["Config"],
    "pipeline.detectors": ["load_detector", "train"],
    "pipeline.frame_export": ["frames"],
    "pipeline.cache_maintenance": ["cache"],
    "pipeline.labels": ["mine", "run", "track", "transfer"],
    "pipeline.evaluate": ["eval"],
    "pipeline.outputs": ["export"],
    "pipeline.ratings": ["assess_quality"],
    "pipeline.batches": ["add_images"],
    "pipeline.model_download": ["download_models"],
    "pipeline.run_status": ["get_run_status"],
    "pipeline.stages": ["open_stages"],
    "pipeline.demo": ["demo"],
    "pipeline.detect": ["detect"],
    "pipeline.distill": ["distill_detector"],
    "webapp.review_page": ["review"],
    "webapp.server": ["serve_review"],
}


def __getattr__(name: str) -> object:
    # Importing torch takes seconds, which `tt --help` should not wait for.
    for module, names in _MODULES.items():
        if name in names:
            return getattr(import_module(f"{__name__}.{module}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
