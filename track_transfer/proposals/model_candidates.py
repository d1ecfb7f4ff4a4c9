"""Candidates from a pretrained box model, on the whole image and in tiles."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import batched, islice

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from track_transfer.features.feature_store import FeatureStore
from track_transfer.features.image_dataset import ImageDataset
from track_transfer.parallel.lazy import Lazy
from track_transfer.parallel.serialization import WorkerState
from track_transfer.proposals.box_model import BoxModel
from track_transfer.proposals.candidates import Candidates
from track_transfer.proposals.image_windows import TILE_SIDE, ImageWindows
from track_transfer.structures.boxes import get_size
from track_transfer.utils.cache import Cache, Tensors
from track_transfer.utils.devices import lock_gpu, select_inference_dtype
from track_transfer.utils.files import hash_values

GPU_BATCH = 16


class BoxModelRunner(WorkerState):
    """A box model on a device, loaded on first use."""

    def __init__(self, name: str, device: torch.device, precision: str, model: BoxModel | None = None) -> None:
        """A given `model` replaces the one that `name` refers to."""
        self.name, self.precision = name, precision
        self._model = Lazy(lambda: self._move_model(model or BoxModel.from_pretrained(name)))
        self.move_to(device)

    @property
    def model(self) -> BoxModel:
        return self._model.get()

    def move_to(self, device: torch.device) -> None:
        self.device, self.batch_size = device, 1 if device.type == "cpu" else GPU_BATCH
        self.dtype = select_inference_dtype(device) if self.precision == "auto" else torch.float32
        if self._model.is_loaded:
            self._move_model(self.model)

    @torch.no_grad()
    def __call__(self, images: Sequence[np.ndarray]) -> list[Candidates]:
        """The candidates of uint8 H x W x 3 images, on the CPU."""
        results = []
        for batch in batched(images, self.batch_size, strict=False):
            pixels = [torch.tensor(image, device=self.device) for image in batch]
            with lock_gpu(self.device):
                outputs = self.model(torch.cat([resize_input(image, self.model.input_side) for image in pixels]))
            results += [Candidates(*(column.cpu() for column in vars(output).values())) for output in outputs]
        return results

    def _move_model(self, model: BoxModel) -> BoxModel:
        model.move_to(self.device, self.dtype)
        return model


@dataclass(frozen=True)
class ModelCandidateGenerator:
    """With `tiles` above 1, an image's long side is also covered by up to that many tiles."""

    runner: BoxModelRunner
    tiles: int

    @property
    def image_key(self) -> str:
        return hash_values(self.runner.name, str(self.runner.dtype), self.tiles)

    @property
    def image_side(self) -> int:
        return self.tiles * TILE_SIDE

    @property
    def batch_size(self) -> int:
        return self.runner.batch_size

    def precompute(self, dataset: ImageDataset) -> None:
        self._get_store(dataset).precompute(dataset.images, "Candidate boxes")

    def load(self, dataset: ImageDataset, index: int) -> Candidates:
        return Candidates.from_tensors(self._get_store(dataset).load(dataset.images[index]))

    def embed_names(self, names: Sequence[str], cache: Cache) -> Tensor:
        entry = cache.get_entry("name embeddings", self.runner.name, names)
        return entry.get_or_compute(lambda: {"queries": self.runner.model.embed_names(names)})["queries"]

    def compute_tensors(self, images: Sequence[np.ndarray]) -> list[Tensors]:
        return [candidates.to_tensors() for candidates in self.generate(images, ())]

    def generate(self, images: Sequence[np.ndarray], tokens: Sequence[Tensor]) -> list[Candidates]:
        all_windows = [ImageWindows(get_size(image), self.tiles) for image in images]
        crops = [crop for image, windows in zip(images, all_windows, strict=True) for crop in windows.crop_image(image)]
        outputs = iter(self.runner(crops))
        return [windows.join_candidates(list(islice(outputs, len(windows)))) for windows in all_windows]

    def _get_store(self, dataset: ImageDataset) -> FeatureStore:
        return FeatureStore(dataset.extractor.cache, "box candidates", self)


def resize_input(image: Tensor, side: int) -> Tensor:
    """uint8 H x W x 3 -> float 1 x 3 x `side` x `side`. The model was trained on images stretched to a square."""
    pixels = image.permute(2, 0, 1)[None].float()
    if max(image.shape[:2]) > side:
        return F.interpolate(pixels, (side, side), mode="bilinear", antialias=True)
    return F.interpolate(pixels, (side, side), mode="bicubic").clamp(0, 255)
