"""The user's own label sources. A run stores their names and keys, and the cache their scores."""

from collections.abc import Sequence
from dataclasses import dataclass
from hashlib import sha256
from typing import Protocol, get_args

import torch
from torch import Tensor

from track_transfer.errors import TrackTransferError
from track_transfer.features.image_dataset import ImageDataset
from track_transfer.label_sources.candidate_bank import CandidateBank
from track_transfer.labeling.source_evidence import CandidateSource
from track_transfer.labeling.source_fusion import USER_SOURCE_NAME
from track_transfer.settings import SourceName

MASK_SOURCE_NAME = "masks"
RESERVED_NAMES = (*get_args(SourceName), USER_SOURCE_NAME, MASK_SOURCE_NAME)


class CustomSource(CandidateSource, Protocol):
    @property
    def key(self) -> str:
        """Identifies the source's code, weights and settings. Scores are reused until it changes."""


@dataclass(frozen=True)
class CachedSource:
    """Without `source`, as on the command line, it serves the scores that the cache holds."""

    name: str
    key: str
    source: CustomSource | None

    def score_candidates(self, dataset: ImageDataset, bank: CandidateBank) -> Tensor:
        layout = bank.image_indices, bank.class_indices, sha256(bank.boxes.numpy().tobytes()).hexdigest()
        entry = dataset.extractor.cache.get_entry("source scores", self.name, self.key, dataset.key, layout)
        return entry.get_or_compute(lambda: {"support": self._compute_support(dataset, bank)})["support"]

    def _compute_support(self, dataset: ImageDataset, bank: CandidateBank) -> Tensor:
        if self.source is None:
            raise TrackTransferError(
                f"The run uses the custom label source '{self.name}', whose scores for these inputs are not cached. "
                "In Python, call tt.transfer(RUN, sources=[...]) with it, or with sources=[] to remove it."
            )
        support = torch.as_tensor(self.source.score_candidates(dataset, bank)).detach().cpu().float()
        shapes = tuple(bank.name_logits.shape), (*bank.objectness.shape, 1)
        if support.shape not in shapes:
            raise TrackTransferError(
                f"The scores of the source '{self.name}' must have the shape {shapes[0]} or {shapes[1]}; "
                f"got {tuple(support.shape)}."
            )
        support = support.where(bank.is_valid[..., None], 1)
        if len(invalid := support[~((support >= 0) & (support <= 1))]):
            raise TrackTransferError(f"The scores of the source '{self.name}' must be in 0..1; got {invalid[0]:g}.")
        return support


def get_source_keys(sources: Sequence[CustomSource]) -> dict[str, str]:
    """By name. Raises an error if a source does not follow the protocol, or its name is in use."""
    keys: dict[str, str] = {}
    for source in sources:
        has_strings = all(isinstance(getattr(source, field, None), str) for field in ("name", "key"))
        if not (has_strings and hasattr(source, "score_candidates")):
            raise TrackTransferError(
                f"Each of sources needs the strings name and key, and the method score_candidates; got {source!r}."
            )
        if source.name in (*RESERVED_NAMES, *keys):
            raise TrackTransferError(f"The source name '{source.name}' is already in use. Choose another.")
        keys[source.name] = source.key
    return keys
