"""Instance separation: splitting a class's mask between objects that touch.

Linear discriminant analysis finds the directions in token space in which the objects of one image differ most, relative
to the variance within an object. A token's projection onto them is its code. A normalized cut splits a mask where the
codes are discontinuous.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import scipy.linalg
import torch
import torch.nn.functional as F
from scipy import ndimage
from torch import Tensor

from track_transfer.features.ridge_classifier import compute_moments, mix_moments

DIRECTIONS = 16
SHRINKAGE = 0.5
# Distances between codes are in standard deviations within an object, and those between cells are in cells.
AFFINITY_WIDTH = 0.4
NEIGHBORHOOD = 2.3
SMOOTHING = 0.5
MIN_SHARPNESS = 2.7
MIN_CELLS = 3
OUTLIER_FRACTION = 0.25
# The cut compares all pairs of cells.
MAX_CELLS = 2048
EIGHT_CONNECTIVITY = np.ones((3, 3))


@dataclass(frozen=True)
class ScatterMatrices:
    """The moments of tokens about their object's mean, and of objects' means about their image's.

    Each object counts once in `within`, and each image with several objects counts once in `between`.
    """

    within: Tensor
    between: Tensor

    @classmethod
    def from_images(cls, images: Iterable[Sequence[Tensor]], channels: int) -> Self:
        """Each image is a list of objects, and each object is its N x C tokens."""
        within, between = torch.zeros(2, channels + 1, channels + 1)
        for objects in images:
            for tokens in objects:
                within += _compute_scatter(tokens)
            if len(objects) > 1:
                between += _compute_scatter(torch.stack([tokens.float().mean(0) for tokens in objects]))
        return cls(within, between)

    @property
    def image_count(self) -> int:
        return round(float(self.between[-1, -1]))

    def __add__(self, other: Self) -> Self:
        return type(self)(self.within + other.within, self.between + other.between)

    def compute_directions(self) -> Tensor:
        """C x D, which maps tokens to codes. Each direction is scaled by its discriminant ratio."""
        within, between = (mix_moments([(1, part)])[:-1, :-1].double() for part in (self.within, self.between))
        shrunk = within + (SHRINKAGE * within.diagonal().mean() + 1e-12) * torch.eye(len(within))
        ratios, axes = (torch.from_numpy(part)[..., -DIRECTIONS:] for part in scipy.linalg.eigh(between, shrunk))
        axes = axes * ratios.clamp(min=0)
        return (axes / (axes.T @ shrunk @ axes).trace().sqrt().clamp(min=1e-9)).float()


def separate_instances(mask: np.ndarray, tokens: Tensor, directions: Tensor, min_jump: float) -> list[np.ndarray]:
    """The h x w bool masks of the objects in `mask`, from h x w x C tokens. Fragments under MIN_CELLS are dropped."""
    if not 2 * MIN_CELLS <= mask.sum() <= MAX_CELLS:
        return [mask]
    cells, mask_tokens = torch.from_numpy(np.argwhere(mask)).float(), tokens[torch.from_numpy(mask)].float()
    distances = torch.cdist(cells, cells)
    is_neighbor = distances < NEIGHBORHOOD
    kernel = (-distances.clamp(max=NEIGHBORHOOD).square() / (2 * SMOOTHING**2)).exp() * is_neighbor
    codes = kernel @ (mask_tokens @ directions) / kernel.sum(1, keepdim=True)
    first = np.zeros_like(mask)
    first[mask] = compute_normalized_cut(
        (-torch.cdist(codes, codes).square().clamp(max=20) / AFFINITY_WIDTH).exp() * is_neighbor
    ).numpy()
    first &= ~_find_outliers(first)
    first |= _find_outliers(mask & ~first)
    side = torch.from_numpy(first[mask])
    if min(int(side.sum()), int((~side).sum())) < MIN_CELLS or not _is_valid_split(
        mask_tokens, codes, distances, side, min_jump
    ):
        return [mask]
    components = [
        component
        for half in (first, mask & ~first)
        for component in _split_components(half)
        if component.sum() >= MIN_CELLS
    ]
    return [
        part for component in components for part in separate_instances(component, tokens, directions, min_jump)
    ] or [mask]


def compute_normalized_cut(affinity: Tensor) -> Tensor:
    """One side (N, bool) of the minimum normalized cut of a graph with N x N affinities (Shi and Malik, 2000)."""
    affinity = affinity + 1e-5  # Keeps the graph connected.
    degrees, second = affinity.sum(1), len(affinity) - 2
    scale = degrees.rsqrt()
    _, vector = scipy.linalg.eigh(affinity * scale * scale[:, None], subset_by_index=(second, second))
    order = (torch.from_numpy(vector[:, 0]) * scale).argsort(stable=True)
    ordered, volumes = affinity[order][:, order], degrees[order].cumsum(0)[:-1]
    cuts = volumes - (2 * ordered.tril().sum(1) - ordered.diagonal()).cumsum(0)[:-1]
    return order.argsort() > (cuts / volumes + cuts / (degrees.sum() - volumes)).argmin()


def _is_valid_split(tokens: Tensor, codes: Tensor, distances: Tensor, side: Tensor, min_jump: float) -> bool:
    """Whether the sides (N, bool) of a cut are two objects, and not two parts of one.

    Codes also vary across one large object, but gradually, so the jump at the cut must exceed the variation within
    the sides. The required jump grows with the sides' dissimilarity, since parts differ more than instances do.
    """
    projections = codes @ F.normalize(codes[side].mean(0) - codes[~side].mean(0), dim=0)
    steps, is_neighbor = projections[:, None] - projections, distances < NEIGHBORHOOD
    jump = steps[is_neighbor & side[:, None] & ~side].mean()
    local_variation = (
        steps[is_neighbor & (distances > 1.1) & (side[:, None] == side)].square().mean().sqrt().nan_to_num()
    )
    dissimilarity = (tokens[side].mean(0) - tokens[~side].mean(0)).norm() / tokens.var(0, correction=0).sum().sqrt()
    return bool(jump > MIN_SHARPNESS * local_variation and jump > min_jump * dissimilarity)


def _split_components(mask: np.ndarray) -> list[np.ndarray]:
    labels, count = ndimage.label(mask, EIGHT_CONNECTIVITY)
    return [labels == label for label in range(1, count + 1)]


def _find_outliers(mask: np.ndarray) -> np.ndarray:
    labels, _ = ndimage.label(mask, EIGHT_CONNECTIVITY)
    sizes = np.bincount(labels[mask], minlength=1)
    return mask & (sizes[labels] < OUTLIER_FRACTION * sizes.max())


def _compute_scatter(rows: Tensor) -> Tensor:
    centered = (rows.float() - rows.float().mean(0))[:: max(1, len(rows) // 64)]
    return compute_moments(centered) / len(centered)
