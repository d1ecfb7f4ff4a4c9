"""The base class of the detectors that are one backbone and one network."""

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Literal, Self

import numpy as np
import torch
from pydantic import BaseModel, ConfigDict, PositiveInt
from torch import Tensor, nn

from track_transfer.detectors.detector import DEFAULT_SCORE_THRESHOLD, MIN_SCORE
from track_transfer.detectors.storage import write_detector
from track_transfer.features.backbone import Backbone
from track_transfer.features.extractor import FeatureExtractor
from track_transfer.parallel.serialization import WorkerState
from track_transfer.settings import FeatureSettings, Pixels, UnitInterval
from track_transfer.structures.boxes import Detections, Size
from track_transfer.utils.cache import Cache, Tensors, get_default_cache_directory


class Spec(BaseModel):
    """Field names are keys of detector.json: a change needs a migration."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False)


class FeatureSpec(Spec):
    backbone: str
    long_side: Pixels
    tiles: PositiveInt | None
    precision: Literal["auto", "float32"]
    conv_stride: Literal[8, 16]

    def to_settings(self) -> FeatureSettings:
        return FeatureSettings(weights="random", **self.model_dump())


class DetectorSpec(Spec):
    features: FeatureSpec
    nms: UnitInterval
    merge: bool
    score_thresholds: tuple[UnitInterval, ...] | None = None

    def get_inference_settings(self) -> FeatureSettings:
        return self.features.to_settings()

    @property
    def uses_raw_tokens(self) -> bool:
        """Whether the backbone's tokens keep their magnitudes, and are not scaled to unit length."""
        return False


@dataclass(frozen=True)
class BackboneDetector[SpecType: DetectorSpec, NetworkType: nn.Module](WorkerState):
    classes: tuple[str, ...]
    extractor: FeatureExtractor
    network: NetworkType
    spec: SpecType

    kind: ClassVar[str]
    spec_type: ClassVar[type[DetectorSpec]]

    @classmethod
    @abstractmethod
    def build_network(cls, spec: SpecType, channels: int, class_count: int, weights: str) -> NetworkType:
        """An untrained network. `weights` is the value of `features.weights`, for layers taken from the backbone."""

    @abstractmethod
    def __call__(self, images: Sequence[np.ndarray], min_score: float = MIN_SCORE) -> list[Detections]: ...

    @classmethod
    def make_spec(cls, sections: Mapping[str, Any]) -> SpecType:
        """Select this kind's values from the settings, given as `Config.model_dump()`."""
        mist = sections["mist"] if sections["mist"]["enabled"] else None
        return cls.spec_type.model_validate({**sections, **sections["detector"], "mist": mist})  # type: ignore[return-value]

    @property
    def score_thresholds(self) -> tuple[float, ...]:
        return self.spec.score_thresholds or (DEFAULT_SCORE_THRESHOLD,) * len(self.classes)

    @property
    def image_side(self) -> int:
        return self.extractor.image_side

    @property
    def batch_size(self) -> int:
        return self.extractor.batch_size

    def get_image_size(self, size: Size) -> Size:
        return self.extractor.get_image_size(size)

    def move_to(self, device: torch.device) -> None:
        self.extractor.move_to(device)
        self.network.to(device)

    def get_weights(self) -> Tensors:
        """The backbone is included, so that a saved detector loads without a download."""
        return _collect_modules(self.extractor.backbone, self.network).state_dict()

    def save(self, directory: Path) -> None:
        write_detector(directory, self.kind, self.classes, self.spec, self.get_weights())

    @classmethod
    def restore(
        cls, classes: tuple[str, ...], values: Mapping[str, Any], weights: Mapping[str, Tensor], device: torch.device
    ) -> Self:
        """From a saved spec's `values`. Raises ValueError or RuntimeError if they do not match `weights`."""
        spec: SpecType = cls.spec_type.model_validate(values)  # type: ignore[assignment]
        backbone = Backbone(spec.features.backbone, "random", spec.features.conv_stride)
        backbone.unit_length = not spec.uses_raw_tokens
        network = cls.build_network(spec, backbone.channels, len(classes), "random")
        _collect_modules(backbone, network).load_state_dict(weights)
        # Detection neither reads nor writes the cache.
        cache = Cache(get_default_cache_directory())
        extractor = FeatureExtractor(spec.get_inference_settings(), device, cache, backbone)
        return cls(classes, extractor, network.to(device).eval(), spec)


def _collect_modules(backbone: Backbone, network: nn.Module) -> nn.Module:
    return nn.ModuleDict({"backbone": backbone, "network": network})
