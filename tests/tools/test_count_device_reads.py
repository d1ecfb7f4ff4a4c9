from importlib import import_module
from pathlib import Path

import pytest
import torch


@pytest.fixture
def tool(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "tools")
    return import_module("count_device_reads")


def test_reads_are_counted_except_on_host_copies(tool):
    values = torch.arange(4.0)
    counts = tool.count_device_reads(lambda: (values[values > 1].tolist(), values[0].item(), values.cpu().nonzero()))
    assert counts == {"mask as index": 1, "tolist": 1, "_local_scalar_dense": 1, "cpu": 1}


def test_training_read_count_is_independent_of_batch_size(tool):
    assert tool.count_training_reads(2) == tool.count_training_reads(4)
