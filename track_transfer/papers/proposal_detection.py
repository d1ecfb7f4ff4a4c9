"""What the detectors that score region proposals share."""

from collections.abc import Callable, Sequence
from typing import Literal

import numpy as np
from pydantic import PositiveInt
from torch import Tensor

from track_transfer.detectors.backbone_detector import Spec
from track_transfer.features.extractor import FeatureExtractor
from track_transfer.features.views import ImageView, make_array_view
from track_transfer.papers.selective_search import SelectiveSearch
from track_transfer.proposals.propose import Proposer, TokenGrouping
from track_transfer.settings import Pixels, ProposalSettings
from track_transfer.structures.boxes import Detections


class ProposalSpec(Spec):
    method: Literal["grouping", "selective_search", "selectivesearch_package"]
    long_side: Pixels
    count: PositiveInt

    def to_settings(self) -> ProposalSettings:
        return ProposalSettings(**self.model_dump())


def create_proposer(settings: ProposalSettings) -> Proposer:
    return TokenGrouping(settings) if settings.method == "grouping" else SelectiveSearch(settings)


def detect_on_proposals(
    score_proposals: Callable[[ImageView, Tensor, float], Detections],
    images: Sequence[np.ndarray],
    extractor: FeatureExtractor,
    spec: ProposalSpec,
    min_score: float,
) -> list[Detections]:
    """`score_proposals` works in fractions of an image; the result is in pixels."""
    proposer = create_proposer(spec.to_settings())
    views = (make_array_view(image, extractor) for image in images)
    return [
        score_proposals(view, proposer(view.pixels, view.tokens), min_score).rescale((1, 1), view.size)
        for view in views
    ]
