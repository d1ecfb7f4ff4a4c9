import numpy as np
import pytest
import torch
from scipy.optimize import minimize

from track_transfer.config import Config
from track_transfer.evaluation.detections import compute_average_precision
from track_transfer.papers import linear_models
from track_transfer.papers.linear_models import HardNegativeSvm, fit_box_regression
from track_transfer.papers.rcnn_examples import RegionExample
from track_transfer.papers.rcnn_fine_tuning import label_regions, sample_batch
from track_transfer.structures.boxes import Detections
from track_transfer.training.loop import compute_lr_factor

# Full-height boxes. Their IoUs with the first are 1, 0.8, 0.55, 0.4, 0.2, 0.05 and 0.
STRIPS = torch.tensor([[0, 0, width / 2, 1] for width in (1, 0.8, 0.55, 0.4, 0.2, 0.05)] + [[0.6, 0, 1, 1]])
LABELED_EXAMPLE = RegionExample([0, 2], STRIPS, Detections.from_class(0, STRIPS[:1], torch.ones(1)))


def get_indices(mask):
    return mask.nonzero()[:, 0].tolist()


def test_negatives_follow_section_3_3():
    assert get_indices(LABELED_EXAMPLE.is_negative(0)) == get_indices(LABELED_EXAMPLE.is_negative()) == [4]
    assert LABELED_EXAMPLE.is_negative(1).all()
    assert not LABELED_EXAMPLE.is_negative(2).any()  # Class 2 is tagged but has no box.
    assert RegionExample([], STRIPS, Detections()).is_negative().all()


def test_positives_have_iou_of_at_least_0_6():
    proposals, matched = LABELED_EXAMPLE.get_positives()
    assert proposals.equal(STRIPS[:2]) and matched.boxes.equal(STRIPS[[0, 0]])


def test_latent_update_overlaps_existing_box_and_adds_missing_box():
    scores = torch.tensor([0.1, 0.2, 0.3, 0.8, 0.1, 0.1, 0.9])[:, None].expand(-1, 3)
    updated = LABELED_EXAMPLE.apply_latent_update(scores).labels
    assert updated.classes.tolist() == [0, 2]
    assert updated.boxes.equal(STRIPS[[2, 6]])
    without_near_proposals = RegionExample([0], STRIPS[3:], LABELED_EXAMPLE.labels)
    assert without_near_proposals.apply_latent_update(scores[3:]).labels.boxes.equal(STRIPS[:1])


def test_fine_tuning_batch_has_32_positives_and_96_negatives():
    examples = [LABELED_EXAMPLE, RegionExample([], STRIPS, Detections())] * 3
    torch.manual_seed(0)
    batch = sample_batch([label_regions(entry, 3) for entry in examples], 3, 128, Config.load("track_and_transfer"))
    assert Detections.join(list(batch.values())).classes.bincount().tolist() == [32, 0, 0, 96]
    assert all((entry.classes == 3).all() for image, entry in batch.items() if image % 2)


def test_fine_tuning_learning_rate_decays_tenfold_after_20000_steps():
    settings = Config.load("track_and_transfer").training
    assert [compute_lr_factor(step, settings) for step in (0, 19_999, 20_000, 39_999)] == pytest.approx(
        [1, 1, 0.1, 0.1]
    )


def test_hard_negative_mining_converges_to_full_svm(monkeypatch):
    monkeypatch.setattr(linear_models, "MAX_PENDING_COUNT", 20)
    rng = torch.Generator().manual_seed(0)
    positives, negatives = torch.randn(30, 3, generator=rng) + 2, torch.randn(20, 30, 3, generator=rng)
    svm = HardNegativeSvm(positives, scale=5.0, cost=0.01)
    for image in negatives:
        svm.add_hard_negatives(image, torch.ones(30, dtype=torch.bool))
    svm.refit()

    def compute_objective(model):
        weights, bias = model[:3], model[3]
        hinge_margins = 1 - (positives.numpy() @ weights + bias), 1 + (negatives.numpy() @ weights + bias)
        penalty = (weights @ weights / 5**2 + bias**2 / 10**2) / 2
        return penalty + 0.01 * (2 * hinge_margins[0].clip(0).sum() + hinge_margins[1].clip(0).sum())

    optimum = minimize(compute_objective, np.ones(4), method="Nelder-Mead", options={"maxiter": 5000})
    assert compute_objective(np.array([*svm.weights, svm.bias])) < 1.05 * optimum.fun
    assert len(svm.hard_negatives) < 100


def test_box_regression_matches_rcnn_whitened_ridge():
    rng = np.random.default_rng(0)
    pooled, offsets = rng.normal(size=(50, 6)), rng.normal(size=(50, 4)) @ rng.normal(size=(4, 4))
    weights, biases = fit_box_regression(torch.from_numpy(pooled), torch.from_numpy(offsets))

    scaled = pooled * 20 / np.linalg.norm(pooled, axis=1).mean()
    scaled, centered = scaled - scaled.mean(0), offsets - offsets.mean(0)
    values, vectors = np.linalg.eigh(np.cov(centered.T))
    whiten = vectors / np.sqrt(values + 0.001)
    solution = np.linalg.solve(scaled.T @ scaled + 1000 * np.eye(6), scaled.T @ centered @ whiten)
    expected = scaled @ solution @ np.linalg.inv(whiten) + offsets.mean(0)
    np.testing.assert_allclose(pooled @ weights.numpy().T + biases.numpy(), expected, atol=1e-5)


def test_average_precision_with_false_positive_between_true_positives():
    first = Detections.from_class(0, STRIPS[[0, 6]], torch.tensor([0.9, 0.8]))
    second = Detections.from_class(0, STRIPS[:1], torch.tensor([0.7]))
    assert compute_average_precision([(first, STRIPS[:1]), (second, STRIPS[:1])]) == pytest.approx((1 + 2 / 3) / 2)
