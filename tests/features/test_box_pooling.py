import copy

import pytest
import torch
from torch import nn

from track_transfer.features.box_pooling import pool_with_surround
from track_transfer.features.quantization import Int8Linear, set_int8
from track_transfer.utils.devices import select_inference_dtype


def test_pooled_means_equal_slices_of_the_map():
    values = torch.randn(12, 16, 3, generator=torch.Generator().manual_seed(0))
    inside, surround = pool_with_surround(values, torch.tensor([[4 / 16, 2 / 12, 12 / 16, 6 / 12], [0, 0, 1, 1]]))
    inner, outer = values[2:6, 4:12].sum((0, 1)), values[1:7, 2:14].sum((0, 1))
    torch.testing.assert_close(inside, torch.stack([inner / 32, values.mean((0, 1))]), atol=1e-5, rtol=0)
    torch.testing.assert_close(surround, torch.stack([(outer - inner) / 40, values.mean((0, 1))]), atol=1e-4, rtol=0)


def test_empty_box_takes_the_value_of_its_cell():
    values = torch.arange(16.0).reshape(4, 4, 1)
    assert pool_with_surround(values, torch.tensor([[0.6, 0.4, 0.6, 0.4]]))[0].item() == pytest.approx(6, abs=1e-3)


@pytest.mark.skipif(not torch.cpu.get_capabilities().get("avx2"), reason="needs an x86 processor")
def test_int8_layers_match_float_layers_despite_an_outlier_token():
    torch.manual_seed(0)
    model, inputs = nn.Sequential(nn.Linear(64, 32)).requires_grad_(False), torch.randn(2, 5, 64)
    inputs[0, 0] *= 1000
    expected, names = model(inputs), list(model.state_dict())
    set_int8(model, True)
    for quantized in model, copy.deepcopy(model):
        assert isinstance(quantized[0], Int8Linear)
        assert ((quantized(inputs) - expected).norm(dim=2) / expected.norm(dim=2)).max() < 0.03
    assert list(model.state_dict()) == names
    set_int8(model, False)
    assert model(inputs).equal(expected)


@pytest.mark.parametrize(
    ("capabilities", "expected"),
    [
        (["avx2"], torch.int8),
        (["avx2", "avx512_bf16"], torch.int8),
        (["avx2", "avx512_bf16", "amx_bf16"], torch.bfloat16),
        (["avx2", "avx512_bf16", "sse4a"], torch.bfloat16),
        (["neon"], torch.float32),
    ],
)
def test_inference_dtype_follows_the_processor(monkeypatch, capabilities, expected):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: dict.fromkeys(capabilities, True))
    monkeypatch.setattr(torch.backends.mkldnn, "is_available", lambda: True)
    assert select_inference_dtype(torch.device("cpu")) == expected
