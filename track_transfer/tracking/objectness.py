"""Objectness from appearance: a token classifier trained on the frames with reliable motion.

Flow alone fails on sky and water, and whenever the object rests or the camera follows it.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from track_transfer.features.ridge_classifier import (
    RidgeClassifier,
    RidgeStatistics,
    compute_score_range,
    normalize_scores,
)
from track_transfer.features.score_maps import upsample_edge_aware
from track_transfer.parallel import parallel_stream
from track_transfer.tracking.analysis import AnalyzedVideo, Segment
from track_transfer.utils.sampling import sample_evenly

CONFIDENT_SPEED = 0.5  # In pixels of flow.
CONFIDENT_CONTRAST = 3.0
MOVING_THRESHOLD, STATIC_THRESHOLD = 0.5, 0.15
# The weight of the center prior relative to a frame with reliable motion. It dominates only if no frame has any.
PRIOR_WEIGHT = 0.03
SEGMENTS_PER_VIDEO = 4
GENERIC_RIDGE = 3e-3
OBJECT, BACKGROUND = 0.65, 0.5
# A frame's score range is at least this fraction of the shot's, so a frame without the object yields no detection.
PEAK_FLOOR = 0.75


def compute_motion_evidence(speeds: Tensor) -> tuple[Tensor, Tensor]:
    """From T x h x w speeds: each cell's normalized motion (T x h x w) and each frame's reliability (T), in 0..1.

    Motion at the border lowers the reliability: it usually means that the camera model was fitted to the object.
    """
    flat = speeds.flatten(1)
    background, peak = flat.median(1).values, flat.topk(max(3, flat.shape[1] // 50)).values.mean(1)
    moving = normalize_scores(speeds, background, peak).clamp(0, 1)
    border = torch.ones(speeds.shape[1:], dtype=torch.bool)
    border[1:-1, 1:-1] = False
    mask = (moving > MOVING_THRESHOLD).float()
    on_border = mask[:, border].mean(1) / mask.mean((1, 2)).clamp(min=1e-6)
    is_confident = (peak - background > CONFIDENT_SPEED) & (peak > CONFIDENT_CONTRAST * background)
    return moving, is_confident * (1 - on_border).clamp(min=0) ** 2


def fit_objectness(videos: Sequence[AnalyzedVideo]) -> RidgeClassifier:
    """One model of moving versus static tokens, over all the videos that have something to track."""

    def compute_video_statistics(video: AnalyzedVideo) -> RidgeStatistics:
        segments = sample_evenly(range(len(video.shots)), SEGMENTS_PER_VIDEO)
        return RidgeStatistics.sum(
            [_compute_motion_statistics(video.load_segment(index)) * (1 / len(segments)) for index in segments]
        )

    return RidgeStatistics.sum(parallel_stream(compute_video_statistics, videos, "Objectness")).fit(GENERIC_RIDGE)


def compute_object_scores(segment: Segment, objectness: RidgeClassifier) -> Tensor:
    """T x H x W scores, about 1 on the object, from a discriminative model fitted to this shot alone."""
    tokens = segment.features.tokens
    moving, reliability = compute_motion_evidence(segment.speeds)
    # In reliable frames, the scores of static cells are halved.
    seeds = _normalize_within_shot(objectness(tokens)) * (
        1 - reliability[:, None, None] * (MOVING_THRESHOLD - moving).clamp(min=0)
    )
    model = RidgeStatistics.from_masks(tokens, seeds > OBJECT, seeds < BACKGROUND).fit()
    pairs = zip(_normalize_within_shot(model(tokens)), segment.features.colors, strict=True)
    return torch.stack([upsample_edge_aware(scores, colors) for scores, colors in pairs])


def _compute_motion_statistics(segment: Segment) -> RidgeStatistics:
    tokens = segment.features.tokens
    moving, reliability = compute_motion_evidence(segment.speeds)
    motion = RidgeStatistics.from_masks(tokens, moving > MOVING_THRESHOLD, moving < STATIC_THRESHOLD, reliability)
    return (motion + RidgeStatistics.from_center_prior(tokens) * PRIOR_WEIGHT) * (1 / len(tokens))


def _normalize_within_shot(scores: Tensor) -> Tensor:
    background, peak = compute_score_range(scores)
    contrast = peak - background
    return normalize_scores(scores, background, background + contrast.clamp(min=PEAK_FLOOR * contrast.quantile(0.8)))
