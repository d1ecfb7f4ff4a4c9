"""Extracting grids of unit-length tokens from images."""

import copy
import hashlib
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch import Tensor

from track_transfer.datasets.images import resize_image
from track_transfer.errors import TrackTransferError
from track_transfer.features.backbone import Backbone, get_weights_key
from track_transfer.features.feature_store import FeatureStore
from track_transfer.features.tiling import TileGrid
from track_transfer.parallel.lazy import Lazy
from track_transfer.parallel.serialization import WorkerState
from track_transfer.settings import FeatureSettings
from track_transfer.structures.boxes import Size, get_size
from track_transfer.utils.cache import CACHE_VERSIONS, Cache, CacheEntry, Tensors
from track_transfer.utils.devices import lock_gpu, select_compute_dtype, select_inference_dtype
from track_transfer.utils.files import hash_values

PIXELS_PER_CELL = 4
GPU_BATCH = 32


@dataclass(frozen=True)
class FeatureMap:
    """`tokens` is float16 h x w x C. `colors` is the same image as uint8 4h x 4w x 3, for finding edges."""

    tokens: Tensor
    colors: Tensor

    def to_tensors(self) -> Tensors:
        return {"tokens": self.tokens, "colours": self.colors}

    @classmethod
    def from_tensors(cls, stored: Tensors) -> Self:
        return cls(stored["tokens"], stored["colours"])


class FeatureExtractor(WorkerState):
    """A frozen backbone on a device, and its feature cache. `key` hashes the weights and settings that it uses."""

    def __init__(
        self, settings: FeatureSettings, device: torch.device, cache: Cache, backbone: Backbone | None = None
    ) -> None:
        """A given `backbone` replaces the one that `settings` describe, and is modified in place."""
        self.long_side, self.cache = settings.long_side, cache
        self.dtype = select_compute_dtype(device) if settings.precision == "auto" else torch.float32
        self.backbone_dtype = select_inference_dtype(device) if settings.precision == "auto" else torch.float32
        self._backbone = Lazy(lambda: self._load_backbone(settings, backbone))
        weights_key = backbone.hash_weights() if backbone else get_weights_key(settings.weights)
        model = settings.backbone, weights_key, settings.conv_stride, str(self.backbone_dtype)
        self.key = hash_values(CACHE_VERSIONS["photos"], model, self.long_side)
        self.tiles = settings.tiles or 1
        self.move_to(device)
        if backbone:
            self._backbone.get()

    @property
    def backbone(self) -> Backbone:
        """Loaded on first use."""
        return self._backbone.get()

    @property
    def store(self) -> FeatureStore:
        """The feature maps of image files, in tiles if the settings say so."""
        return FeatureStore(self.cache, "photos", self)

    def _load_backbone(self, settings: FeatureSettings, backbone: Backbone | None) -> Backbone:
        backbone = backbone or Backbone(settings.backbone, settings.weights, settings.conv_stride)
        backbone.move_to(self.device, self.backbone_dtype)
        return backbone

    def move_to(self, device: torch.device) -> None:
        self.device = device
        if self._backbone.is_loaded:
            self.backbone.move_to(device, self.backbone_dtype)
        # On a CPU one image fits the core's cache, and its result cannot depend on its neighbours in a batch.
        self.batch_size = 1 if device.type == "cpu" else GPU_BATCH

    @property
    def image_side(self) -> int:
        """The maximum input resolution along an image's long side, in pixels."""
        return self.tiles * self.long_side

    @property
    def image_key(self) -> str:
        return self.key if self.tiles == 1 else hash_values(self.key, self.tiles)

    def with_tiles(self, tiles: int) -> Self:
        extractor = copy.copy(self)
        extractor.tiles = tiles
        return extractor

    def get_image_size(self, size: Size) -> Size:
        """The input size of an image of `size`. Tiling never upscales an image."""
        return self.get_input_size(size, min(self.image_side, max(self.long_side, *size)))

    def get_input_size(self, size: Size, long_side: int | None = None) -> Size:
        return self.backbone.get_input_size(size, long_side or self.long_side)

    def get_entry(self, pixels: np.ndarray) -> CacheEntry:
        """The cache entry for the features of an in-memory image."""
        content = hashlib.sha256(np.ascontiguousarray(pixels).data).hexdigest()
        return self.cache.get_entry("pictures", content, pixels.shape, self.key)

    @torch.no_grad()
    def extract_features(self, images: Sequence[np.ndarray], long_side: int | None = None) -> list[FeatureMap]:
        """The maps of uint8 H x W x 3 images of any sizes, on the CPU."""
        inputs = [resize_image(image, self.get_input_size(get_size(image), long_side)) for image in images]
        indices_by_shape = defaultdict(list)
        for index, image in enumerate(inputs):
            indices_by_shape[image.shape].append(index)
        maps = {}
        for indices in indices_by_shape.values():
            for index, grid in zip(indices, self._compute_tokens([inputs[index] for index in indices]), strict=True):
                color_size = grid.shape[1] * PIXELS_PER_CELL, grid.shape[0] * PIXELS_PER_CELL
                maps[index] = FeatureMap(grid, torch.from_numpy(resize_image(inputs[index], color_size)))
        return [maps[index] for index in range(len(inputs))]

    def _compute_tokens(self, images: Sequence[np.ndarray]) -> list[Tensor]:
        """The tokens of equally sized images. The batch size is halved until a batch fits the GPU's memory."""
        grids: list[Tensor] = []
        while batch := images[len(grids) : len(grids) + self.batch_size]:
            try:
                with lock_gpu(self.device):
                    grids += self.backbone.compute_tokens(self.backbone.make_batch(batch)).half().contiguous().cpu()
            except torch.OutOfMemoryError as error:
                if len(batch) == 1:
                    raise TrackTransferError(
                        "One image does not fit the GPU's memory. Lower features.long_side."
                    ) from error
                self.batch_size = len(batch) // 2
        return grids

    def extract_image_features(self, images: Sequence[np.ndarray]) -> list[FeatureMap]:
        """Like `extract_features`, but in tiles if the settings say so."""
        return (
            self.extract_features(images)
            if self.tiles == 1
            else [self._extract_tiled_features(image) for image in images]
        )

    def compute_tensors(self, images: Sequence[np.ndarray]) -> list[Tensors]:
        return [features.to_tensors() for features in self.extract_image_features(images)]

    def _extract_tiled_features(self, image: np.ndarray) -> FeatureMap:
        """One map, joined from tiles of the usual input size. This keeps the cost of attention linear in the area."""
        stride, (width, height) = self.backbone.stride, self.get_image_size(get_size(image))
        image, grid = resize_image(image, (width, height)), TileGrid((width, height), self.long_side, stride)
        tiles = grid.split_image(image)
        tokens = grid.join_maps([tile.tokens for tile in self.extract_features(tiles, max(tiles[0].shape[:2]))])
        color_size = width // stride * PIXELS_PER_CELL, height // stride * PIXELS_PER_CELL
        return FeatureMap(tokens, torch.from_numpy(resize_image(image, color_size)))
