"""Fitting L2-regularized linear models under a logistic loss."""

from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

MAX_ITERATIONS = 30


def fit_logistic(
    compute_logits: Callable[..., Tensor], shapes: Sequence[Sequence[int]], targets: Tensor, weights: Tensor, l2: float
) -> list[Tensor]:
    """Minimize the weighted loss of `compute_logits(*parameters)` by L-BFGS, from zeros of these `shapes`.

    The last parameter is the bias, which is not penalized.
    """
    parameters = [torch.zeros(shape, device=targets.device, requires_grad=True) for shape in shapes]
    optimizer = torch.optim.LBFGS(parameters, max_iter=MAX_ITERATIONS, history_size=10, line_search_fn="strong_wolfe")

    def evaluate() -> Tensor:
        optimizer.zero_grad()
        loss = F.binary_cross_entropy_with_logits(compute_logits(*parameters), targets, weights, reduction="sum")
        loss = loss + l2 / 2 * sum(parameter.square().sum() for parameter in parameters[:-1])
        loss.backward()
        return loss

    optimizer.step(evaluate)
    return [parameter.detach() for parameter in parameters]


def normalize_columns(weights: Tensor) -> Tensor:
    """... x C weights, scaled so that those of each of the C columns sum to 1 (or stay 0)."""
    return weights / weights.flatten(0, -2).sum(0).clamp(min=1e-9)
