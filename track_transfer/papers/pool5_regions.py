"""Region descriptors from pool5, for mining as published."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from track_transfer.config import Config
from track_transfer.features.image_dataset import ImageDataset
from track_transfer.features.projection import Projection
from track_transfer.features.views import make_image_view
from track_transfer.mining.regions import PCA_IMAGES, RegionEncoder, sample_pca_images
from track_transfer.papers.pool5 import extract_pool5, roi_max_pool
from track_transfer.parallel import parallel_map
from track_transfer.proposals.propose import Proposer
from track_transfer.utils.cache import Tensors
from track_transfer.utils.sampling import sample_evenly

PCA_REGIONS = 40


@dataclass(frozen=True)
class Pool5Encoder(RegionEncoder):
    pool5_projection: Projection

    def extract_features(self, tokens: Tensor, boxes: Tensor) -> Tensor:
        return self._reduce_dimensions(roi_max_pool(tokens.permute(2, 0, 1), boxes, self.config.mining.grid))

    def extract_image_features(self, index: int, boxes: Tensor) -> Tensor:
        return self._reduce_dimensions(_extract_pool5(self.dataset, index, boxes, self.config))

    def _reduce_dimensions(self, pooled: Tensor) -> Tensor:
        """N x C x s x s -> N x D, whose dot products rank regions much as their cosine similarities do."""
        return self.pool5_projection(F.normalize(pooled.flatten(1)))


def fit_pool5_encoder(dataset: ImageDataset, config: Config, proposer: Proposer) -> Pool5Encoder:
    base, dimensions = RegionEncoder.fit(dataset, config, proposer), config.mining.pool5_dimensions

    def sample_descriptors(index: int) -> Tensor:
        boxes = torch.stack(sample_evenly(list(base.load_proposals(index)), PCA_REGIONS))
        return F.normalize(_extract_pool5(dataset, index, boxes, config).flatten(1))

    def compute() -> Tensors:
        samples = parallel_map(sample_descriptors, sample_pca_images(dataset)[: PCA_IMAGES // 2], "Sample regions")
        projection = Projection.fit(torch.cat(samples), dimensions)
        return {"mean": projection.mean, "basis": projection.basis}

    pooling = config.features.regions, config.features.warp_side
    entry = dataset.extractor.cache.get_entry("projections", base.key, pooling, dimensions)
    stored = entry.get_or_compute(compute)
    return Pool5Encoder(
        dataset, config, proposer, entry.key, base.projection, Projection(stored["mean"], stored["basis"])
    )


@torch.no_grad()
def _extract_pool5(dataset: ImageDataset, index: int, boxes: Tensor, config: Config) -> Tensor:
    image = make_image_view(dataset, index).pixels()
    return extract_pool5(dataset.extractor.backbone, [image], [boxes], config.mining.grid, config.features).cpu()
