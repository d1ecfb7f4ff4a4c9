"""Count the operations that would make the CPU wait for a GPU, in a training step's losses and in detection.

python tools/count_device_reads.py

It runs on a CPU. Every tensor counts as a device tensor unless it derives from the result of `.cpu()`. Copies to the
device are not counted.
"""

from collections import Counter
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.weak import WeakIdKeyDictionary

from track_transfer.detectors.mist import MistHead
from track_transfer.detectors.network import DenseNetwork
from track_transfer.detectors.nms import apply_nms
from track_transfer.detectors.targets import TrainingTarget
from track_transfer.settings import MistSettings
from track_transfer.structures.boxes import Detections
from track_transfer.structures.image_labels import ABSENT, PRESENT

CHANNELS, CLASS_COUNT, GRID = 32, 10, (32, 24)
# The values or the output shapes of these operators must reach the host.
READ_OPERATORS = {
    "_local_scalar_dense",
    "is_nonzero",
    "equal",
    "nonzero",
    "masked_select",
    "bincount",
    "_unique2",
    "nms",
}
INDEX_OPERATORS = {"index", "index_put", "index_put_"}


def count_device_reads(call: Callable[[], object]) -> Counter[str]:
    counts, host_tensors = Counter[str](), WeakIdKeyDictionary()

    def list_tensors(values: object) -> list[Tensor]:
        return [value for value in tree_leaves(values) if isinstance(value, Tensor)]

    class OperatorCounter(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            result, inputs, name = operator(*args, **kwargs or {}), list_tensors(args), operator.overloadpacket.__name__
            if inputs and all(tensor in host_tensors for tensor in inputs):
                host_tensors.update(dict.fromkeys(list_tensors(result)))
            elif name in READ_OPERATORS:
                counts[name] += 1
            elif name in INDEX_OPERATORS and any(index.dtype == torch.bool for index in list_tensors(args[1])):
                counts["mask as index"] += 1
            return result

    class CopyCounter(TorchFunctionMode):
        """On a CPU these methods dispatch no operator."""

        def __torch_function__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            if function in (Tensor.cpu, Tensor.tolist) and args[0] not in host_tensors:
                counts[function.__name__] += 1
                if isinstance(result, Tensor):
                    host_tensors[result := result.clone()] = None
            return result

    with CopyCounter(), OperatorCounter():
        call()
    return counts


def build_network() -> DenseNetwork:
    torch.manual_seed(0)
    return DenseNetwork(
        CHANNELS, CLASS_COUNT, CHANNELS, partial(MistHead, class_count=CLASS_COUNT, spec=MistSettings())
    )


def generate_target() -> TrainingTarget:
    """Up to 7 labels and 3 ignore regions of 3 tagged classes."""
    classes = torch.randperm(CLASS_COUNT)[:3]

    def generate_detections(max_count: int) -> Detections:
        count = int(torch.randint(max_count + 1, ()))
        corners = torch.rand(count, 2, 2).sort(1).values.flatten(1)
        return Detections(corners, classes[torch.randint(3, (count,))], torch.rand(count))

    tags = torch.full((CLASS_COUNT,), ABSENT).index_fill(0, classes, PRESENT)
    return TrainingTarget(tags, generate_detections(7), generate_detections(3)).to_grid(GRID, torch.device("cpu"))


def count_training_reads(batch_size: int) -> Counter[str]:
    network, targets = build_network(), [generate_target() for _ in range(batch_size)]

    def backpropagate_losses() -> None:
        maps = network.compute_feature_maps(torch.randn(batch_size, *GRID[::-1], CHANNELS))
        sum(network.compute_losses(maps, targets, [GRID] * batch_size, True, MistSettings()).values()).backward()

    return count_device_reads(backpropagate_losses)


@torch.no_grad()
def count_detection_reads() -> Counter[str]:
    network = build_network().eval()

    def detect_objects() -> None:
        scores, boxes = network(torch.randn(*GRID[::-1], CHANNELS))
        apply_nms(scores.cpu(), boxes.cpu(), 0.5, 0.01, merge=False)

    return count_device_reads(detect_objects)


if __name__ == "__main__":
    for title, counts in ("Losses of 16 images", count_training_reads(16)), ("Detection", count_detection_reads()):
        print(f"{title}: {counts.total()} reads", dict(counts))
