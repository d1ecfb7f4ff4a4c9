"""Class-agnostic candidate boxes: the label sources rank them, and the region classifier scores them."""

from dataclasses import dataclass
from typing import Self

from torch import Tensor

from track_transfer.structures.tensor_table import TensorTable
from track_transfer.utils.cache import Tensors

# In field order.
STORED_KEYS = ("boxes", "objectness", "embeddings", "calibration")


@dataclass(frozen=True)
class Candidates(TensorTable):
    """K `boxes` (K x 4, in fractions of the image) with the log prior that each is an object (`objectness`, K).

    `embeddings` (K x E) lie in a text encoder's space, and `calibration` (K x 2) holds the shift and scale that turn
    their cosine with a text into a logit. E is 0 for candidates that no such model produced.
    """

    boxes: Tensor
    objectness: Tensor
    embeddings: Tensor
    calibration: Tensor

    def compute_text_logits(self, queries: Tensor) -> Tensor:
        """Q x E unit-length text embeddings -> K x Q."""
        return (self.embeddings.float() @ queries.T + self.calibration[:, :1]) * self.calibration[:, 1:]

    def to_tensors(self) -> Tensors:
        return dict(zip(STORED_KEYS, vars(self).values(), strict=True)) | {"embeddings": self.embeddings.half()}

    @classmethod
    def from_tensors(cls, stored: Tensors) -> Self:
        return cls(*(stored[key] for key in STORED_KEYS))
