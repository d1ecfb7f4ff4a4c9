"""Linear classifiers of object and background tokens, by ridge regression on accumulated moments.

Moments are additive, so any number of videos and images can be weighted and combined in constant memory.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import reduce
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor

RIDGE = 7e-4
OBJECT_FRACTION = 0.3
BACKGROUND_QUANTILE = 0.25
PEAK_TOKENS = 5


def compute_moments(tokens: Tensor, weights: Tensor | None = None) -> Tensor:
    """The weighted sum of x x' over ... x C tokens with a 1 appended: (C + 1) x (C + 1)."""
    rows = tokens.reshape(-1, tokens.shape[-1])
    weights = torch.ones(len(rows)) if weights is None else weights.flatten().float()
    has_weight = weights > 0
    scaled = (F.pad(rows[has_weight].float(), (0, 1), value=1) * weights[has_weight, None].sqrt()).numpy()
    return torch.from_numpy(scaled.T @ scaled)  # NumPy detects the symmetry and computes one triangle.


def mix_moments(parts: Iterable[tuple[float, Tensor]]) -> Tensor:
    """The weighted sum of (weight, moments) `parts`, each first normalized by its token count."""
    return torch.stack([weight * part / part[-1, -1].clamp(min=1e-9) for weight, part in parts]).sum(0)


@dataclass(frozen=True)
class RidgeStatistics:
    """The moments of object tokens and of background tokens."""

    objects: Tensor
    background: Tensor

    @classmethod
    def from_masks(
        cls, tokens: Tensor, objects: Tensor, background: Tensor, image_weights: Tensor | float = 1.0
    ) -> Self:
        """From ... x h x w x C tokens and ... x h x w weights. Each image's sum to `image_weights`."""

        def normalize_per_image(mask: Tensor) -> Tensor:
            return (
                mask / mask.sum((-2, -1), keepdim=True).clamp(min=3) * torch.as_tensor(image_weights)[..., None, None]
            )

        return cls(
            compute_moments(tokens, normalize_per_image(objects)),
            compute_moments(tokens, normalize_per_image(background)),
        )

    @classmethod
    def from_center_prior(cls, tokens: Tensor) -> Self:
        """The center prior: the middle of ... x h x w x C tokens is the object, and their border is background."""
        ys, xs = (torch.linspace(-1, 1, side).abs() for side in tokens.shape[-3:-1])
        center_distance = torch.maximum(ys[:, None], xs[None]).expand(tokens.shape[:-1])
        return cls.from_masks(tokens, center_distance <= center_distance.min().clamp(min=0.4), center_distance == 1)

    @classmethod
    def sum(cls, parts: Iterable[Self]) -> Self:
        return reduce(cls.__add__, parts)

    def __add__(self, other: Self) -> Self:
        return type(self)(self.objects + other.objects, self.background + other.background)

    def __mul__(self, weight: float) -> Self:
        return type(self)(self.objects * weight, self.background * weight)

    def normalize(self) -> Self:
        """Scaled to a total weight of 1. Empty statistics stay zero."""
        return type(self)(mix_moments([(1, self.objects)]), mix_moments([(1, self.background)]))

    def fit(self, ridge: float = RIDGE) -> RidgeClassifier:
        objects = mix_moments([(OBJECT_FRACTION, self.objects)]).double()
        gram = objects + mix_moments([(1 - OBJECT_FRACTION, self.background)])
        penalty = torch.full((len(gram),), ridge)
        penalty[-1] = 1e-9
        return RidgeClassifier(torch.linalg.solve(gram + penalty.diag(), objects[-1]).float())


@dataclass(frozen=True)
class RidgeClassifier:
    """`weights` is C + 1: a direction and a bias."""

    weights: Tensor

    def __call__(self, tokens: Tensor) -> Tensor:
        """... x C -> ...: about 1 on the object and 0 elsewhere."""
        return tokens.float() @ self.weights[:-1] + self.weights[-1]

    def compute_contrast(self, statistics: RidgeStatistics) -> float:
        """The mean score of the object tokens of `statistics`, minus that of its background tokens."""
        means = statistics.normalize()
        return float((means.objects[-1] - means.background[-1]) @ self.weights)

    def compute_normalized_scores(self, tokens: Tensor) -> Tensor:
        """... x h x w x C -> ... x h x w: 0 at each image's background level and 1 at its peak."""
        scores = self(tokens)
        return normalize_scores(scores, *compute_score_range(scores))


def compute_score_range(scores: Tensor) -> tuple[Tensor, Tensor]:
    """The background level and the peak of each ... x h x w map."""
    flat = scores.flatten(-2)
    return flat.quantile(BACKGROUND_QUANTILE, dim=-1), flat.topk(min(PEAK_TOKENS, flat.shape[-1])).values.mean(-1)


def normalize_scores(scores: Tensor, background: Tensor, peak: Tensor) -> Tensor:
    return (scores - background[..., None, None]) / (peak - background).clamp(min=1e-6)[..., None, None]
