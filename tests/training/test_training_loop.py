import pytest
import torch
from torch import nn

from track_transfer import TrackTransferError
from track_transfer.settings import TrainingSettings
from track_transfer.training import loop as training_loop
from track_transfer.training.loop import compute_lr_factor, train_model
from track_transfer.training.optimizers import ParameterGroup, orthogonalize
from track_transfer.utils.cache import CacheEntry


class KilledError(Exception):
    pass


def train_toy_model(checkpoint, settings, kill_after=None):
    torch.manual_seed(0)
    model, calls = nn.Sequential(nn.Linear(3, 8), nn.BatchNorm1d(8), nn.Dropout(0.2), nn.Linear(8, 1)), []

    def compute_losses(size):
        if len(calls) == kill_after:
            raise KilledError
        calls.append(inputs := torch.randn(6, 3))
        return {"error": (model(inputs).float()[:, 0] - inputs.sum(1)).square().mean()}

    train_model(
        model, compute_losses, settings, CacheEntry(checkpoint), 1, "test", [ParameterGroup(model[0], is_hidden=True)]
    )
    return model.state_dict(), len(calls)


@pytest.mark.parametrize("optimizer", ["muon", "adamw", "sgd"])
def test_resumed_training_matches_uninterrupted_training(tmp_path, monkeypatch, optimizer):
    monkeypatch.setattr(training_loop, "CHECKPOINT_SECONDS", 0)
    settings = TrainingSettings(steps=12, accumulation=2, optimiser=optimizer)
    expected, _ = train_toy_model(tmp_path / "unbroken", settings)
    with pytest.raises(KilledError):
        train_toy_model(tmp_path / "broken", settings, kill_after=11)
    resumed, pass_count = train_toy_model(tmp_path / "broken", settings)
    assert pass_count == 14
    torch.testing.assert_close(resumed, expected, rtol=0, atol=0)


@pytest.mark.parametrize(("clip_norm", "expected_step"), [(100, 4.0), (1, 1.0)])
def test_accumulated_gradients_are_averaged_and_clipped(tmp_path, clip_norm, expected_step):
    model, slopes = nn.ParameterList([torch.zeros(())]), iter([2.0, 6.0])
    settings = TrainingSettings(steps=1, accumulation=2, optimiser="sgd", learning_rate=1, clip_norm=clip_norm)
    train_model(
        model, lambda size: {"line": next(slopes) * model[0]}, settings, CacheEntry(tmp_path / "state"), 0, "test"
    )
    assert model[0].item() == pytest.approx(-expected_step)


def test_non_finite_loss_raises_error_with_loss_name(tmp_path):
    model = nn.ParameterList([torch.zeros(())])
    with pytest.raises(TrackTransferError, match="step 1: not finite: box"):
        train_model(
            model,
            lambda size: {"class": model[0] + 1, "box": 1 / model[0]},
            TrainingSettings(),
            CacheEntry(tmp_path / "state"),
            0,
            "test",
        )
    assert not (tmp_path / "state").exists()


def test_learning_rate_schedules_match_expected_factors():
    cosine, steps = (TrainingSettings(steps=900, warm_up=0.1, optimiser=name) for name in ("adamw", "sgd"))
    assert [compute_lr_factor(step, steps) for step in (44, 599, 600, 800)] == pytest.approx([0.5, 1, 0.1, 0.01])
    assert compute_lr_factor(450, cosine) == pytest.approx(0.5)


@pytest.mark.parametrize("shape", [(8, 20), (20, 8)])
def test_orthogonalized_update_preserves_singular_vectors_and_equalizes_singular_values(shape):
    torch.manual_seed(0)
    left, _, right = torch.linalg.svd(torch.randn(shape), full_matrices=False)
    singular_values = left.T @ orthogonalize(left * torch.logspace(0, -2, 8) @ right).float() @ right.T
    assert (singular_values - torch.eye(8)).abs().max() < 0.35


@pytest.mark.parametrize("max_batch_size", [2, 0])
def test_training_batch_is_split_on_out_of_memory(tmp_path, max_batch_size):
    model, sizes = nn.ParameterList([torch.zeros(())]), []

    def compute_losses(size):
        if size > max_batch_size:
            raise torch.OutOfMemoryError
        sizes.append(size)
        return {"line": 3 * model[0]}

    settings = TrainingSettings(steps=1, batch_size=8, optimiser="sgd", learning_rate=1)
    if max_batch_size:
        train_model(model, compute_losses, settings, CacheEntry(tmp_path / "state"), 0, "test")
        assert (sizes, model[0].item()) == ([2, 2, 2, 2], pytest.approx(-3))
    else:
        with pytest.raises(TrackTransferError, match="does not fit"):
            train_model(model, compute_losses, settings, CacheEntry(tmp_path / "state"), 0, "test")
