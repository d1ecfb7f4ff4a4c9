"""Background subtraction: where images share a fixed camera, the objects are what differs between them."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import batched

import torch
import torch.nn.functional as F
from torch import Tensor

from track_transfer.features.image_dataset import ImageDataset
from track_transfer.parallel import parallel_map

# Images are compared in batches of this many consecutive ones of one size.
BATCH_IMAGES = 256
# Tiled maps are pooled to this long side, in cells.
MAX_GRID_SIDE = 48
MIN_REFERENCES, MAX_REFERENCES = 4, 32
# The median cosine between two images' tokens at the same position. It is about 0.2 for different scenes of one kind,
# and above 0.8 for one camera.
SAME_CAMERA = 0.6
# A cell that changes as much as this quantile of its image counts as foreground in full.
FOREGROUND_QUANTILE = 0.75


def compute_change_maps(dataset: ImageDataset, image_indices: Sequence[int]) -> list[Tensor | None]:
    """For each image an h x w map in 0..1, or None if too few of the others share its camera."""
    by_size = defaultdict(list)
    for index in image_indices:
        by_size[dataset.images[index].size].append(index)
    batches = [batch for indices in by_size.values() for batch in batched(indices, BATCH_IMAGES, strict=False)]
    batches = [batch for batch in batches if len(batch) > MIN_REFERENCES]

    def process_batch(batch: Sequence[int]) -> list[Tensor | None]:
        return subtract_background(torch.stack([_center(dataset.load_features(index).tokens) for index in batch]))

    results = parallel_map(process_batch, batches, "Background subtraction")
    maps = {index: change for pair in zip(batches, results, strict=True) for index, change in zip(*pair, strict=True)}
    return [maps.get(index) for index in image_indices]


def subtract_background(tokens: Tensor) -> list[Tensor | None]:
    """For N x h x w x C unit-length tokens: how much each image differs from those of the same camera."""
    vectors = tokens.flatten(1)
    similarities = (vectors @ vectors.T).fill_diagonal_(-torch.inf)
    # References are spread over the most similar third: the very nearest are often from the same second.
    count = max(MIN_REFERENCES, len(tokens) // 3)
    references = similarities.topk(count).indices[:, :: -(-count // MAX_REFERENCES)]
    maps: list[Tensor | None] = []
    for image, rows in zip(tokens, references, strict=True):
        cosines = torch.stack([torch.linalg.vecdot(tokens[row], image) for row in rows])
        cosines = cosines[cosines.flatten(1).median(1).values > SAME_CAMERA]
        if len(cosines) < MIN_REFERENCES:
            maps.append(None)
            continue
        change = 1 - cosines.mean(0)
        maps.append((change / change.quantile(FOREGROUND_QUANTILE).clamp(min=1e-3)).clamp(0, 1))
    return maps


def _center(tokens: Tensor) -> Tensor:
    """Without its mean token, an image no longer resembles another merely by showing the same kind of scene."""
    maps = tokens.float().permute(2, 0, 1)
    maps = F.avg_pool2d(maps, -(-max(tokens.shape[:2]) // MAX_GRID_SIDE), ceil_mode=True).permute(1, 2, 0)
    return F.normalize(maps - maps.mean((0, 1)), dim=2)
