"""What a stage reports when it ends."""

from pathlib import Path
from typing import Literal

from pydantic import BaseModel


class Estimate(BaseModel):
    """A proportion, with its 80% confidence interval."""

    value: float
    low: float
    high: float

    def __str__(self) -> str:
        return f"{self.value:.0%} ({self.low:.0%} to {self.high:.0%})"


class ClassQuality(BaseModel):
    """One class's entry in quality.json. `precision` and `recall` need boxes from the user."""

    rating: Literal["good", "unverified", "poor"]
    reason: str
    next_step: str
    suggested_images: list[str] = []
    precision: Estimate | None = None
    recall: Estimate | None = None


class ClassSummary(BaseModel):
    """`boxes` counts mined regions after `mine`. `clips_rejected` maps a video's name to the reason.

    `source_weights` says how much each label source counted in ranking the candidates, and `tag_auc` how well they
    predict held-out tags. `wrong_tags` and `missing_tags` name the images that seem to lack, or to show, the class.
    """

    name: str
    images: int
    boxes: int
    clips_used: list[str] = []
    clips_rejected: dict[str, str] = {}
    note: str = ""
    source_weights: dict[str, float] = {}
    tag_auc: float | None = None
    wrong_tags: list[str] = []
    missing_tags: list[str] = []
    quality: ClassQuality | None = None


class Summary(BaseModel):
    """`path` is the stage's main result, and `skipped` names the images that could not be read."""

    path: Path
    classes: list[ClassSummary]
    skipped: list[str] = []
    notes: list[str] = []
