"""Converting a coarse map of token scores to masks and boxes."""

from dataclasses import dataclass

import cv2
import numpy as np
import torch
import torch.nn.functional as F
from scipy import ndimage
from torch import Tensor

from track_transfer.structures.boxes import get_size, rescale_boxes

PALETTE_SIZE = 24
COLOR_SIGMA = 6.0  # In Lab units.
LIGHTNESS_WEIGHT = 0.5
# The colors of a low-contrast image, such as a gray one taken at night, are stretched toward a typical deviation.
TYPICAL_DEVIATION, MAX_STRETCH = 25.0, 5.0
SPATIAL_SIGMA = 1.5  # In cells.
FILTER_WEIGHT = 0.7
MAX_THRESHOLD_FRACTION = 0.8


@dataclass(frozen=True)
class ConnectedComponents:
    """The connected components of a thresholded map, by descending mass.

    `boxes` is N x 4 in fractions of the image, `masses` is N (the summed score, as a share of the image), and
    `labels` is H x W: each pixel's row in `boxes`, or -1.
    """

    boxes: Tensor
    masses: Tensor
    labels: Tensor

    def compute_means(self, values: Tensor) -> Tensor:
        """The mean of H x W values over each component: N."""
        labels, bins = self.labels.flatten() + 1, len(self.boxes) + 1
        return (labels.bincount(values.flatten(), bins) / labels.bincount(minlength=bins))[1:].float()


def upsample_scores(scores: Tensor, reference: Tensor) -> Tensor:
    """h x w -> H x W, the first two dimensions of `reference`."""
    return F.interpolate(scores[None, None].float(), reference.shape[:2], mode="bilinear")[0, 0]


def upsample_edge_aware(scores: Tensor, colors: Tensor) -> Tensor:
    """Upsample h x w scores to the H x W of the uint8 H x W x 3 `colors`, so that they change where colours do.

    Tokens next to an object score almost as high as it does. A joint bilateral filter removes that halo, by averaging
    each pixel with nearby ones of its colour. Assigning pixels to a small palette turns the filter into plain blurs.
    """
    upsampled = upsample_scores(scores, colors).numpy()
    membership = _compute_palette_weights(colors.numpy())

    def sum_over_similar(weighted: np.ndarray) -> np.ndarray:
        coarse = cv2.resize(weighted, scores.shape[::-1], interpolation=cv2.INTER_AREA)
        blurred = cv2.resize(cv2.GaussianBlur(coarse, (0, 0), SPATIAL_SIGMA), upsampled.shape[::-1])
        return np.einsum("ijk,ijk->ij", blurred, membership)

    filtered = sum_over_similar(membership * upsampled[..., None]) / (sum_over_similar(membership) + 1e-9)
    return torch.from_numpy(FILTER_WEIGHT * filtered + (1 - FILTER_WEIGHT) * upsampled)


def find_components(scores: Tensor, threshold: float) -> ConnectedComponents:
    """The components of an H x W map above `threshold`."""
    component_ids, count = ndimage.label(scores.numpy() > threshold)
    return measure_components(component_ids, count, scores)


def find_nonempty_components(scores: Tensor, threshold: float) -> ConnectedComponents:
    """Lowers `threshold` if necessary, so that there is at least one component. `scores` must be positive."""
    return find_components(scores, min(threshold, MAX_THRESHOLD_FRACTION * float(scores.max())))


def measure_components(component_ids: np.ndarray, count: int, scores: Tensor) -> ConnectedComponents:
    """`component_ids` is H x W: 0 for background, and from 1 to `count` within the components."""
    corners = [[xs.start, ys.start, xs.stop, ys.stop] for ys, xs in ndimage.find_objects(component_ids)]
    boxes = rescale_boxes(torch.tensor(corners).float().reshape(count, 4), get_size(scores), (1, 1))
    labels = torch.from_numpy(component_ids).long()
    masses = labels.flatten().bincount(scores.flatten(), count + 1)[1:].float() / scores.numel()
    order = masses.argsort(descending=True, stable=True)
    return ConnectedComponents(boxes[order], masses[order], torch.cat([torch.tensor([-1]), order.argsort()])[labels])


def _compute_palette_weights(pixels: np.ndarray) -> np.ndarray:
    """H x W x 3 RGB -> H x W x K: how much each pixel belongs to each of a few colours."""
    # Pixels run along the last axis, where arithmetic vectorises.
    lab = cv2.cvtColor(pixels, cv2.COLOR_RGB2LAB).reshape(-1, 3).T.astype(np.float32, order="C")
    lab[0] *= LIGHTNESS_WEIGHT
    lab -= lab.mean(1, keepdims=True)
    lab *= np.clip(TYPICAL_DEVIATION / (lab.var(1).sum() ** 0.5 + 1e-6), 1, MAX_STRETCH) / COLOR_SIGMA
    palette = _select_palette(lab[:, ::7].copy())
    # A softmax of -distance² / 2, in which the pixel's squared norm cancels.
    logits = torch.from_numpy(palette @ lab - (palette**2).sum(1, keepdims=True) / 2)
    # Without the clamp, far colours give denormal numbers, which are slow.
    weights = logits.sub_(logits.amax(0)).clamp_(min=-30).exp_()
    return cv2.transpose(weights.div_(weights.sum(0)).numpy()).reshape(*pixels.shape[:2], -1)


def _select_palette(colors: np.ndarray) -> np.ndarray:
    """K x 3 of the 3 x N `colors`, by farthest-point sampling, so that a small object's color is included."""
    distances, palette = ((colors - colors[:, :1]) ** 2).sum(0), []
    for _ in range(PALETTE_SIZE):
        palette.append(colors[:, distances.argmax()])
        distances = np.minimum(distances, ((colors - palette[-1][:, None]) ** 2).sum(0))
    return np.stack(palette)
