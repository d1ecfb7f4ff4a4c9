"""Feature pyramids from one backbone pass per scale, as Track and Transfer matches them."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor

from track_transfer.config import Config
from track_transfer.datasets.frame_reader import open_frame_reader
from track_transfer.datasets.images import read_image
from track_transfer.features.backbone import Backbone
from track_transfer.features.extractor import FeatureExtractor
from track_transfer.features.image_dataset import ImageDataset
from track_transfer.features.projection import Projection
from track_transfer.features.pyramid import Pyramid, build_image_pyramid
from track_transfer.features.views import make_image_view
from track_transfer.tracking.analysis import AnalyzedVideo, Segment
from track_transfer.utils.cache import Tensors
from track_transfer.utils.sampling import sample_evenly

PCA_IMAGES = 50


@dataclass(frozen=True)
class ImagePyramids:
    """From a pass of the backbone at each scale, as published."""

    extractor: FeatureExtractor
    projection: Projection
    long_side: int
    levels: int
    # The block size of a search, in cells, which bounds its memory.
    block_cells = 2**19

    def build_for_image(self, dataset: ImageDataset, index: int) -> list[Tensor]:
        image = dataset.images[index]
        return self._load_pyramid(image.digest, lambda: read_image(image.path, self.long_side).pixels)

    def build_for_frames(self, video: AnalyzedVideo, segment: Segment, rows: Sequence[int]) -> list[Pyramid]:
        assert video.entry is not None
        read_frame = open_frame_reader(video.video)
        return [
            _LazyPyramid(partial(self._load_pyramid, (video.entry.key, frame_index), partial(read_frame, frame_index)))
            for frame_index in segment.frames[list(rows)].tolist()
        ]

    def _load_pyramid(self, source: object, read_pixels: Callable[[], np.ndarray]) -> list[Tensor]:
        def compute() -> Tensors:
            levels = build_image_pyramid(self.extractor, read_pixels(), self.long_side, self.levels)
            return {str(index): level for index, level in enumerate(levels)}

        entry = self.extractor.cache.get_entry("pyramids", source, self.extractor.key, self.long_side, self.levels)
        stored = entry.get_or_compute(compute)
        return [self.projection(stored[str(level)]) for level in range(self.levels)]


@dataclass(frozen=True)
class _LazyPyramid:
    """Loads its levels from the cache on iteration."""

    load: Callable[[], Sequence[Tensor]]

    def __iter__(self) -> Iterator[Tensor]:
        return iter(self.load())


def create_image_pyramids(dataset: ImageDataset, projection: Projection, config: Config) -> ImagePyramids:
    """Uses the dataset's backbone and `projection`, or with `matching.earlier_stage` an earlier stage and a new PCA."""
    extractor, features, settings = dataset.extractor, config.features, config.matching
    assert settings.pyramid_side is not None
    if settings.earlier_stage:
        backbone = Backbone(features.backbone, features.weights, features.conv_stride, stage=-2)
        extractor = FeatureExtractor(features, extractor.device, extractor.cache, backbone)
        images = [
            make_image_view(dataset, index).pixels() for index in sample_evenly(range(len(dataset.images)), PCA_IMAGES)
        ]
        cells = [feature_map.tokens.flatten(0, 1) for feature_map in extractor.extract_features(images)]
        projection = Projection.fit(torch.cat(cells), config.mining.dimensions)
    return ImagePyramids(extractor, projection, settings.pyramid_side, settings.levels)
