"""PCA dimensionality reduction of tokens, which speeds up mining and matching."""

from dataclasses import dataclass
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor

# The exact solver's time is cubic in the number of channels.
MAX_EXACT_WIDTH = 1536


@dataclass(frozen=True)
class Projection:
    """`mean` is C and `basis` is C x D."""

    mean: Tensor
    basis: Tensor

    @classmethod
    def fit(cls, samples: Tensor, dimensions: int | None) -> Self:
        """From N x C samples. With `dimensions` None, the basis is the identity."""
        if dimensions is None:
            return cls(torch.zeros(samples.shape[1]), torch.eye(samples.shape[1]))
        from sklearn.decomposition import PCA  # It takes half a second to load, and a rerun never needs it.

        solver = "covariance_eigh" if samples.shape[1] <= MAX_EXACT_WIDTH else "randomized"
        pca = PCA(min(dimensions, *samples.shape), svd_solver=solver, random_state=0).fit(samples.float().numpy())
        return cls(torch.from_numpy(pca.mean_), torch.from_numpy(pca.components_.T.copy()))

    def __call__(self, tokens: Tensor) -> Tensor:
        """... x C -> ... x D, of unit length."""
        return F.normalize((tokens.float() - self.mean) @ self.basis, dim=-1)
