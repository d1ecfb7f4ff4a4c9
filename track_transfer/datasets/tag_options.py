"""The options that settle an ambiguous source of tags. cli/options.py has the help text of each."""

from typing import Literal

from pydantic import BaseModel, ConfigDict, Field, FiniteFloat, PositiveInt


class TagOptions(BaseModel):
    """None leaves a choice to the reader, which stops with an error where the input is ambiguous."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    image_column: str | None = Field(default=None, min_length=1)
    tag_column: str | None = Field(default=None, min_length=1)
    tag_separator: str | None = Field(default=None, min_length=1)
    confidence_column: str | None = Field(default=None, min_length=1)
    min_confidence: FiniteFloat | None = None
    negative_tags: str | None = None
    untagged_tags: str | None = None
    unlisted_images: Literal["label", "skip"] | None = None
    class_depth: PositiveInt | None = None
    group_column: str | None = Field(default=None, min_length=1)
    fps: FiniteFloat | None = Field(default=None, gt=0)
    gaps: Literal["negative", "unknown"] | None = None
    time_unit: Literal["seconds", "milliseconds", "frames"] | None = None
