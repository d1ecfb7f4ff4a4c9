"""`tt export --format onnx`."""

from collections.abc import Sequence
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from statistics import mode

from track_transfer.datasets.images import find_images, get_image_directory, read_image_size
from track_transfer.datasets.output_directory import replace_directory_contents
from track_transfer.detectors.onnx_export import MODEL_FILE, write_onnx
from track_transfer.errors import TrackTransferError
from track_transfer.pipeline.detectors import open_detector
from track_transfer.pipeline.image_list import read_image_list
from track_transfer.pipeline.ratings import warn_of_poor_ratings
from track_transfer.pipeline.run_inputs import reject_inputs_in_output
from track_transfer.pipeline.run_record import RECORD_FILE, RunRecord, read_run_record
from track_transfer.structures.sizes import Size, scale_to_long_side
from track_transfer.structures.summary import Summary
from track_transfer.utils.extras import require_extra
from track_transfer.utils.sampling import sample_evenly

DEFAULT_ASPECT = (4, 3)
MAX_SAMPLE_IMAGES = 64


@dataclass(frozen=True)
class OnnxSummary:
    """The graph's file, and the size to which it resizes a typical image."""

    path: Path
    size: Size


def export_detector(
    directory: Path, out: Path, aspect: Size | None, min_score: float, int8: bool, images: Path | None
) -> OnnxSummary:
    """`images` are typical of those that the graph will see. For a run, they default to its own."""
    if aspect and min(aspect) <= 0:
        raise TrackTransferError(f"aspect must be two positive numbers (width, height); got {aspect}.")
    require_extra("onnx", "ONNX export")
    if int8 and not find_spec("onnxruntime"):
        raise TrackTransferError("The int8 form is made with onnxruntime: pip install onnxruntime")
    sizes = _read_image_sizes(images) if images else {}
    if (directory / RECORD_FILE).is_file():
        record = read_run_record(directory)
        reject_inputs_in_output(out, list_input_paths(record))
        if (stage := record.stages.get("train")) and stage.summary:
            warn_of_poor_ratings(Summary.model_validate(stage.summary))
            stored = read_image_list(directory, record.image_root or record.images, record.mounts)
            sizes = sizes or {image.path: image.size for image in sample_evenly(stored, MAX_SAMPLE_IMAGES)}
    detector = open_detector(directory, "cpu")
    image_size = _select_image_size(list(sizes.values()), aspect, detector.image_side)
    with replace_directory_contents(out, last=[MODEL_FILE], command="export --format onnx") as staging:
        size = write_onnx(detector, staging, image_size, min_score, int8, list(sizes))
    return OnnxSummary(out / MODEL_FILE, size)


def list_input_paths(record: RunRecord) -> list[Path]:
    paths = [path for source in record.sources for path in (source.images, source.tags, source.boxes, source.videos)]
    return [path for path in (*paths, record.tracks, record.proposals) if path]


def _read_image_sizes(source: Path) -> dict[Path, Size]:
    paths = [get_image_directory(source) / name for name in sample_evenly(find_images(source), MAX_SAMPLE_IMAGES)]
    if not paths:
        raise TrackTransferError(f"{source}: holds no images")
    return {path: read_image_size(path) for path in paths}


def _select_image_size(sizes: Sequence[Size], aspect: Size | None, default_side: int) -> Size:
    """The commonest of `sizes`, in the shape `aspect` if that is given."""
    size = mode(sizes) if sizes else scale_to_long_side(DEFAULT_ASPECT, default_side)
    return scale_to_long_side(aspect or size, max(size))
