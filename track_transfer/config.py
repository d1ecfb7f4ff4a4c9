"""A run's settings. A recipe is a YAML file that overrides the defaults; `section.key=value` overrides a recipe."""

import difflib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import yaml
from pydantic import NonNegativeInt, ValidationError, model_validator

from track_transfer.errors import InputProblemsError, TrackTransferError
from track_transfer.settings import (
    CandidateSettings,
    CrowdSettings,
    DataSettings,
    DetectorSettings,
    FeatureSettings,
    MaskSettings,
    MatchingSettings,
    MiningSettings,
    MistSettings,
    MotionSettings,
    ProposalSettings,
    RcnnSettings,
    SettingsSection,
    TrackingSettings,
    TrainingSettings,
    VotingSettings,
)
from track_transfer.utils.fingerprints import add_dependency

Overrides = Sequence[str] | Mapping[str, object]

# Inside the package in a wheel, beside it in a checkout.
RECIPES = next(path for directory in Path(__file__).parents[:2] if (path := directory / "configs").is_dir())


class Config(SettingsSection):
    seed: NonNegativeInt = 0
    """Of every random choice."""
    data: DataSettings = DataSettings()
    features: FeatureSettings = FeatureSettings()
    proposals: ProposalSettings = ProposalSettings()
    mining: MiningSettings = MiningSettings()
    tracking: TrackingSettings = TrackingSettings()
    matching: MatchingSettings = MatchingSettings()
    voting: VotingSettings = VotingSettings()
    candidates: CandidateSettings = CandidateSettings()
    masks: MaskSettings = MaskSettings()
    detector: DetectorSettings = DetectorSettings()
    crowds: CrowdSettings = CrowdSettings()
    mist: MistSettings = MistSettings()
    rcnn: RcnnSettings = RcnnSettings()
    motion: MotionSettings = MotionSettings()
    training: TrainingSettings = TrainingSettings()

    @model_validator(mode="after")
    def _check_combinations(self) -> Self:
        detector = self.detector
        if self.mist.pretrained and (detector.width or self.mist.channels or not detector.fine_tune):
            raise ValueError("mist.pretrained needs detector.width=null, mist.channels=null and detector.fine_tune")
        if detector.scales and (detector.dense or not self.mist.enabled or not detector.fine_tune):
            raise ValueError("detector.scales needs mist.enabled, detector.fine_tune and detector.dense=false")
        if detector.region_features == "contrast" and (detector.dense or not (self.rcnn.enabled or detector.width)):
            raise ValueError("region_features=contrast needs detector.dense=false and, for MIST, detector.width")
        if self.rcnn.enabled:
            if detector.dense or detector.width or self.mist.enabled or self.motion.source != "none":
                raise ValueError(
                    "rcnn.enabled needs detector.dense=false, detector.width=null, mist.enabled=false "
                    "and motion.source=none"
                )
            if detector.labels == "tags":
                raise ValueError("R-CNN learns from boxes, so it needs detector.labels=transferred")
        elif not self.mist.enabled and (not self.detector.dense or self.detector.labels == "tags"):
            raise ValueError("detector.dense=false and detector.labels=tags need mist.enabled=true")
        if self.motion.source != "none" and self.detector.width is None and not self.detector.fine_tune:
            raise ValueError("the Siamese loss has nothing to train without a neck or detector.fine_tune")
        return self

    @classmethod
    def load(cls, recipe: str | Path) -> Self:
        """A recipe by its name or the path of its file. With `base: NAME` it changes a shipped recipe."""
        shipped = {path.stem: path for path in sorted(RECIPES.glob("*.yaml"))}
        path = shipped.get(str(recipe), Path(recipe))
        if not path.is_file():
            raise TrackTransferError(f"'{recipe}' is neither a file nor one of the recipes: {', '.join(shipped)}.")
        add_dependency(path)
        values = _parse_yaml(path.read_bytes(), str(path)) or {}
        if isinstance(values, dict) and "base" in values:
            if (base := str(values.pop("base"))) not in shipped:
                raise TrackTransferError(f"{path}: the base '{base}' is not one of the recipes: {', '.join(shipped)}.")
            for name, inherited in cls.load(base).model_dump().items():
                override = values.get(name, inherited)
                values[name] = (
                    inherited | override if isinstance(inherited, dict) and isinstance(override, dict) else override
                )
        return cls._validate_values(values, f"{path}: ")

    def with_overrides(self, overrides: Overrides) -> Self:
        """A copy changed by `section.key=value` strings, or by a mapping from `section.key` to values."""
        values = self.model_dump()
        for name, value in overrides.items() if isinstance(overrides, Mapping) else map(_parse_override, overrides):
            if name not in self.list_setting_names():
                raise TrackTransferError(self._describe_unknown_setting(name))
            section, _, key = name.rpartition(".")
            (values[section] if section else values)[key] = value
        return self._validate_values(values)

    def dump_sections(self, *sections: str) -> dict[str, Any]:
        """These sections as JSON values, to fingerprint a result by."""
        return self.model_dump(mode="json", include=set(sections))

    @classmethod
    def list_setting_names(cls) -> list[str]:
        names = []
        for section, value in cls():
            names += [f"{section}.{key}" for key, _ in value] if isinstance(value, SettingsSection) else [section]
        return names

    @classmethod
    def _validate_values(cls, values: object, source: str = "") -> Self:
        try:
            return cls.model_validate(values)
        except ValidationError as error:
            problems = []
            for problem in error.errors():
                name = ".".join(map(str, problem["loc"]))
                wrong_value = f"{name}: {problem['msg']}, not {problem['input']!r}." if name else problem["msg"]
                problems.append(
                    source
                    + (cls._describe_unknown_setting(name) if problem["type"] == "extra_forbidden" else wrong_value)
                )
            raise InputProblemsError(problems) from None

    @classmethod
    def _describe_unknown_setting(cls, name: str) -> str:
        names, key = cls.list_setting_names(), name.rpartition(".")[2]
        same_key = [known for known in names if known.endswith(f".{key}")]
        closest = difflib.get_close_matches(name, same_key or [*names, *cls.model_fields], n=1, cutoff=0)
        return f"There is no setting '{name}'. Did you mean '{closest[0]}'?"


def _parse_override(text: str) -> tuple[str, object]:
    name, equals, value = text.partition("=")
    if not equals:
        raise TrackTransferError(f"A setting is changed with section.key=value, not '{text}'.")
    # Class names stay as typed, also if they look like numbers.
    return name.strip(), _parse_yaml(value, text, as_text=name.strip() == "data.classes")


def _parse_yaml(content: str | bytes, source: str, as_text: bool = False) -> object:
    try:
        return yaml.load(content, yaml.BaseLoader if as_text else yaml.SafeLoader)
    except yaml.YAMLError as error:
        raise TrackTransferError(f"{source}: not valid YAML: {error}") from None
