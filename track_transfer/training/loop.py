"""The one training loop."""

import logging
import math
import time
from collections import deque
from collections.abc import Callable, Sequence

import torch
from torch import nn
from torch.optim import Optimizer

from track_transfer.errors import TrackTransferError
from track_transfer.parallel.distributed import all_reduce_gradients, get_rank, get_world_size, run_on_all_ranks
from track_transfer.settings import TrainingSettings
from track_transfer.structures.losses import Losses
from track_transfer.training.optimizers import ParameterGroup, build_optimizers
from track_transfer.utils.cache import CacheEntry, Tensors
from track_transfer.utils.devices import mixed_precision
from track_transfer.utils.progress import show_progress
from track_transfer.utils.sampling import derive_seed

logger = logging.getLogger(__name__)

CHECKPOINT_SECONDS = 30.0
# Log lines show the mean loss of this many batches.
LOGGED_LOSS_COUNT = 20


def train_model(
    model: nn.Module,
    losses: Callable[[int], Losses],
    settings: TrainingSettings,
    checkpoint: CacheEntry,
    seed: object,
    description: str,
    groups: Sequence[ParameterGroup] = (),
) -> None:
    """Minimise the sum of `losses(size)`, which draws its own batch of that size and returns float32 losses by name.

    Torch's random state is set from `seed`, the step and the pass. So a run that resumes from `checkpoint` matches an
    unbroken one, and processes that share a step's passes match one that takes them all. `groups` lists the submodules
    that are optimized differently from the rest.
    """
    stored = checkpoint.read()

    def loop() -> None:
        parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
        device, optimizers = parameters[0].device, build_optimizers(model, settings, groups)
        steps = range(_restore_checkpoint(model, optimizers, stored), settings.steps)
        saved_at, parts = time.monotonic(), get_world_size()
        recent_losses = deque[torch.Tensor](maxlen=LOGGED_LOSS_COUNT)

        def compute_losses(size: int) -> Losses:
            named = losses(size)
            recent_losses.append(torch.stack(list(named.values())).sum().detach())
            return named

        def format_loss() -> str:
            return f"loss {torch.stack(list(recent_losses)).mean():.3f}" if recent_losses else ""

        model.train()
        with torch.random.fork_rng(devices=[device] if device.type == "cuda" else []):
            for step in show_progress(steps, description, len(steps), format_loss) if get_rank() == 0 else steps:
                while not _accumulate_gradients(model, compute_losses, settings, parts, seed, step):
                    parts *= 2
                all_reduce_gradients(parameters)
                _require_finite({"gradient": nn.utils.clip_grad_norm_(parameters, settings.clip_norm)}, step)
                for optimizer in optimizers:
                    for group in optimizer.param_groups:
                        group["lr"] = group["peak_rate"] * compute_lr_factor(step, settings)
                    optimizer.step()
                if get_rank() == 0 and (step + 1 == settings.steps or time.monotonic() - saved_at > CHECKPOINT_SECONDS):
                    checkpoint.write(_serialize_checkpoint(model, optimizers, step + 1))
                    saved_at = time.monotonic()
        model.eval()

    run_on_all_ranks(loop)


def _accumulate_gradients(
    model: nn.Module, losses: Callable[[int], Losses], settings: TrainingSettings, parts: int, seed: object, step: int
) -> bool:
    """This process's share of a step, with each batch cut in `parts`. Returns whether they fitted the GPU's memory."""
    passes, size = settings.accumulation * parts, math.ceil(settings.batch_size / parts)
    model.zero_grad()
    try:
        for number in range(get_rank(), passes, get_world_size()):
            torch.manual_seed(derive_seed(seed, step, number))
            with mixed_precision(next(model.parameters()).device):
                named = losses(size)
            (torch.stack(list(named.values())).sum() / passes).backward()
            _require_finite(named, step)
    except torch.OutOfMemoryError as error:
        if size == 1:
            raise TrackTransferError("One image does not fit the GPU's memory. Lower features.long_side.") from error
        return False
    if step % 100 == 0:
        logger.debug("Step %d: %s", step, {name: round(value.item(), 3) for name, value in named.items()})
    return True


def compute_lr_factor(step: int, settings: TrainingSettings) -> float:
    progress = step / settings.steps
    warm_up = min(1.0, (step + 1) / max(1.0, settings.warm_up * settings.steps))
    if settings.optimiser == "sgd":
        return warm_up * 0.1 ** sum(progress >= milestone for milestone in settings.milestones)
    return warm_up * (1 + math.cos(math.pi * progress)) / 2


def _require_finite(values: Losses, step: int) -> None:
    if not torch.stack(list(values.values())).isfinite().all():
        broken = ", ".join(name for name, value in values.items() if not value.isfinite())
        raise TrackTransferError(
            f"Training stopped at step {step + 1}: not finite: {broken}. Try a lower training.learning_rate."
        )


def _serialize_checkpoint(model: nn.Module, optimizers: Sequence[Optimizer], step: int) -> Tensors:
    state = {f"model/{name}": value for name, value in model.state_dict().items()}
    for number, optimizer in enumerate(optimizers):
        for index, slots in optimizer.state_dict()["state"].items():
            state |= {f"optimiser{number}/{index}/{slot}": value for slot, value in slots.items()}
    return state | {"step": torch.tensor(step)}


def _restore_checkpoint(model: nn.Module, optimizers: Sequence[Optimizer], stored: Tensors | None) -> int:
    """Returns the number of steps already taken."""
    if stored is None:
        return 0
    model.load_state_dict({name: stored[f"model/{name}"] for name in model.state_dict()})
    for number, optimizer in enumerate(optimizers):
        state = optimizer.state_dict()
        for name, value in stored.items():
            if name.startswith(f"optimiser{number}/"):
                _, index, slot = name.split("/")
                state["state"].setdefault(int(index), {})[slot] = value.clone()
        optimizer.load_state_dict(state)
    return int(stored["step"])
