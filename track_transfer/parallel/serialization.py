"""Serialization of functions and results between the processes of one job. The format is never persisted."""

import io
import pickle
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import cloudpickle
import torch
from safetensors.torch import load
from torch import Tensor

from track_transfer.utils.cache import serialize_tensors

CPU = torch.device("cpu")


class WorkerState(ABC):
    """Holds weights. It is sent to a process once, however many tasks and results refer to it."""

    @abstractmethod
    def move_to(self, device: torch.device) -> None: ...


def serialize(value: object, worker_states: list[WorkerState] | None = None) -> bytes:
    """With a list of `worker_states`, those within `value` are left out, and are added to the list if it lacks them."""

    class Pickler(cloudpickle.Pickler):
        def persistent_id(self, obj: object) -> object:
            if type(obj) is Tensor:  # torch would pickle a view's entire storage.
                return "tensor", serialize_tensors({"": obj.detach()}), not obj.is_cpu
            if isinstance(obj, torch.device) and obj.type != "cpu":
                return ("device",)
            if obj is torch.classes:  # cloudpickle takes any `.classes` in a function for this, and fails on it.
                return ("none",)
            if worker_states is None or not isinstance(obj, WorkerState):
                return None
            if not any(obj is state for state in worker_states):
                worker_states.append(obj)
            return "state", [obj is state for state in worker_states].index(True)

    Pickler(buffer := io.BytesIO()).dump(value)
    return buffer.getvalue()


def deserialize(serialized: bytes, worker_states: Sequence[WorkerState] = (), device: torch.device = CPU) -> Any:
    """Tensors that were on the sender's GPU are loaded onto `device`."""

    class Unpickler(pickle.Unpickler):
        def persistent_load(self, reference: tuple[Any, ...]) -> object:
            match reference:
                case "tensor", content, on_gpu:
                    return load(content)[""].to(device if on_gpu else CPU)
                case "state", index:
                    return worker_states[index]
                case ("device",):
                    return device
            return None

    return Unpickler(io.BytesIO(serialized)).load()
