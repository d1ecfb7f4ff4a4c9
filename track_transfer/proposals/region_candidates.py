"""Candidates without a trained box model: groups of similar tokens, and regions of stable color (MSER)."""

from collections.abc import Sequence
from dataclasses import dataclass

import cv2
import numpy as np
import torch
from torch import Tensor
from torchvision.ops import box_convert, nms

from track_transfer.datasets.images import read_image, resize_image
from track_transfer.features.box_pooling import pool_with_surround
from track_transfer.features.image_dataset import ImageDataset
from track_transfer.parallel import parallel_map
from track_transfer.proposals.candidates import Candidates
from track_transfer.proposals.grouping import group_tokens
from track_transfer.structures.boxes import box_area, clip_boxes, get_size, rescale_boxes
from track_transfer.utils.cache import Cache, CacheEntry

GROUP_COUNT = 120
# The long side, per tile, at which stable regions are searched, and how many are kept for each tile.
TILE_SIDE, REGIONS_PER_TILE = 640, 200
MSER_DELTA, MSER_MIN_AREA, MSER_MAX_VARIATION = 4, 30, 0.5
# In pixels: a stable region ends inside the object's blurred edge.
REGION_PADDING = 2
DUPLICATE_IOU = 0.7
# The exponents of a box's token contrast, its color contrast and its area.
OBJECTNESS_EXPONENTS = (3.0, 1.0, 0.5)
# In pixels, and in Lab units.
COLOR_STRIDE, COLOR_NOISE = 4, 2.0


@dataclass(frozen=True)
class RegionCandidateGenerator:
    tiles: int

    @property
    def image_side(self) -> int:
        return self.tiles * TILE_SIDE

    def precompute(self, dataset: ImageDataset) -> None:
        missing = [index for index in range(len(dataset.images)) if not self._get_entry(dataset, index).exists()]
        parallel_map(lambda index: len(self.load(dataset, index)), missing, "Candidate boxes")

    def load(self, dataset: ImageDataset, index: int) -> Candidates:
        def compute() -> Candidates:
            image = read_image(dataset.images[index].path, self.image_side).pixels
            return self.generate([image], [dataset.load_features(index).tokens])[0]

        return Candidates.from_tensors(self._get_entry(dataset, index).get_or_compute(lambda: compute().to_tensors()))

    def embed_names(self, names: Sequence[str], cache: Cache) -> Tensor:
        return torch.zeros(len(names), 0)

    def generate(self, images: Sequence[np.ndarray], tokens: Sequence[Tensor]) -> list[Candidates]:
        return list(map(self._generate_for_image, images, tokens, strict=True))

    def _generate_for_image(self, image: np.ndarray, tokens: Tensor) -> Candidates:
        scale = min(1, self.image_side / max(image.shape[:2]))
        width, height = (max(3, round(side * scale)) for side in get_size(image))
        image = resize_image(image, (width, height))
        regions = find_stable_regions(image)
        kept = nms(regions, _compute_contrast(tokens, regions), DUPLICATE_IOU)[: REGIONS_PER_TILE * self.tiles**2]
        boxes = torch.cat([group_tokens(tokens, GROUP_COUNT), regions[kept]])
        objectness = _compute_objectness(image, tokens, boxes, self.tiles)
        return Candidates(boxes, objectness, torch.zeros(len(boxes), 0), torch.zeros(len(boxes), 2))

    def _get_entry(self, dataset: ImageDataset, index: int) -> CacheEntry:
        extractor = dataset.extractor
        return extractor.cache.get_entry("region candidates", dataset.images[index].digest, extractor.image_key)


def find_stable_regions(image: np.ndarray) -> Tensor:
    """N x 4 boxes, in fractions of a uint8 H x W x 3 image, of its stable regions in each Lab channel."""
    size = get_size(image)
    detector = cv2.MSER.create(
        MSER_DELTA, MSER_MIN_AREA, max(MSER_MIN_AREA, size[0] * size[1] // 4), MSER_MAX_VARIATION
    )
    channels = cv2.split(cv2.cvtColor(cv2.GaussianBlur(image, (0, 0), 1), cv2.COLOR_RGB2LAB))
    boxes_xywh = np.concatenate([np.reshape(detector.detectRegions(channel)[1], (-1, 4)) for channel in channels])
    boxes = box_convert(torch.from_numpy(boxes_xywh).float(), "xywh", "xyxy") + REGION_PADDING * torch.tensor(
        [-1, -1, 1, 1]
    )
    return rescale_boxes(clip_boxes(boxes, size), size, (1, 1))


def _compute_objectness(image: np.ndarray, tokens: Tensor, boxes: Tensor, tiles: int) -> Tensor:
    """K log odds, up to a constant. The area counts because a small patch stands out from its surround by chance."""
    width, height = (max(1, side // COLOR_STRIDE) for side in get_size(image))
    colors = torch.from_numpy(cv2.cvtColor(resize_image(image, (width, height)), cv2.COLOR_RGB2LAB))
    cues = [
        _compute_contrast(tokens, boxes),
        _compute_contrast(colors, boxes) + COLOR_NOISE,
        box_area(boxes) * tiles**2,
    ]
    return torch.stack(cues, 1).clamp(min=1e-6).log() @ torch.tensor(OBJECTNESS_EXPONENTS)


def _compute_contrast(tokens: Tensor, boxes: Tensor) -> Tensor:
    inside, surround = pool_with_surround(tokens, boxes)
    return (inside - surround).norm(dim=1)
