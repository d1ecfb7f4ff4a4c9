"""A detector as one ONNX graph, from the pixels of an image of any size to final boxes."""

import json
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import torch

from track_transfer.datasets.images import read_image, resize_image
from track_transfer.detectors.detector import Detector, OnnxCore, OnnxExportable
from track_transfer.detectors.onnx_quantization import quantize_convolutions, quantize_products
from track_transfer.errors import TrackTransferError
from track_transfer.structures.boxes import Size

if TYPE_CHECKING:
    from onnx import ModelProto

MODEL_FILE, METADATA_FILE = "detector.onnx", "detector.json"
OPSET = 18  # The first with antialiased resizing.
CORE_INPUT, CORE_OUTPUTS = "resized_image", ["box_fractions", "scores", "classes"]

# The nodes around the core, in ONNX's text format. Resizing the uint8 image is several times faster than resizing the
# float tensor that torch's operator would need. `io_size` is the core's height and width.
FIXED_SIZE_NODES = "io_size = Constant <value_ints = [{height}, {width}]> ()"
VARIABLE_SIZE_NODES = """
    io_sides = Cast <to = 11> (io_shape)
    io_long_side = ReduceMax (io_sides)
    io_long_steps = Constant <value = double {{{long_steps}}}> ()
    io_scaled = Mul (io_sides, io_long_steps)
    io_exact_steps = Div (io_scaled, io_long_side)
    io_rounded_steps = Round (io_exact_steps)
    io_steps = Cast <to = 7> (io_rounded_steps)
    io_positive_steps = Max (io_steps, io_one)
    io_multiple = Constant <value_int = {multiple}> ()
    io_size = Mul (io_positive_steps, io_multiple)
"""
WRAPPER_GRAPH = """
detector (uint8[height, width, 3] image) => (float[N, 4] boxes, float[N] scores, int64[N] classes) {{
    io_zero = Constant <value_ints = [0]> ()
    io_one = Constant <value_ints = [1]> ()
    io_three = Constant <value_ints = [3]> ()
    io_shape = Shape <end = 2> (image)
    {size_nodes}
    io_batch = Unsqueeze (image, io_zero)
    io_batch_shape = Concat <axis = 0> (io_one, io_size, io_three)
    io_resized = Resize <mode = "linear", antialias = 1> (io_batch, "", "", io_batch_shape)
    resized_image = Squeeze (io_resized, io_zero)
    io_corner_axes = Constant <value_ints = [1, 0, 1, 0]> ()
    io_corner_sides = Gather (io_shape, io_corner_axes)
    io_corner_scales = Cast <to = 1> (io_corner_sides)
    boxes = Mul (box_fractions, io_corner_scales)
}}
"""


def write_onnx(
    detector: Detector,
    directory: Path,
    image_size: Size,
    min_score: float,
    int8: bool = False,
    calibration_paths: Sequence[Path] = (),
) -> Size:
    """Write the graph and its description. Returns the size to which it resizes images of `image_size`.

    `detector` is moved to the CPU and float32. With `int8`, a convolutional one is calibrated on `calibration_paths`.
    """
    import onnx

    if not isinstance(detector, OnnxExportable):
        raise TrackTransferError(
            "This detector has no dense head: it scores region proposals, which an ONNX graph cannot make. "
            "Train one with --set detector.dense=true, or apply this one with `tt detect`."
        )
    core = detector.build_onnx_core(image_size, min_score)
    if int8 and core.is_convolutional and not calibration_paths:
        raise TrackTransferError("This detector's int8 form is calibrated on typical images. Give them with --images.")
    model = _export_core(core)
    if int8 and core.is_convolutional:
        images = (resize_image(read_image(path, max(core.size)).pixels, core.size) for path in calibration_paths)
        model = quantize_convolutions(model, ({CORE_INPUT: pixels} for pixels in images))
    elif int8:
        model = quantize_products(model)
    _add_resizing(model, core)
    description = {
        "class_names": detector.classes,
        "width": core.size[0],
        "height": core.size[1],
        "keeps_aspect_ratio": core.side_multiple is not None,
        "precision": "int8" if int8 else "float32",
        "min_score": min_score,
        "score_thresholds": detector.score_thresholds,
        "image": "uint8 H x W x 3, of any size: upright RGB from 0 to 255, without padding",
        "boxes": "float32 N x 4: x1, y1, x2, y2 in pixels of the input, after non-maximum suppression",
        "scores": "float32 N: from min_score to 1, the best first",
        "classes": "int64 N: indices into class_names",
    }
    onnx.helper.set_model_props(model, {key: json.dumps(value) for key, value in description.items()})
    (directory / MODEL_FILE).write_bytes(model.SerializeToString())
    (directory / METADATA_FILE).write_text(json.dumps(description, indent=2), encoding="utf-8")
    return core.size


def _export_core(core: OnnxCore) -> ModelProto:
    from onnxscript.optimizer import optimize_ir

    (width, height), variable_sides = core.size, None
    if multiple := core.side_multiple:
        # The tracer would take a side of one cell, or two equal sides, for a rule.
        width, height = 3 * multiple, 2 * multiple
        variable_sides = [{0: multiple * torch.export.Dim("rows"), 1: multiple * torch.export.Dim("columns")}]
    with warnings.catch_warnings(action="ignore", category=FutureWarning):  # From torchvision, about torch.
        program = torch.onnx.export(
            core.module,
            (torch.zeros(height, width, 3, dtype=torch.uint8),),
            input_names=[CORE_INPUT],
            output_names=CORE_OUTPUTS,
            dynamic_shapes=variable_sides,
            opset_version=OPSET,
            dynamo=True,
            optimize=False,
            verbose=False,
        )
    assert program is not None
    # Folding a resized position embedding would use ONNX's reference code, whose antialiasing differs from torch's.
    optimize_ir(program.model, should_fold=lambda node: False if node.op_type == "Resize" else None)
    # The exporter notes the source line of every node, with its path on this machine.
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()
    return program.model_proto


def _add_resizing(model: ModelProto, core: OnnxCore) -> None:
    """In place: the input becomes an image of any size, and the boxes are scaled to its pixels."""
    from onnx.parser import parse_graph

    size_nodes = FIXED_SIZE_NODES.format(width=core.size[0], height=core.size[1])
    if multiple := core.side_multiple:
        size_nodes = VARIABLE_SIZE_NODES.format(long_steps=max(core.size) / multiple, multiple=multiple)
    wrapper, graph = parse_graph(WRAPPER_GRAPH.format(size_nodes=size_nodes)), model.graph
    graph.value_info.extend(graph.input)
    for part, replacement in (
        (graph.node, [*wrapper.node[:-1], *graph.node, wrapper.node[-1]]),
        (graph.input, wrapper.input),
        (graph.output, wrapper.output),
    ):
        del part[:]
        part.extend(replacement)
