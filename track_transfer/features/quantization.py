"""Dynamic int8 quantization of linear layers, for x86 processors without fast bfloat16."""

from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

ACTIVATION_MAX, ZERO_POINT = 127, 128
# AVX2 adds pairs of products in 16 bits, which 8-bit weights would overflow.
WEIGHT_MAX = 63


class Int8Linear(nn.Linear):
    """Has the parameters of the layer that it wraps, so a model's state dict is the same with and without it.

    Each token and each output channel has its own scale. With one scale per tensor, the few very large activations of
    a transformer would round all others to zero.
    """

    def forward(self, inputs: Tensor) -> Tensor:
        rows = inputs.flatten(0, -2)
        scales = _compute_scales(rows, ACTIVATION_MAX)
        # The conversion truncates, so adding a half rounds.
        quantized = torch.addcmul(torch.tensor(ZERO_POINT + 0.5), rows, 1 / scales).to(torch.uint8)
        products = torch.ops.onednn.qlinear_pointwise(
            quantized, 1.0, ZERO_POINT, *self._packed_weight, None, 1.0, 0, torch.float32, "none", [], ""
        )
        outputs = (
            products.mul_(scales) if self.bias is None else torch.addcmul(self.bias, products, scales, out=products)
        )
        return outputs.unflatten(0, inputs.shape[:-1])

    @cached_property
    def _packed_weight(self) -> tuple[Tensor, Tensor, Tensor]:
        """In oneDNN's layout, with its scales and zero points."""
        scales = _compute_scales(self.weight.detach(), WEIGHT_MAX)
        packed = torch.ops.onednn.qlinear_prepack((self.weight.detach() / scales).round().to(torch.int8), None)
        return packed, scales[:, 0], torch.zeros(len(scales), dtype=torch.long)

    def __getstate__(self) -> dict[str, Any]:
        # oneDNN's tensors can be neither copied nor pickled.
        return {name: value for name, value in super().__getstate__().items() if name != "_packed_weight"}


def set_int8(model: nn.Module, enabled: bool) -> None:
    """Switch the linear layers of a frozen float32 CPU model to int8 products, or back."""
    source, target = (nn.Linear, Int8Linear) if enabled else (Int8Linear, nn.Linear)
    for parent in list(model.modules()):
        for name, child in parent.named_children():
            if type(child) is source:
                layer = target(child.in_features, child.out_features, device="meta")
                layer.weight, layer.bias = child.weight, child.bias
                setattr(parent, name, layer)


def _compute_scales(rows: Tensor, limit: int) -> Tensor:
    """N x C -> N x 1."""
    return torch.maximum(rows.amax(1, keepdim=True), -rows.amin(1, keepdim=True)).clamp_(min=1e-12) / limit
