from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F

import track_transfer as tt
from track_transfer.features.extractor import PIXELS_PER_CELL, FeatureMap
from track_transfer.features.ridge_classifier import RidgeStatistics, compute_moments
from track_transfer.label_sources.mask_transfer.class_models import fit_class_models
from track_transfer.label_sources.mask_transfer.cooccurrence import CooccurrenceFilter

SIDE, CHANNELS = 12, 24
GRASS, OBJECT, HORSE, PERSON, CHAIR, BUS, NEAR_HORSE, HEAD = torch.eye(CHANNELS)[:8]
BODY, ABOVE = (slice(5, 10), slice(3, 9)), (slice(3, 5), slice(5, 7))


def make_tokens(seed, body, above=None):
    tokens = GRASS.repeat(SIDE, SIDE, 1)
    tokens[BODY] = OBJECT + body
    if above is not None:
        tokens[ABOVE] = OBJECT + above
    return F.normalize(tokens + 0.03 * torch.randn(tokens.shape, generator=torch.Generator().manual_seed(seed)), dim=-1)


def make_mask(*areas):
    mask = torch.zeros(SIDE, SIDE, dtype=torch.bool)
    for area in areas:
        mask[area] = True
    return mask


@pytest.fixture(scope="module")
def negatives():
    return [make_tokens(seed, (PERSON, CHAIR, BUS)[seed % 3]) for seed in range(30)]


def fit_filter(negatives):
    return CooccurrenceFilter.fit(
        torch.stack([tokens[BODY].flatten(0, 1) for tokens in negatives]), compute_moments(negatives[0][:2])
    )


def test_cooccurrence_filter_selects_only_regions_present_in_negatives(negatives):
    cooccurrence_filter, mask = fit_filter(negatives), make_mask(BODY, ABOVE)
    assert cooccurrence_filter.find_cooccurring(make_tokens(99, HORSE, PERSON), mask).equal(make_mask(ABOVE))
    assert not cooccurrence_filter.find_cooccurring(make_tokens(99, HORSE, HEAD), mask).any()
    assert not cooccurrence_filter.find_cooccurring(make_tokens(99, HORSE, PERSON), make_mask()).any()


def test_cooccurrence_filter_preserves_object_that_fully_matches_cluster(negatives):
    assert not fit_filter(negatives).find_cooccurring(make_tokens(99, BUS), make_mask(BODY)).any()


def test_cooccurrence_filter_is_inactive_with_too_few_images(negatives):
    assert not fit_filter(negatives[:19]).find_cooccurring(make_tokens(99, HORSE, PERSON), make_mask(BODY, ABOVE)).any()


@pytest.mark.parametrize(("is_filter_enabled", "refit_count"), [(True, 3), (False, 3), (True, 0)])
def test_classifier_refit_suppresses_cooccurring_object_from_videos(negatives, is_filter_enabled, refit_count):
    # As in a real backbone, a rider's tokens include context from the horse.
    horses = [
        make_tokens(100 + seed, HORSE + NEAR_HORSE, PERSON + NEAR_HORSE if seed % 2 else None) for seed in range(20)
    ]
    maps, colors = horses + negatives, torch.zeros(SIDE * PIXELS_PER_CELL, SIDE * PIXELS_PER_CELL, 3, dtype=torch.uint8)
    images = SimpleNamespace(
        classes=["horse"],
        images=[SimpleNamespace(digest=str(index)) for index in range(len(maps))],
        get_positives=lambda _: list(range(len(horses))),
        load_features=lambda index: FeatureMap(maps[index], colors),
        extractor=SimpleNamespace(tiles=1),
    )
    moving = make_mask(BODY, ABOVE)
    video_statistics = {0: RidgeStatistics.from_masks(horses[1], moving, ~moving)}
    config = tt.Config().with_overrides(
        {"masks.companions": is_filter_enabled, "masks.refits": refit_count, "masks.snap": False}
    )

    mask = (
        fit_class_models(images, video_statistics, config)[0].compute_normalized_scores(horses[3])
        > config.masks.threshold
    )
    assert mask.equal(make_mask(BODY) if is_filter_enabled and refit_count else moving)
