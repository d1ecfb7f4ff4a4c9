"""Mask transfer: a token classifier for each class, fitted on the tracks' masks and self-trained on the images."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from track_transfer.config import Config
from track_transfer.features.extractor import PIXELS_PER_CELL, FeatureMap
from track_transfer.features.image_dataset import ImageDataset
from track_transfer.features.ridge_classifier import (
    RidgeClassifier,
    RidgeStatistics,
    compute_moments,
    compute_score_range,
    mix_moments,
)
from track_transfer.features.score_maps import upsample_edge_aware, upsample_scores
from track_transfer.label_sources.mask_transfer.cooccurrence import CooccurrenceFilter
from track_transfer.parallel import parallel_map
from track_transfer.utils.sampling import make_generator, sample_evenly

MAX_POSITIVES = 200
SAMPLED_IMAGES = 50
MAX_NEGATIVES = 2500
TOKENS_PER_NEGATIVE = 48
# The weights of all videos together and of the center prior. Each video of the class is weighted by its agreement.
ALL_VIDEOS_WEIGHT = 3.0
PRIOR_WEIGHT = 0.3
# Negative images' fraction of the background, once there are enough of them.
NEGATIVE_FRACTION = 0.7
SUFFICIENT_NEGATIVES = 20
MIN_RIDGE, MAX_RIDGE = 3e-4, 0.2
NEGATIVES_TO_HALVE_RIDGE = 1.5
FULL_DISPERSION = 0.5
# In a refit the videos keep the weight of this many images, which limits drift on a small set.
ANCHOR_IMAGES = 10
OBJECT_MARGIN, BACKGROUND_MARGIN = 0.09, 0.05
# Keeps low-scoring parts, such as legs, out of the background. Without negatives, it would let the masks grow.
WIDER_MARGIN = 0.15
COOCCURRENCE_IMAGES = 500
# Co-occurring tokens are rare and resemble the object, so each has the weight of this many background tokens.
COOCCURRENCE_WEIGHT = 10


@dataclass(frozen=True)
class _HardNegatives:
    """Object-like `tokens` (P x K x C) of P `images`, and their `total` moments: negatives for absent classes."""

    images: Tensor
    tokens: Tensor
    total: Tensor

    def add_to(self, statistics: RidgeStatistics, positives: Sequence[int]) -> RidgeStatistics:
        is_positive = torch.isin(self.images, torch.tensor(positives))
        negative_weight = NEGATIVE_FRACTION * min(1, int((~is_positive).sum()) / SUFFICIENT_NEGATIVES)
        negatives = self.total - compute_moments(self.tokens[is_positive])
        return RidgeStatistics(
            statistics.objects,
            mix_moments([(1 - negative_weight, statistics.background), (negative_weight, negatives)]),
        )

    def sample_tokens(self, positives: Sequence[int], count: int) -> Tensor:
        """The tokens of up to `count` images that are not among `positives`."""
        rows = torch.isin(self.images, torch.tensor(positives), invert=True).nonzero()[:, 0]
        return self.tokens[sample_evenly(rows.tolist(), count)]


def fit_class_models(
    dataset: ImageDataset,
    video_statistics: Mapping[int, RidgeStatistics],
    config: Config,
    sample_size: int = MAX_POSITIVES,
) -> dict[int, RidgeClassifier]:
    """A model for every class that has images, initialized from `video_statistics` and the center prior.

    Each is refitted on `sample_size` of its images.
    """
    shared_parts = (
        [RidgeStatistics.sum(video_statistics.values()).normalize() * ALL_VIDEOS_WEIGHT] if video_statistics else []
    )
    classes = [index for index in range(len(dataset.classes)) if dataset.get_positives(index)]

    def compute_initial_statistics(class_index: int) -> RidgeStatistics:
        sample = sample_evenly(dataset.get_positives(class_index), min(sample_size, MAX_POSITIVES // 2))
        prior = RidgeStatistics.sum(
            RidgeStatistics.from_center_prior(dataset.load_features(index).tokens) for index in sample
        )
        if video_statistics and dataset.extractor.tiles > 1:
            # Small objects can be anywhere, and nearly all of such an image is background.
            prior = RidgeStatistics(torch.zeros_like(prior.objects), prior.objects + prior.background)
        class_parts = [video_statistics[class_index]] if class_index in video_statistics else []
        return RidgeStatistics.sum([prior.normalize() * PRIOR_WEIGHT, *shared_parts, *class_parts])

    initial_statistics = dict(
        zip(classes, parallel_map(compute_initial_statistics, classes, "Mask examples"), strict=True)
    )
    hard_negatives = _mine_hard_negatives(dataset, RidgeStatistics.sum(initial_statistics.values()).fit(), config.seed)

    def fit_class_model(class_index: int) -> RidgeClassifier:
        positives, initial = dataset.get_positives(class_index), initial_statistics[class_index]
        ridge, anchor = (
            _select_ridge_penalty(dataset, positives),
            initial.normalize() * (ANCHOR_IMAGES if video_statistics else 0),
        )
        # With few positives, the hard negatives alone would restrict the model to the object's most distinctive parts.
        model = RidgeClassifier(
            initial.fit(ridge).weights + hard_negatives.add_to(initial, positives).fit(ridge).weights
        )
        margin = BACKGROUND_MARGIN + WIDER_MARGIN * min(
            1, (len(dataset.images) - len(positives)) / SUFFICIENT_NEGATIVES
        )
        negative_tokens = hard_negatives.sample_tokens(positives, COOCCURRENCE_IMAGES if config.masks.companions else 0)
        cooccurrence_filter, sample = (
            CooccurrenceFilter.fit(negative_tokens, initial.background),
            sample_evenly(positives, sample_size),
        )
        for _ in range(config.masks.refits):
            image_statistics = (
                _compute_self_training_statistics(
                    dataset.load_features(index), model, cooccurrence_filter, margin, config
                )
                for index in sample
            )
            model = hard_negatives.add_to(RidgeStatistics.sum(image_statistics) + anchor, positives).fit(ridge)
        # A strong ridge lowers all responses. Scaled to a typical peak of one, scores mean the same in every run.
        peaks = [
            compute_score_range(model(dataset.load_features(index).tokens))[1]
            for index in sample_evenly(positives, SAMPLED_IMAGES)
        ]
        return RidgeClassifier(model.weights / torch.stack(peaks).median().clamp(min=1e-3))

    return dict(zip(classes, parallel_map(fit_class_model, classes, "Token models"), strict=True))


def compute_pixel_scores(scores: Tensor, features: FeatureMap, snap: bool) -> Tensor:
    """h x w -> H x W."""
    return (upsample_edge_aware if snap else upsample_scores)(scores, features.colors)


def _compute_self_training_statistics(
    features: FeatureMap,
    model: RidgeClassifier,
    cooccurrence_filter: CooccurrenceFilter,
    background_margin: float,
    config: Config,
) -> RidgeStatistics:
    scores = compute_pixel_scores(model.compute_normalized_scores(features.tokens), features, config.masks.snap)
    margin = F.avg_pool2d(scores[None], PIXELS_PER_CELL)[0] - config.masks.threshold
    background = margin < -background_margin
    is_cooccurring = cooccurrence_filter.find_cooccurring(features.tokens, ~background)
    objects = (margin > OBJECT_MARGIN) & ~is_cooccurring
    return RidgeStatistics.from_masks(features.tokens, objects, background + COOCCURRENCE_WEIGHT * is_cooccurring)


def _select_ridge_penalty(dataset: ImageDataset, positives: Sequence[int]) -> float:
    """High for varied images with few negatives, where a weakly regularized model keeps only the masks' common parts.

    Similar images, as from one fixed camera, need a low penalty to separate the object from its surroundings.
    """
    means = torch.stack(
        [dataset.load_features(index).tokens.float().mean((0, 1)) for index in sample_evenly(positives, SAMPLED_IMAGES)]
    )
    dispersion = 1 - float(F.normalize(means).mean(0).square().sum())
    negative_count = len(dataset.images) - len(positives)
    return MIN_RIDGE + MAX_RIDGE * min(1, dispersion / FULL_DISPERSION) ** 3 / (
        1 + negative_count / NEGATIVES_TO_HALVE_RIDGE
    )


def _mine_hard_negatives(dataset: ImageDataset, objectness: RidgeClassifier, seed: int) -> _HardNegatives:
    def sample_image_tokens(index: int) -> Tensor:
        tokens, generator = dataset.load_features(index).tokens, make_generator(seed, dataset.images[index].digest)
        weights = objectness.compute_normalized_scores(tokens).flatten().clamp(0.1, 1) ** 2
        return tokens.flatten(0, 1)[
            torch.multinomial(weights, TOKENS_PER_NEGATIVE, replacement=True, generator=generator)
        ]

    indices = sample_evenly(range(len(dataset.images)), MAX_NEGATIVES)
    tokens = torch.stack(parallel_map(sample_image_tokens, indices, "Negative examples"))
    return _HardNegatives(
        torch.tensor(indices), tokens, torch.stack([compute_moments(part) for part in tokens.split(256)]).sum(0)
    )
