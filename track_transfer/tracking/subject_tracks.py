"""Candidate tracks of a shot's one subject: paths through the components of its score maps, at three thresholds."""

from dataclasses import replace

import cv2
import numpy as np
import torch
from torch import Tensor

from track_transfer.features.score_maps import ConnectedComponents, find_components, upsample_scores
from track_transfer.structures.boxes import pairwise_iou
from track_transfer.tracking.analysis import Segment
from track_transfer.tracking.objectness import compute_motion_evidence
from track_transfer.tracking.tracks import Tracks

# The mask thresholds (default, tight and loose), each with its prior weight.
MASK_THRESHOLDS = {0.52: 1.0, 0.66: 0.8, 0.4: 0.7}
MAX_OBJECTS = 3
COMPONENTS_PER_FRAME = 5
MIN_MASS_FRACTION = 0.05
CONTINUITY = 1.0


def track_subject(segment: Segment, shot: int, scores: Tensor, count: int) -> Tracks:
    """`count` tracks through the T x H x W object scores, the likeliest first.

    A box's quality falls with its object's rank. Among one object's thresholds, it favors the sharpest outline.
    """
    moving, reliability = compute_motion_evidence(segment.speeds)
    motion = [weight * upsample_scores(cells, scores[0]) for cells, weight in zip(moving, reliability, strict=True)]
    gradients = [
        (_compute_gradient(frame.numpy()), _compute_gradient(cv2.cvtColor(colors.numpy(), cv2.COLOR_RGB2LAB)))
        for frame, colors in zip(scores, segment.features.colors, strict=True)
    ]
    paths = [_find_object_paths(scores, threshold, motion, gradients) for threshold in MASK_THRESHOLDS]
    boxes, sharpness = (torch.stack(parts, 1) for parts in zip(*paths, strict=True))
    priors = torch.tensor(list(MASK_THRESHOLDS.values()))[:, None] / torch.arange(1, MAX_OBJECTS + 1)
    quality = priors * sharpness
    # The best box of each rank gets that rank's full prior.
    quality = (priors[0] * quality / quality.amax(1, keepdim=True).clamp(min=1e-9)).flatten(1)
    best = quality.mean(0).argsort(descending=True, stable=True)[:count]
    shots = torch.full_like(segment.frames, shot)
    return Tracks(segment.frames, shots, boxes.flatten(1, 2)[:, best], quality[:, best], quality[:, best].argmax(1))


def _find_object_paths(
    scores: Tensor, threshold: float, motion: list[Tensor], gradients: list[tuple[Tensor, Tensor]]
) -> tuple[Tensor, Tensor]:
    """The T x MAX_OBJECTS x 4 boxes of disjoint paths, and the sharpness of each, which is 0 where a path is empty."""
    components = [find_components(frame, threshold) for frame in scores]
    candidates = _stack_candidates([frame.boxes for frame in components])
    sharpness = _stack_candidates(list(map(compute_outline_sharpness, components, gradients, strict=True)))
    candidate_scores = _stack_candidates(
        [
            frame.masses.sqrt() * (1 + frame.compute_means(cells))
            for frame, cells in zip(components, motion, strict=True)
        ]
    )
    candidate_scores /= candidate_scores.amax(1, keepdim=True).clamp(min=1e-9)
    candidate_scores[candidate_scores < MIN_MASS_FRACTION**0.5] = 0
    rows, path_boxes, path_sharpness = torch.arange(len(scores)), [], []
    for _ in range(MAX_OBJECTS):
        path = find_viterbi_path(candidates, candidate_scores)
        path_boxes.append(candidates[rows, path])
        path_sharpness.append(sharpness[rows, path] * (candidate_scores[rows, path] > 0))
        candidate_scores[rows, path] = 0
    return torch.stack(path_boxes, 1), torch.stack(path_sharpness, 1)


def compute_outline_sharpness(components: ConnectedComponents, gradients: tuple[Tensor, ...]) -> Tensor:
    """N positive values: the product of the H x W `gradients`' means along the outline of each component."""
    labels, kernel = components.labels.float().numpy(), np.ones((2, 2), np.uint8)
    dilated = cv2.dilate(labels, kernel)
    outlines = torch.from_numpy(np.where(dilated != cv2.erode(labels, kernel), dilated, -1)).long()
    means = torch.stack(list(map(replace(components, labels=outlines).compute_means, gradients)))
    # A component that fills the frame has no outline.
    return means.prod(0).nan_to_num().clamp(min=1e-6)


def find_viterbi_path(boxes: Tensor, candidate_scores: Tensor) -> Tensor:
    """Viterbi: one of B boxes in each of T frames, maximizing the scores plus the IoU of consecutive boxes.

    `boxes` is T x B x 4 and `candidate_scores` is T x B, with 0 for padding.
    """
    boxes = boxes * (candidate_scores > 0)[..., None]
    totals, backpointers = candidate_scores[0], []
    for row in range(1, len(boxes)):
        totals, backpointer = (totals[:, None] + CONTINUITY * pairwise_iou(boxes[row - 1], boxes[row])).max(0)
        totals = totals + candidate_scores[row]
        backpointers.append(backpointer)
    path = [totals.argmax()]
    for backpointer in reversed(backpointers):
        path.append(backpointer[path[-1]])
    return torch.stack(path[::-1])


def _compute_gradient(image: np.ndarray) -> Tensor:
    """H x W, or H x W x C -> the H x W gradient magnitudes."""
    derivatives = np.dstack([cv2.Sobel(image, cv2.CV_32F, 1, 0), cv2.Sobel(image, cv2.CV_32F, 0, 1)])
    return torch.from_numpy(np.linalg.norm(derivatives, axis=2))


def _stack_candidates(frames: list[Tensor]) -> Tensor:
    """Each frame's first COMPONENTS_PER_FRAME rows, padded with zeros."""
    padding = frames[0].new_zeros(COMPONENTS_PER_FRAME, *frames[0].shape[1:])
    return torch.stack([torch.cat([rows, padding])[:COMPONENTS_PER_FRAME] for rows in frames])
