"""R-CNN's two linear models: an SVM with hard negative mining, and ridge regression of boxes.

scikit-learn is loaded on use, since every command would wait half a second for it.
"""

import warnings

import torch
from torch import Tensor

# The published costs and penalties assume features of this mean length.
MEAN_NORM = 20.0
POSITIVE_WEIGHT = 2.0
BIAS_FEATURE = 10.0
HARD_MARGIN, EVICTION_MARGIN = -1.0001, -1.2
MAX_PENDING_COUNT = 2000
RIDGE = 1000.0


class HardNegativeSvm:
    """One class's SVM, trained by one pass of hard negative mining over the images.

    `weights` (D) and `bias` apply to features as they are given; `scale` brings those to the published length.
    """

    def __init__(self, positives: Tensor, scale: float, cost: float) -> None:
        self.positives, self.scale, self.cost = positives, scale, cost
        self.weights, self.bias = torch.zeros(positives.shape[1]), 0.0
        self.hard_negatives, self.pending_negatives = positives[:0], list[Tensor]()
        self.is_fitted = False

    def compute_margins(self, features: Tensor) -> Tensor:
        """N x D -> N."""
        return features @ self.weights + self.bias

    def add_hard_negatives(self, features: Tensor, is_negative: Tensor) -> None:
        """Queue the rows of N x D `features` that are in the mask `is_negative` (N) and violate the margin."""
        self.pending_negatives.append(features[is_negative & (self.compute_margins(features) > HARD_MARGIN)])
        if not self.is_fitted or sum(map(len, self.pending_negatives)) > MAX_PENDING_COUNT:
            self.refit()

    def refit(self) -> None:
        from sklearn.exceptions import ConvergenceWarning
        from sklearn.svm import LinearSVC

        if not any(map(len, self.pending_negatives)):
            return
        negatives = torch.cat([self.hard_negatives, *self.pending_negatives])
        features = torch.cat([self.positives, negatives]).double() * self.scale
        svm = LinearSVC(
            C=self.cost, loss="hinge", class_weight={1: POSITIVE_WEIGHT}, intercept_scaling=BIAS_FEATURE, random_state=0
        )
        with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):  # Approximate weights suffice.
            svm.fit(features.numpy(), [1] * len(self.positives) + [0] * len(negatives))
        self.weights, self.bias = torch.from_numpy(svm.coef_[0] * self.scale).float(), float(svm.intercept_[0])
        self.hard_negatives = negatives[self.compute_margins(negatives) >= EVICTION_MARGIN]
        self.pending_negatives, self.is_fitted = [], True


def compute_norm_scale(norms: Tensor) -> float:
    """The factor that gives features of these lengths the published mean length."""
    return MEAN_NORM / max(float(norms.mean()), 1e-9)


def fit_box_regression(pooled: Tensor, offsets: Tensor) -> tuple[Tensor, Tensor]:
    """The weights (4 x D) and biases (4) that take N x D features to N x 4 offsets.

    R-CNN whitens the offsets first and undoes that afterwards, which changes nothing when all four share one penalty.
    """
    from sklearn.linear_model import Ridge

    scale = compute_norm_scale(pooled.norm(dim=1))
    ridge = Ridge(RIDGE).fit((pooled * scale).numpy(), offsets.numpy())
    return torch.from_numpy(ridge.coef_ * scale).float(), torch.from_numpy(ridge.intercept_).float()
