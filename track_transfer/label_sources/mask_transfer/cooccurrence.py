"""Removing co-occurring objects, such as a horse's rider, from a class's masks.

They move with the object and share its tags, so neither videos nor tags separate them from it. The images without the
class show them alone, so classifiers fitted on those images can find them in the object's mask.
"""

from dataclasses import dataclass
from typing import Self

import torch
import torch.nn.functional as F
from scipy.cluster import hierarchy
from torch import Tensor

from track_transfer.features.ridge_classifier import RidgeClassifier, RidgeStatistics, compute_moments, mix_moments

MAX_CLUSTERS = 8
IMAGES_PER_CLUSTER = 10
OTHER_CLUSTERS_FRACTION = 0.4
# By how much a token's score for a cluster must exceed the median score of its mask.
MIN_EXCESS = 0.3


@dataclass(frozen=True)
class CooccurrenceFilter:
    """A token classifier for each cluster of the images that lack a class."""

    cluster_models: tuple[RidgeClassifier, ...]

    @classmethod
    def fit(cls, tokens: Tensor, background: Tensor) -> Self:
        """From object-like tokens (P x K x C) of P such images, and the moments of some background."""
        cluster_count = min(MAX_CLUSTERS, len(tokens) // IMAGES_PER_CLUSTER)
        if cluster_count < 2:
            return cls(())
        means = tokens.float().mean(1)
        cluster_ids = hierarchy.fcluster(hierarchy.ward(F.normalize(means - means.mean(0))), cluster_count, "maxclust")
        cluster_moments = torch.stack(
            [compute_moments(tokens[cluster_ids == cluster_id]) for cluster_id in sorted(set(cluster_ids))]
        )

        def fit_cluster_model(moments: Tensor) -> RidgeClassifier:
            negative_moments = mix_moments(
                [(1 - OTHER_CLUSTERS_FRACTION, background), (OTHER_CLUSTERS_FRACTION, cluster_moments.sum(0) - moments)]
            )
            return RidgeStatistics(moments, negative_moments).fit()

        return cls(tuple(map(fit_cluster_model, cluster_moments)))

    def find_cooccurring(self, tokens: Tensor, mask: Tensor) -> Tensor:
        """The cells of an h x w bool mask whose h x w x C tokens show a co-occurring object.

        A cluster that resembles the whole object, as sheep resemble a cow, raises the median and so selects no cell.
        """
        is_cooccurring = torch.zeros_like(mask)
        if self.cluster_models and mask.any():
            scores = torch.stack([model(tokens[mask]) for model in self.cluster_models], 1)
            is_cooccurring[mask] = (scores - scores.median(0).values.clamp(min=0) > MIN_EXCESS).any(1)
        return is_cooccurring
