"""The default detector: the region classifier and the dense head, whose detections support each other."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, ClassVar, Self

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from track_transfer.detectors.dense_detector import DenseDetector, DenseSpec
from track_transfer.detectors.detector import MIN_SCORE, OnnxCore
from track_transfer.detectors.nms import apply_static_nms
from track_transfer.detectors.region_classifier import RegionClassifier, suppress_nested
from track_transfer.detectors.storage import write_detector
from track_transfer.parallel.serialization import WorkerState
from track_transfer.proposals.box_model import BoxModel
from track_transfer.proposals.candidates import Candidates
from track_transfer.proposals.image_windows import ImageWindows
from track_transfer.proposals.model_candidates import BoxModelRunner, ModelCandidateGenerator, resize_input
from track_transfer.proposals.region_candidates import RegionCandidateGenerator
from track_transfer.settings import UnitInterval
from track_transfer.structures.boxes import (
    Detections,
    Size,
    compute_match_weights,
    get_size,
    pairwise_iou,
)
from track_transfer.structures.sizes import limit_long_side

# Each member's detections below this score are too unlikely to change the result.
MEMBER_MIN_SCORE = 0.02
# Two members' boxes support each other in full from the second overlap on, and not at all below the first.
SUPPORT_IOU = (0.4, 0.6)
# The classifier's scores crowd toward 0 and 1. This spreads them like the dense head's, which predict an overlap.
REGION_TEMPERATURE = 2.0


class EnsembleSpec(DenseSpec):
    """`dense_weights` holds the dense head's share in each class's score. `box_model` is a model's architecture."""

    dense_weights: tuple[UnitInterval, ...]
    box_model: dict[str, Any] | None


def merge_detections(regions: Detections, dense: Detections, dense_weights: Tensor, nms_iou: float) -> Detections:
    """Each box scores the weighted mean of its own score and the other member's there, and moves toward that box."""
    regions = replace(regions, scores=((regions.scores / (1 - regions.scores)).log() / REGION_TEMPERATURE).sigmoid())
    joined = Detections.join([regions, suppress_nested(dense)])
    is_dense = torch.cat([torch.zeros_like(regions.scores), torch.ones_like(dense.scores)]) > 0
    weighted = joined.scores * torch.where(is_dense, dense_weights[joined.classes], 1 - dense_weights[joined.classes])
    is_partner = (joined.classes[:, None] == joined.classes) & (is_dense[:, None] != is_dense)
    overlaps = compute_match_weights(pairwise_iou(joined.boxes, joined.boxes), SUPPORT_IOU)
    support, partners = F.pad(overlaps * is_partner * weighted, (0, 1)).max(1)
    scores = weighted + support
    boxes = joined.boxes.lerp(F.pad(joined.boxes, (0, 0, 0, 1))[partners], (support / scores.clamp(min=1e-9))[:, None])
    return apply_static_nms(Detections(boxes, joined.classes, scores), nms_iou)


@dataclass(frozen=True)
class EnsembleDetector(WorkerState):
    dense: DenseDetector
    classifier: RegionClassifier
    generator: ModelCandidateGenerator | RegionCandidateGenerator
    dense_weights: Tensor

    kind: ClassVar[str] = "ensemble"

    @property
    def classes(self) -> tuple[str, ...]:
        return self.dense.classes

    @property
    def score_thresholds(self) -> tuple[float, ...]:
        return self.dense.score_thresholds

    @property
    def image_side(self) -> int:
        return max(self.dense.image_side, self.generator.image_side)

    @property
    def batch_size(self) -> int:
        return self.dense.batch_size

    def get_image_size(self, size: Size) -> Size:
        return limit_long_side(size, self.image_side)

    def __call__(self, images: Sequence[np.ndarray], min_score: float = MIN_SCORE) -> list[Detections]:
        tokens = [features.tokens for features in self.dense.extractor.extract_image_features(images)]
        results = map(self.detect, tokens, self.generator.generate(images, tokens), strict=True)
        return [
            detections[detections.scores >= min_score].rescale((1, 1), get_size(image))
            for image, detections in zip(images, results, strict=True)
        ]

    @torch.no_grad()
    def detect(self, tokens: Tensor, candidates: Candidates) -> Detections:
        """The objects on one h x w x C map, in fractions of its image."""
        nms_iou = self.dense.spec.nms
        regions = self.classifier.detect(tokens, candidates, nms_iou, MEMBER_MIN_SCORE)
        return merge_detections(regions, self.dense.detect(tokens, None, MEMBER_MIN_SCORE), self.dense_weights, nms_iou)

    def move_to(self, device: torch.device) -> None:
        self.dense.move_to(device)
        if isinstance(self.generator, ModelCandidateGenerator):
            self.generator.runner.move_to(device)

    def save(self, directory: Path) -> None:
        model = self._get_box_model()
        parts = {"dense": self.dense.get_weights(), "classifier": self.classifier.state_dict()}
        parts["box_model"] = model.get_weights() if model else {}
        spec = EnsembleSpec(
            **self.dense.spec.model_dump(),
            dense_weights=tuple(self.dense_weights.tolist()),
            box_model=model.architecture if model else None,
        )
        weights = {f"{part}/{name}": value for part, tensors in parts.items() for name, value in tensors.items()}
        write_detector(directory, self.kind, self.classes, spec, weights)

    @classmethod
    def restore(
        cls, classes: tuple[str, ...], values: Mapping[str, Any], weights: Mapping[str, Tensor], device: torch.device
    ) -> Self:
        """From a saved spec's `values`. Raises ValueError or RuntimeError if they do not match `weights`."""

        def select_part(part: str) -> dict[str, Tensor]:
            return {name.partition("/")[2]: value for name, value in weights.items() if name.startswith(f"{part}/")}

        spec = EnsembleSpec.model_validate(values)
        dense = DenseDetector.restore(classes, values, select_part("dense"), device)
        if len(spec.dense_weights) != len(classes):
            raise ValueError(f"dense_weights must have one value per class; got {len(spec.dense_weights)}")
        generator: ModelCandidateGenerator | RegionCandidateGenerator = RegionCandidateGenerator(dense.extractor.tiles)
        if spec.box_model:
            model = BoxModel.restore(spec.box_model, select_part("box_model"))
            runner = BoxModelRunner("", device, spec.features.precision, model)
            generator = ModelCandidateGenerator(runner, dense.extractor.tiles)
        classifier = RegionClassifier.from_tensors(select_part("classifier"))
        return cls(dense, classifier, generator, torch.tensor(spec.dense_weights))

    def build_onnx_core(self, image_size: Size, min_score: float) -> OnnxCore:
        """Moves this detector to the CPU and float32. Without a box model, the graph holds the dense head alone."""
        if (model := self._get_box_model()) is None:
            return self.dense.build_onnx_core(image_size, min_score)
        dense = self.dense.build_onnx_core(image_size, MEMBER_MIN_SCORE)
        model.move_to(torch.device("cpu"), torch.float32)
        return OnnxCore(_OnnxModule(self, dense, model, min_score).eval(), dense.size, is_convolutional=False)

    def _get_box_model(self) -> BoxModel | None:
        return self.generator.runner.model if isinstance(self.generator, ModelCandidateGenerator) else None


class _OnnxModule(nn.Module):
    def __init__(self, detector: EnsembleDetector, dense: OnnxCore, model: BoxModel, min_score: float) -> None:
        super().__init__()
        self.dense: Any = dense.module
        self.box_model, self.classifier = model, detector.classifier
        self.min_score, self.nms_iou = min_score, detector.dense.spec.nms
        self.dense_weights = nn.Buffer(detector.dense_weights)
        self.windows = ImageWindows(dense.size, detector.generator.tiles)

    def forward(self, image: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        tokens = self.dense.compute_tokens(image)
        regions = suppress_nested(self.dense.select(*self.classifier(tokens, self.generate_candidates(image))))
        detections = merge_detections(regions, self.dense.detect(tokens), self.dense_weights, self.nms_iou)
        detections = detections[detections.scores >= self.min_score]
        return detections.boxes, detections.scores, detections.classes

    def generate_candidates(self, image: Tensor) -> Candidates:
        crops = [resize_input(crop, self.box_model.input_side) for crop in self.windows.crop_image(image)]
        return self.windows.join_candidates(self.box_model(torch.cat(crops)))
