"""Discriminative clusters (Track and Transfer, section 3.1)."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Self

import torch
from torch import Tensor

from track_transfer.mining.regions import RegionBank
from track_transfer.search.neighbors import find_nearest_images
from track_transfer.settings import MiningSettings
from track_transfer.structures.boxes import box_area, box_iou
from track_transfer.structures.tensor_table import TensorTable, empty_boxes, empty_indices
from track_transfer.utils.devices import lock_gpu

MIN_CLUSTER_SIZE = 3
MAX_CLUSTER_SIZE = 500
# The minimum number of images with a class, and without it, for `score_discriminativeness`.
MIN_REFERENCE_IMAGES = 5


@dataclass(frozen=True)
class MinedRegions(TensorTable):
    """One class's regions, the best cluster's first.

    `images` is N indices, `boxes` is N x 4 in fractions of each image, and `clusters` is N ranks.
    """

    images: Tensor = field(default_factory=empty_indices)
    boxes: Tensor = field(default_factory=empty_boxes)
    clusters: Tensor = field(default_factory=empty_indices)

    @classmethod
    def join(cls, parts: Sequence[Self]) -> Self:
        joined = super().join(parts)
        return joined[joined.clusters.argsort(stable=True)]


def mine_class(
    bank: RegionBank,
    positives: Sequence[int],
    settings: MiningSettings,
    generator: torch.Generator,
    device: torch.device,
) -> MinedRegions:
    """The positive members of the top clusters."""
    is_positive = _compute_membership(bank, positives)
    seeds = (is_positive[:, None] & (torch.arange(bank.boxes.shape[1]) < bank.counts[:, None])).nonzero()
    if not len(seeds):
        return MinedRegions()
    seeds = seeds[torch.randperm(len(seeds), generator=generator)[: settings.max_seeds]]
    # A seed is its own best match, so a cluster has k + 1 members.
    size = min(_get_neighbor_count(len(positives), settings) + 1, len(is_positive))
    queries = bank.descriptors[seeds[:, 0], seeds[:, 1]]
    with lock_gpu(device):
        images, members = (
            indices.cpu() for indices in find_nearest_images(queries.to(device), bank.descriptors.to(device), size)
        )
    boxes = bank.boxes[images, members]

    ranking = (is_positive[images].sum(1) + _compute_tie_breaker(boxes)).argsort(descending=True, stable=True)
    kept = ranking[deduplicate_clusters(images[ranking], boxes[ranking], settings)]
    return _collect_positive_members(bank, images[kept], members[kept], is_positive, settings.regions_per_image)


def score_discriminativeness(
    bank: RegionBank, descriptors: Tensor, positives: Sequence[int], settings: MiningSettings
) -> float:
    """The purity of the clusters that N x D `descriptors` from outside the bank would seed: 0 is chance, 1 is pure."""
    is_positive = _compute_membership(bank, positives)
    positive_count = int(is_positive.sum())
    if min(positive_count, len(is_positive) - positive_count) < MIN_REFERENCE_IMAGES:
        return 0.5  # Too few images to measure it.
    chance, count = (
        positive_count / len(is_positive),
        min(_get_neighbor_count(positive_count, settings), positive_count),
    )
    images, _ = find_nearest_images(descriptors.to(bank.descriptors), bank.descriptors, count)
    return max(0.0, (is_positive[images].float().mean().item() - chance) / (1 - chance))


def deduplicate_clusters(images: Tensor, boxes: Tensor, settings: MiningSettings) -> list[int]:
    """Greedily keep the ranked clusters that duplicate no earlier one. `images` is clusters x k; `boxes` adds x 4."""
    kept: list[int] = []
    # A kept cluster has at most one box in each image; elsewhere an empty one, which overlaps nothing.
    image_indices, columns = images.unique(return_inverse=True)
    kept_boxes = torch.zeros(len(image_indices), min(settings.clusters, len(images)), 4)
    for index, (member_columns, member_boxes) in enumerate(zip(columns, boxes, strict=True)):
        is_duplicate = box_iou(kept_boxes[member_columns, : len(kept)], member_boxes[:, None]) > settings.duplicate_iou
        if not (is_duplicate.float().mean(0) > settings.duplicate_share).any():
            kept_boxes[member_columns, len(kept)] = member_boxes
            kept.append(index)
            if len(kept) == settings.clusters:
                break
    return kept


def _compute_membership(bank: RegionBank, images: Sequence[int]) -> Tensor:
    return torch.isin(bank.images, torch.tensor(images, dtype=torch.long))


def _get_neighbor_count(positive_count: int, settings: MiningSettings) -> int:
    return min(max(round(positive_count * settings.neighbours), MIN_CLUSTER_SIZE), MAX_CLUSTER_SIZE)


def _compute_tie_breaker(boxes: Tensor) -> Tensor:
    """Under 1, and high for clusters of large regions that stay off the border: clusters x k x 4 -> clusters.

    With no negative images every cluster is pure, so only this ranks objects above their backgrounds.
    """
    interior_fraction = ((boxes > 0.01) & (boxes < 0.99)).float().mean(-1)
    return (interior_fraction.square() * box_area(boxes).sqrt()).mean(1)


def _collect_positive_members(
    bank: RegionBank, images: Tensor, members: Tensor, is_positive: Tensor, per_image: int | None
) -> MinedRegions:
    """Each region once, under the best cluster that holds it."""
    members_by_image: dict[int, set[int]] = {image: set() for image in is_positive.nonzero()[:, 0].tolist()}
    rows = []
    for rank, cluster in enumerate(torch.stack([images, members], -1).tolist()):
        for image, member in cluster:
            if (
                image in members_by_image
                and member not in members_by_image[image]
                and len(members_by_image[image]) != per_image
            ):
                members_by_image[image].add(member)
                rows.append((image, member, rank))
    images, members, ranks = torch.tensor(rows, dtype=torch.long).reshape(-1, 3).unbind(1)
    return MinedRegions(bank.images[images], bank.boxes[images, members], ranks)
