"""The small convolutional detector that `tt distill` trains."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, ClassVar, Self

import numpy as np
import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor, nn

from track_transfer.datasets.images import resize_image
from track_transfer.detectors.backbone_detector import Spec
from track_transfer.detectors.dense_head import compute_cell_centers
from track_transfer.detectors.detector import MIN_SCORE, OnnxCore
from track_transfer.detectors.nms import apply_nms, apply_static_nms, filter_by_score
from track_transfer.detectors.storage import write_detector
from track_transfer.detectors.student_network import COARSEST_STRIDE, StudentNetwork
from track_transfer.parallel.serialization import WorkerState
from track_transfer.settings import UnitInterval
from track_transfer.structures.boxes import Detections, Size, get_size

# Below this, only the local maxima of a class's scores are candidates. The others are thousands, and would slow NMS.
MIN_OFF_PEAK_SCORE = 0.1


class StudentSpec(Spec):
    long_side: Annotated[int, Field(gt=0, multiple_of=COARSEST_STRIDE)]
    nms: UnitInterval
    score_thresholds: tuple[UnitInterval, ...]


@dataclass(frozen=True)
class StudentDetector(WorkerState):
    classes: tuple[str, ...]
    network: StudentNetwork
    spec: StudentSpec

    kind: ClassVar[str] = "student"
    batch_size: ClassVar[int] = 1

    @property
    def score_thresholds(self) -> tuple[float, ...]:
        return self.spec.score_thresholds

    @property
    def image_side(self) -> int:
        return self.spec.long_side

    def get_image_size(self, size: Size) -> Size:
        return compute_input_size(size, self.spec.long_side)

    def __call__(self, images: Sequence[np.ndarray], min_score: float = MIN_SCORE) -> list[Detections]:
        return [self._detect(image, min_score) for image in images]

    @torch.no_grad()
    def _detect(self, image: np.ndarray, min_score: float) -> Detections:
        pixels = torch.from_numpy(resize_image(image, self.get_image_size(get_size(image))))
        scores, boxes = (part.cpu() for part in _compute_candidates(self.network, pixels.to(self.network.gain.device)))
        return apply_nms(scores, boxes, self.spec.nms, min_score, merge=False).rescale((1, 1), get_size(image))

    def move_to(self, device: torch.device) -> None:
        self.network.to(device)

    def save(self, directory: Path) -> None:
        write_detector(directory, self.kind, self.classes, self.spec, self.network.get_weights())

    @classmethod
    def restore(
        cls, classes: tuple[str, ...], values: Mapping[str, Any], weights: Mapping[str, Tensor], device: torch.device
    ) -> Self:
        """From a saved spec's `values`. Raises ValueError or RuntimeError if they do not match `weights`."""
        spec, network = StudentSpec.model_validate(values), StudentNetwork(len(classes))
        if len(spec.score_thresholds) != len(classes):
            raise ValueError(f"score_thresholds must have one value per class; got {len(spec.score_thresholds)}")
        network.load_state_dict(weights)
        return cls(classes, network.to(device).eval(), spec)

    def build_onnx_core(self, image_size: Size, min_score: float) -> OnnxCore:
        """Moves this detector to the CPU."""
        module = _OnnxModule(self.network, self.spec.nms, min_score).cpu().eval()
        return OnnxCore(module, self.get_image_size(image_size), is_convolutional=True, side_multiple=COARSEST_STRIDE)


def compute_input_size(size: Size, long_side: int) -> Size:
    """About the shape of `size`, in multiples of the coarsest stride. The ONNX graph rounds in the same way."""
    width, height = (max(1, round(side * long_side / max(size) / COARSEST_STRIDE)) * COARSEST_STRIDE for side in size)
    return width, height


def _compute_candidates(network: StudentNetwork, image: Tensor) -> tuple[Tensor, Tensor]:
    """Scores (R x C, -1 for no candidate) and boxes (R x C x 4, in fractions) for a uint8 H x W x 3 `image`."""
    maps = network(image[None])
    logits, boxes = (part[0] for part in network.head(maps))
    score_maps = logits.T.sigmoid().unflatten(1, maps.shape[2:])[None]
    is_kept = (score_maps >= MIN_OFF_PEAK_SCORE) | (score_maps >= F.max_pool2d(score_maps, 3, 1, 1))
    scores = score_maps.where(is_kept, -1.0)[0].flatten(1).T
    grid = compute_cell_centers(maps)[-1] + 0.5  # As a tensor, so that it stays variable in a graph.
    return scores, (boxes / grid.repeat(2)).clamp(0, 1)[:, None].expand(-1, logits.shape[1], -1)


class _OnnxModule(nn.Module):
    def __init__(self, network: StudentNetwork, nms_iou: float, min_score: float) -> None:
        super().__init__()
        self.network, self.nms_iou, self.min_score = network, nms_iou, min_score

    def forward(self, image: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        candidates = filter_by_score(*_compute_candidates(self.network, image), self.min_score)
        detections = apply_static_nms(candidates, self.nms_iou)
        return detections.boxes, detections.scores, detections.classes
