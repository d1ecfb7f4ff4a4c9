from threading import Event, get_ident

import pytest
import torch

from track_transfer import TrackTransferError
from track_transfer.parallel import parallel_map
from track_transfer.parallel.serialization import deserialize, serialize
from track_transfer.search.window_index import is_faiss_usable
from track_transfer.utils import devices

MPS = torch.device("mps")


@pytest.fixture
def mock_mps(monkeypatch):
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    monkeypatch.setattr(torch.mps, "recommended_max_memory", lambda: 2**33)
    monkeypatch.setattr(torch.mps, "driver_allocated_memory", lambda: 2**33)
    monkeypatch.setattr(devices, "_MPS_SELECTED", Event())


def test_absent_mps_raises_error(monkeypatch):
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: False)
    with pytest.raises(TrackTransferError, match="no device 'mps'"):
        devices.select_device("mps")


def test_mps_is_selected_only_by_name_and_gets_one_thread(mock_mps, monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    monkeypatch.setattr(torch, "set_num_threads", lambda _: None)
    assert devices.select_device() != MPS
    assert get_ident() not in parallel_map(lambda _: get_ident(), range(4), "Work")
    assert devices.select_device("mps") == MPS
    assert set(parallel_map(lambda _: get_ident(), range(4), "Work")) == {get_ident()}


def test_mps_needs_no_cuda_call_and_ignores_processor_capabilities(mock_mps, monkeypatch):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx2": True, "avx512_bf16": True, "amx_bf16": True})
    assert devices.select_inference_dtype(MPS) == torch.float32
    with devices.mixed_precision(MPS):
        assert not torch.is_autocast_enabled("mps")
    assert devices.get_block_size(MPS, 7) == 7
    assert not is_faiss_usable(MPS)
    assert deserialize(serialize(MPS)) == torch.device("cpu")
