"""The int8 forms of an ONNX graph, made with onnxruntime's tools."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from types import SimpleNamespace
from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    from onnx import ModelProto

# Of onnxruntime's MatMulNBits: the level at which it rounds the activations to int8 too.
INT8_ACCURACY_LEVEL = 4
BLOCK_SIZE = 128


def quantize_products(model: ModelProto) -> ModelProto:
    """For transformers. Each block of values has its own scale, since a few activations are far above the rest."""
    with _protect_root_logger():
        from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

        quantizer = MatMulNBitsQuantizer(
            model, bits=8, block_size=BLOCK_SIZE, is_symmetric=True, accuracy_level=INT8_ACCURACY_LEVEL
        )
        quantizer.process()
    return quantizer.model.model


def quantize_convolutions(model: ModelProto, inputs: Iterator[dict[str, np.ndarray]]) -> ModelProto:
    """In the standard QDQ form, with the activations' ranges measured on `inputs`. The output layers stay in float."""
    import onnx

    with _protect_root_logger(), TemporaryDirectory() as directory:
        from onnxruntime.quantization import QuantType, quantize_static

        quantize_static(
            model,
            path := Path(directory, "int8.onnx"),
            SimpleNamespace(get_next=lambda: next(inputs, None)),
            op_types_to_quantize=["Conv", "Relu"],
            nodes_to_exclude=_find_output_convolutions(model),
            activation_type=QuantType.QUInt8,
            per_channel=True,
            reduce_range=True,  # AVX2 adds pairs of products in 16 bits, which 8-bit weights would overflow.
        )
        return onnx.load(path)


def _find_output_convolutions(model: ModelProto) -> list[str]:
    """The names of the convolutions whose result reaches no other."""
    names, upstream_values = [], set[str]()
    for node in reversed(model.graph.node):
        is_upstream = not upstream_values.isdisjoint(node.output)
        if node.op_type == "Conv" and not is_upstream:
            names.append(node.name)
        if node.op_type == "Conv" or is_upstream:
            upstream_values.update(node.input)
    return names


@contextmanager
def _protect_root_logger() -> Iterator[None]:
    """The tools call `logging.basicConfig`, which would make the program print every log line twice from then on."""
    logging.root.addHandler(handler := logging.NullHandler())
    try:
        yield
    finally:
        logging.root.removeHandler(handler)
