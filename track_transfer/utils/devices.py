"""Where, and in which precision, the heavy arithmetic runs."""

import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import lru_cache
from threading import Event, Lock

import cv2
import joblib
import torch
from threadpoolctl import ThreadpoolController

from track_transfer.errors import TrackTransferError

_GPU_LOCK = Lock()
_MPS_SELECTED = Event()


def select_device(name: str | None = None) -> torch.device:
    """The named device, or the best one present. Apple's `mps` has not been run, so it is used only by name."""
    if name is None:
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    present = ["cpu", *(f"cuda:{index}" for index in range(torch.cuda.device_count()))]
    present += ["mps"] if torch.backends.mps.is_available() else []
    if ("cuda:0" if name == "cuda" else name) not in present:
        raise TrackTransferError(f"There is no device '{name}' here. Present: {', '.join(present)}.")
    if name == "mps":
        _MPS_SELECTED.set()
    return torch.device(name)


def is_device_thread_safe() -> bool:
    """False once `mps` is selected: torch crashes if two threads submit work to it (pytorch/pytorch#197805)."""
    return not _MPS_SELECTED.is_set()


def select_compute_dtype(device: torch.device) -> torch.dtype:
    """bfloat16 where the hardware multiplies it faster than float32."""
    if device.type == "cuda":
        native = torch.cuda.is_bf16_supported(including_emulation=False)
    elif device.type == "mps":
        native = False  # Its speed in bfloat16 depends on the chip, and has not been measured.
    else:
        # Without AMX, Intel's bfloat16 instructions are slower than its float32 ones. Only AMD has SSE4a.
        capabilities = torch.cpu.get_capabilities()
        native = bool(capabilities.get("avx512_bf16") and (capabilities.get("amx_bf16") or capabilities.get("sse4a")))
    return torch.bfloat16 if native else torch.float32


def select_inference_dtype(device: torch.device) -> torch.dtype:
    """For the products of a frozen transformer: int8 on an x86 processor without fast bfloat16."""
    dtype = select_compute_dtype(device)
    has_int8 = (
        device.type == "cpu" and torch.cpu.get_capabilities().get("avx2") and torch.backends.mkldnn.is_available()
    )
    return torch.int8 if dtype == torch.float32 and has_int8 else dtype


def mixed_precision(device: torch.device) -> torch.autocast:
    return torch.autocast(device.type, torch.bfloat16, enabled=select_compute_dtype(device) == torch.bfloat16)


def lock_gpu(device: torch.device) -> AbstractContextManager[object]:
    """Threads take turns at a GPU for large jobs, so that its memory need not hold one for every core."""
    return nullcontext() if device.type == "cpu" else _GPU_LOCK


def get_block_size(device: torch.device, on_cpu: int) -> int:
    """How many float32 values a search holds at once. A GPU takes far more, as long as every thread's block fits."""
    if device.type == "cpu":
        return on_cpu
    if device.type == "mps":
        free = torch.mps.recommended_max_memory() - torch.mps.driver_allocated_memory()
    else:
        free, _ = torch.cuda.mem_get_info(device)
    return max(on_cpu, min(2**28, free // (16 * joblib.cpu_count())))


@contextmanager
def limit_library_threads() -> Iterator[None]:
    """One task a core beats splitting each operation, and its sums do not depend on the number of cores."""
    torch_threads, opencv_threads = torch.get_num_threads(), cv2.getNumThreads()
    torch.set_num_threads(1)
    cv2.setNumThreads(1)
    try:
        with _find_thread_pools(len(sys.modules)).limit(limits=1, user_api="blas"):
            yield
    finally:
        torch.set_num_threads(torch_threads)
        cv2.setNumThreads(opencv_threads)


@lru_cache(maxsize=1)
def _find_thread_pools(module_count: int) -> ThreadpoolController:
    """The search inspects every loaded library, so it is repeated only after an import, which may have added one."""
    return ThreadpoolController()
