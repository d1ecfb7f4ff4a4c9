"""Training under `torchrun`. The first process runs the stages; the others only join its training loops."""

import os
from collections.abc import Callable, Sequence
from datetime import timedelta

import torch
import torch.distributed as dist
from torch import Tensor

from track_transfer.errors import TrackTransferError
from track_transfer.parallel.serialization import CPU, deserialize, serialize
from track_transfer.utils.devices import select_device

# The other ranks block while rank 0 computes features. If rank 0 fails, torchrun terminates them.
TIMEOUT = timedelta(days=30)


def get_rank() -> int:
    return dist.get_rank() if _is_distributed() else 0


def get_world_size() -> int:
    return dist.get_world_size() if _is_distributed() else 1


def run_on_rank[R](command: Callable[[], R], device: str | None) -> R:
    """The result of `command`, which only the first process runs, in every process."""
    if not dist.is_available() or not dist.is_torchelastic_launched():
        return command()
    local_device = _get_local_device(device)
    if not dist.is_initialized():
        dist.init_process_group("cpu:gloo,cuda:nccl" if local_device.type == "cuda" else "gloo", timeout=TIMEOUT)
    try:
        if get_rank() == 0:
            result = command()
            _broadcast(serialize((None, result)))
            return result
        while True:
            job, result = deserialize(_broadcast(None), device=local_device)
            if job is None:
                return result
            job()
    finally:
        dist.destroy_process_group()


def run_on_all_ranks(job: Callable[[], None]) -> None:
    """Run `job` on rank 0, and a copy of it on every other rank."""
    if get_world_size() > 1:
        _broadcast(serialize((job, None)))
    job()


def all_reduce_gradients(parameters: Sequence[Tensor]) -> None:
    """Sum the gradients over all ranks in one call. `grad` stays None for a parameter that no rank used."""
    if get_world_size() == 1:
        return
    used = torch.tensor([parameter.grad is not None for parameter in parameters]).to(parameters[0])
    flat = torch.cat(
        [
            used,
            *(
                (parameter * 0 if parameter.grad is None else parameter.grad).detach().flatten()
                for parameter in parameters
            ),
        ]
    )
    dist.all_reduce(flat)
    used, *sums = flat.split([len(parameters), *(parameter.numel() for parameter in parameters)])
    for parameter, total, process_count in zip(parameters, sums, used.tolist(), strict=True):
        parameter.grad = torch.empty_like(parameter).copy_(total.view(parameter.shape)) if process_count else None


def _get_local_device(name: str | None) -> torch.device:
    device = select_device(name)
    if device.type == "cpu":
        return device
    if device.index is not None:
        raise TrackTransferError("Under torchrun each process has its own GPU. Choose them with CUDA_VISIBLE_DEVICES.")
    device = select_device(f"cuda:{os.environ['LOCAL_RANK']}")
    torch.cuda.set_device(device)
    return device


def _is_distributed() -> bool:
    return dist.is_available() and dist.is_initialized() and dist.is_torchelastic_launched()


def _broadcast(message: bytes | None) -> bytes:
    objects = [message]
    try:
        dist.broadcast_object_list(objects, device=CPU)
    except RuntimeError as error:
        raise TrackTransferError("Another process of this training has stopped.") from error
    assert objects[0] is not None
    return objects[0]
