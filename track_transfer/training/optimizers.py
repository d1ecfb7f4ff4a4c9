"""The optimisers of the training loop. Each group of parameters carries its `peak_rate`."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from track_transfer.settings import TrainingSettings
from track_transfer.utils.devices import select_compute_dtype

MOMENTUM = 0.9
NEWTON_SCHULZ, NEWTON_SCHULZ_STEPS = (3.4445, -4.775, 2.0315), 5
# The size of a typical AdamW update, so that the two can share a learning rate.
ADAM_RMS = 0.2


class Muon(torch.optim.Optimizer):
    """Momentum, made orthogonal before it is applied (Jordan et al., 2024).

    Torch's own takes no convolutions, and uses bfloat16 even on a processor that can only emulate it.
    """

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            for weights in (parameter for parameter in group["params"] if parameter.grad is not None):
                momentum = self.state[weights].setdefault("momentum", torch.zeros_like(weights))
                update = orthogonalize(
                    weights.grad.lerp(momentum.lerp_(weights.grad, 1 - MOMENTUM), MOMENTUM).flatten(1)
                )
                weights.mul_(1 - group["lr"] * group["weight_decay"])
                weights.sub_(update.view(weights.shape), alpha=group["lr"] * ADAM_RMS * max(update.shape) ** 0.5)


def orthogonalize(matrix: Tensor) -> Tensor:
    """The same singular vectors, with every singular value near one."""
    if len(matrix) > matrix.shape[1]:
        return orthogonalize(matrix.T).T.contiguous()
    (a, b, c), result = NEWTON_SCHULZ, (matrix / (matrix.norm() + 1e-7)).to(select_compute_dtype(matrix.device))
    for _ in range(NEWTON_SCHULZ_STEPS):
        gram = result @ result.T
        result = torch.addmm(result, torch.addmm(gram, gram, gram, beta=b, alpha=c), result, beta=a)
    return result


@dataclass(frozen=True)
class ParameterGroup:
    """The parameters of `module` train at `rate_scale` times the learning rate. Muon trains only hidden layers."""

    module: nn.Module
    rate_scale: float = 1.0
    is_hidden: bool = False


def build_optimizers(
    model: nn.Module, settings: TrainingSettings, parameter_groups: Sequence[ParameterGroup]
) -> list[torch.optim.Optimizer]:
    group_by_id = {id(parameter): group for group in parameter_groups for parameter in group.module.parameters()}
    parameters_by_options: dict[tuple[bool, float, float], list[Tensor]] = {}
    for parameter in model.parameters():
        if parameter.requires_grad:
            group, is_matrix = group_by_id.get(id(parameter), ParameterGroup(model)), parameter.ndim > 1
            by_muon = settings.optimiser == "muon" and is_matrix and group.is_hidden
            parameters_by_options.setdefault((by_muon, group.rate_scale, settings.weight_decay * is_matrix), []).append(
                parameter
            )
    groups: dict[bool, list[dict[str, Any]]] = {False: [], True: []}
    for (by_muon, rate_scale, decay), members in parameters_by_options.items():
        groups[by_muon].append(
            {"params": members, "peak_rate": settings.learning_rate * rate_scale, "weight_decay": decay}
        )
    if settings.optimiser == "sgd":
        return [torch.optim.SGD(groups[False], momentum=MOMENTUM)]
    return [torch.optim.AdamW(groups[False], fused=True), *([Muon(groups[True], {})] if groups[True] else [])]
