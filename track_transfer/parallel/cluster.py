"""The parallel map's tasks on a Ray cluster, whose machines see the inputs and the cache at the same paths."""

import logging
import os
import socket
import uuid
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from logging.handlers import BufferingHandler
from typing import Any
from urllib.parse import urlsplit

import torch

from track_transfer.errors import TrackTransferError
from track_transfer.parallel.serialization import CPU, WorkerState, deserialize, serialize
from track_transfer.utils.devices import limit_library_threads
from track_transfer.utils.extras import require_extra

logger = logging.getLogger(__name__)


MAX_BATCH_SIZE = 32
TASKS_PER_CORE = 16
QUEUED_PER_CORE = 4
# Decoding leaves a GPU idle, so several workers share one. Each needs its own CUDA context there.
WORKERS_PER_GPU = 8
# Ray assigns a GPU to each task through CUDA_VISIBLE_DEVICES, but CUDA reads that only once in a process, so a reused
# worker would keep its first GPU. With this variable Ray leaves all GPUs visible, and each task selects its own.
GPU_RUNTIME_ENV = {"env_vars": {"RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES": "1"}}

_current_cluster: ContextVar[Cluster | None] = ContextVar("cluster", default=None)
# In a worker: the deserialized function and states of its latest task, by map ID and device.
_worker_cache: dict[tuple[str, torch.device], tuple[Callable[[Any], Any], list[WorkerState]]] = {}


@dataclass(frozen=True)
class Cluster:
    cores: int
    gpus_per_task: float

    def get_batch_size(self, item_count: int) -> int:
        return max(1, min(MAX_BATCH_SIZE, item_count // (TASKS_PER_CORE * self.cores)))

    def map[T, R](self, function: Callable[[T], R], tasks: Sequence[T]) -> Iterator[R]:
        """Results in order. Ray repeats the tasks of a worker or machine that dies."""
        import ray

        worker_states: list[WorkerState] = []
        serialized_function, serialized_tasks = (
            serialize(function, worker_states),
            [serialize(task, worker_states) for task in tasks],
        )
        # In a list, so that Ray passes the reference unresolved, and a worker fetches it for its first task only.
        map_id, shared_references = uuid.uuid4().hex, [ray.put((serialized_function, serialize(worker_states)))]
        gpu_options = {"num_gpus": self.gpus_per_task, "runtime_env": GPU_RUNTIME_ENV} if self.gpus_per_task else {}
        remote_task = ray.remote(_run_task).options(num_cpus=1, **gpu_options)
        queued = deque[Any]()
        try:
            for task_count, task in enumerate(serialized_tasks, 1):
                queued.append(remote_task.remote(map_id, shared_references, task))
                while len(queued) > (QUEUED_PER_CORE * self.cores if task_count < len(tasks) else 0):
                    result, warnings = ray.get(queued.popleft())
                    for logger_name, message in warnings:
                        logging.getLogger(logger_name).warning("%s", message)
                    yield deserialize(result, worker_states)
        except ray.exceptions.RayTaskError as error:
            raise error.cause from error
        except ray.exceptions.RayError as error:
            raise TrackTransferError(
                f"The cluster failed. Repeat the command; finished work is kept.\n{error}"
            ) from error
        finally:
            for reference in queued:
                ray.cancel(reference)


def get_current_cluster() -> Cluster | None:
    return _current_cluster.get()


@contextmanager
def connect_cluster(address: str | None, device: str | None) -> Iterator[None]:
    """Within, parallel maps run on the cluster at `address`, if there is one, and on its GPUs unless told `cpu`."""
    if address is None:
        yield
        return
    require_extra("ray", "--cluster")
    import ray

    was_connected = ray.is_initialized()
    try:
        if not was_connected:
            _check_reachable(address)
            ray.init(address, logging_level=logging.ERROR, log_to_driver=False)
    except (OSError, ValueError) as error:
        raise TrackTransferError(f"Cannot reach a Ray cluster at {address}: {error}") from error
    resources = ray.cluster_resources()
    cores, gpus = max(1, int(resources.get("CPU", 0))), 0 if device == "cpu" else int(resources.get("GPU", 0))
    logger.info("Working on a cluster of %d cores and %d GPUs.", cores, gpus)
    token = _current_cluster.set(
        Cluster(min(cores, WORKERS_PER_GPU * gpus or cores), 1 / WORKERS_PER_GPU if gpus else 0)
    )
    try:
        yield
    finally:
        _current_cluster.reset(token)
        if not was_connected:
            ray.shutdown()


def _check_reachable(address: str) -> None:
    """Fail fast: Ray retries an unreachable address for minutes. An address without a port is left to Ray."""
    url = urlsplit(address if "://" in address else f"//{address}")
    if url.port:
        socket.create_connection((url.hostname, url.port), timeout=10).close()


def _select_assigned_device() -> torch.device:
    """The GPU that Ray assigned to the current task, made the current CUDA device; or the CPU if there is none."""
    import ray

    if not (gpu_ids := ray.get_gpu_ids()):
        return CPU
    # If the node was started with CUDA_VISIBLE_DEVICES, Ray reports entries of that list, and torch indexes it.
    visible_ids = os.environ.get("CUDA_VISIBLE_DEVICES")
    device = torch.device("cuda", visible_ids.split(",").index(str(gpu_ids[0])) if visible_ids else int(gpu_ids[0]))
    torch.cuda.set_device(device)
    return device


def _run_task(map_id: str, shared_references: list[Any], task: bytes) -> tuple[bytes, list[tuple[str, str]]]:
    """Run one task in a worker. Returns its serialized result and each warning's logger name and message."""
    import ray

    device = _select_assigned_device()
    if (map_id, device) not in _worker_cache:
        _worker_cache.clear()
        serialized_function, serialized_states = ray.get(shared_references[0])
        worker_states = deserialize(serialized_states, device=device)
        for worker_state in worker_states:
            worker_state.move_to(device)
        _worker_cache[map_id, device] = deserialize(serialized_function, worker_states, device), worker_states
    function, worker_states = _worker_cache[map_id, device]
    package_logger, handler = logging.getLogger("track_transfer"), BufferingHandler(capacity=2**31)
    package_logger.addHandler(handler)
    try:
        with limit_library_threads():
            result = function(deserialize(task, worker_states, device))
    finally:
        package_logger.removeHandler(handler)
        torch.cuda.empty_cache()  # Other workers, and training, share the GPU.
    return serialize(result, worker_states), [(record.name, record.getMessage()) for record in handler.buffer]
