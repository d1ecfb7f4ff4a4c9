"""Predicting flow from a still image, with Im2Flow's target: direction as (sin, cos), and magnitude.

A few videos are far too little to train Im2Flow's U-Net from nothing, so the frozen backbone is the encoder.
"""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from pydantic import BaseModel
from torch import Tensor, nn

from track_transfer.features.views import ImageView, stack_padded
from track_transfer.settings import TrainingSettings
from track_transfer.structures.losses import Losses
from track_transfer.training.loop import train_model
from track_transfer.utils.cache import CacheEntry

WIDTH = 64
# Flow is measured in this share of the image's width, and is cut off there: 30 of Im2Flow's 256 pixels.
FULL_SPEED = 30 / 256
# In evaluation, a pixel moves if it has this fraction of its frame's peak speed.
MOVING_FRACTION, PEAK_QUANTILE = 0.5, 0.99


class HallucinationMetrics(BaseModel):
    """Means over the frames of videos that the model has not seen.

    `endpoint_error` is in % of the image's width, and `zero_flow_error` is that of predicting no motion.
    `moving_precision` is the average precision, in %, of finding the moving pixels by their predicted speed, and
    `center_precision` that of finding them by their distance from the image's center.
    """

    video_count: int
    endpoint_error: float
    zero_flow_error: float
    moving_precision: float
    center_precision: float


class Hallucinator(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.layers = nn.Sequential(
            nn.Dropout(0.2),
            nn.Conv2d(channels, WIDTH, 1),
            nn.GELU(),
            nn.Conv2d(WIDTH, WIDTH, 3, padding=1),
            nn.GELU(),
            nn.Conv2d(WIDTH, WIDTH, 3, padding=2, dilation=2),
            nn.GELU(),
            nn.Conv2d(WIDTH, 3, 1),
        )

    def forward(self, tokens: Tensor, size: Sequence[int]) -> Tensor:
        """B x h x w x C tokens -> B x H x W x 3 codes, for `size` (H, W)."""
        raw = self.layers(tokens.permute(0, 3, 1, 2).float() * tokens.shape[-1] ** 0.5).float()
        raw = F.interpolate(raw, tuple(size), mode="bilinear").permute(0, 2, 3, 1)
        return torch.cat([raw[..., :2].tanh(), (raw[..., 2:] - 3).sigmoid()], -1)

    @torch.no_grad()
    def predict(self, view: ImageView, size: Sequence[int]) -> Tensor:
        """The view's H x W x 2 flow, for `size` (H, W)."""
        tokens = view.tokens()[None].to(next(self.parameters()).device)
        return decode_flow(self(tokens, size))[0].cpu()


def encode_flow(flow: Tensor) -> Tensor:
    """... x H x W x 2 -> ... x H x W x 3: sin, cos, and magnitude from 0 to 1."""
    magnitude = flow.norm(dim=-1, keepdim=True) / (FULL_SPEED * flow.shape[-2])
    return torch.cat([F.normalize(flow, dim=-1).flip(-1), magnitude.clamp(max=1)], -1)


def decode_flow(code: Tensor) -> Tensor:
    return F.normalize(code[..., :2], dim=-1).flip(-1) * code[..., 2:] * FULL_SPEED * code.shape[-2]


def hallucination_loss(predicted: Tensor, target: Tensor) -> Losses:
    """Squared errors of ... x 3 codes. Direction counts by the true magnitude: what is still has none."""
    errors = (predicted - target).square()
    return {"direction": (errors[..., :2].mean(-1) * target[..., 2]).mean(), "magnitude": errors[..., 2].mean()}


def train_hallucinator(
    views: Sequence[ImageView],
    flows: Sequence[Tensor],
    steps: int,
    checkpoint: CacheEntry,
    seed: int,
    device: torch.device,
) -> Hallucinator:
    """From equally sized views and the H x W x 2 flow of each."""
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        model = Hallucinator(views[0].tokens().shape[-1]).to(device)
    settings = TrainingSettings(steps=steps, optimiser="adamw", learning_rate=2e-3)

    def losses(size: int) -> Losses:
        rows = torch.randint(len(views), (size,)).tolist()
        target = encode_flow(torch.stack([flows[row] for row in rows]).to(device))
        return hallucination_loss(
            model(stack_padded([views[row].tokens() for row in rows]).to(device), target.shape[1:3]), target
        )

    train_model(model, losses, settings, checkpoint, seed, "Hallucinator")
    return model


def evaluate_hallucinator(
    model: Hallucinator, views: Sequence[ImageView], flows: Sequence[Tensor], video_count: int
) -> HallucinationMetrics:
    from sklearn.metrics import average_precision_score  # On use, since the import takes half a second.

    height, width, _ = flows[0].shape
    center_prior = -(torch.linspace(-1, 1, height)[:, None] ** 2 + torch.linspace(-1, 1, width) ** 2)
    rows = []
    for view, flow in zip(views, flows, strict=True):
        predicted, speed = model.predict(view, (height, width)), flow.norm(dim=-1)
        is_moving = (speed >= MOVING_FRACTION * speed.quantile(PEAK_QUANTILE)).flatten()
        errors = [float(error.mean()) / width for error in ((predicted - flow).norm(dim=-1), speed)]
        rankings = predicted.norm(dim=-1), center_prior
        rows.append([*errors, *(average_precision_score(is_moving, scores.flatten()) for scores in rankings)])
    endpoint_error, zero_flow_error, moving_precision, center_precision = (100 * torch.tensor(rows).mean(0)).tolist()
    return HallucinationMetrics(
        video_count=video_count,
        endpoint_error=endpoint_error,
        zero_flow_error=zero_flow_error,
        moving_precision=moving_precision,
        center_precision=center_precision,
    )
