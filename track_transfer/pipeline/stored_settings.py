"""A run's settings as run.json stores them: a shipped recipe's name, and the user's overrides."""

from collections.abc import Mapping
from functools import cached_property
from os import PathLike
from pathlib import Path
from typing import Any, Self

import yaml
from pydantic import BaseModel, ConfigDict

from track_transfer.config import RECIPES, Config, Overrides

Recipe = str | PathLike[str] | Config
DEFAULT_RECIPE = "default"
WEIGHTS_SETTING = "features.weights"
NAMED_WEIGHTS = ("pretrained", "random")


class StoredSettings(BaseModel):
    """`overrides` maps `section.key` to JSON values. Every other setting follows the recipe of today's release."""

    model_config = ConfigDict(frozen=True)

    recipe: str = DEFAULT_RECIPE
    overrides: dict[str, Any] = {}

    @classmethod
    def from_recipe(cls, recipe: Recipe) -> Self:
        """A recipe file or a Config becomes overrides of its base recipe, so the run outlives the file."""
        if isinstance(recipe, Config):
            return cls()._record_config(recipe, set())
        if str(recipe) in {path.stem for path in RECIPES.glob("*.yaml")}:
            return cls(recipe=str(recipe))
        config = Config.load(Path(recipe))
        values = yaml.safe_load(Path(recipe).read_bytes()) or {}
        return cls(recipe=values.get("base", DEFAULT_RECIPE))._record_config(config, set(flatten_settings(values)))

    @cached_property
    def config(self) -> Config:
        return Config.load(self.recipe).with_overrides(self.overrides)

    def with_overrides(self, overrides: Overrides) -> Self:
        names = overrides if isinstance(overrides, Mapping) else [text.partition("=")[0].strip() for text in overrides]
        return self._record_config(self.config.with_overrides(overrides), {*self.overrides, *names})

    def _record_config(self, config: Config, explicit_names: set[str]) -> Self:
        """An explicit setting is stored even if it equals the recipe's value, which a later release may change."""
        base, values = (
            flatten_settings(source.model_dump(mode="json")) for source in (Config.load(self.recipe), config)
        )
        if values[WEIGHTS_SETTING] not in NAMED_WEIGHTS:
            values[WEIGHTS_SETTING] = str(Path(values[WEIGHTS_SETTING]).expanduser().absolute())
        overrides = {name: value for name, value in values.items() if name in explicit_names or value != base[name]}
        return type(self)(recipe=self.recipe, overrides=overrides)


def flatten_settings(values: Mapping[str, Any]) -> dict[str, Any]:
    """Nested sections as one mapping from `section.key` to values."""
    flat: dict[str, Any] = {}
    for name, value in values.items():
        is_section = isinstance(value, Mapping)
        flat |= (
            {f"{name}.{key}": item for key, item in flatten_settings(value).items()} if is_section else {name: value}
        )
    return flat
