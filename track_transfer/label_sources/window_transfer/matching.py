"""Matching mined regions to video frames, and bringing the tracked boxes back (Track and Transfer, section 3.2)."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from track_transfer.features.extractor import FeatureExtractor
from track_transfer.features.image_dataset import ImageDataset
from track_transfer.features.pyramid import Pyramid, pool_boxes
from track_transfer.label_sources.window_transfer.pyramids import Pyramids
from track_transfer.mining.clusters import MinedRegions
from track_transfer.search.window_matching import Matches, match_windows
from track_transfer.search.windows import Windows
from track_transfer.settings import MatchingSettings
from track_transfer.structures.boxes import box_area, box_sizes
from track_transfer.structures.tensor_table import group_rows_by_value

MIN_TEMPLATE_CELLS = 4


@dataclass(frozen=True)
class Templates:
    """The templates of some regions, grouped by shape: which regions (N), and their vectors (N x D)."""

    rows: dict[tuple[int, int], Tensor]
    vectors: dict[tuple[int, int], Tensor]


@dataclass(frozen=True)
class WindowMatcher:
    """Describes regions and frames in one space, and matches the first to the second."""

    extractor: FeatureExtractor
    pyramids: Pyramids
    settings: MatchingSettings

    def build_templates(self, dataset: ImageDataset, regions: MinedRegions, limit_cells: bool = False) -> Templates:
        """With `limit_cells`, a template has no more cells than its region covers, so it can match small objects."""
        sizes = torch.tensor([dataset.images[index].size for index in regions.images.tolist()]).reshape(-1, 2)
        region_sizes = box_sizes(regions.boxes) * sizes
        shapes = compute_template_shapes(region_sizes, self.settings)
        rows: dict[tuple[int, int], list[Tensor]] = {}
        vectors: dict[tuple[int, int], list[Tensor]] = {}
        for index, image_rows in group_rows_by_value(regions.images):
            pyramid = self.pyramids.build_for_image(dataset, index)
            if limit_cells:
                cell_counts = box_area(regions.boxes[image_rows]) * pyramid[0].shape[0] * pyramid[0].shape[1]
                shapes[image_rows] = compute_template_shapes(region_sizes[image_rows], self.settings, cell_counts)
            for shape in shapes[image_rows].unique(dim=0):
                shape_rows, key = image_rows[(shapes[image_rows] == shape).all(1)], (int(shape[0]), int(shape[1]))
                rows.setdefault(key, []).append(shape_rows)
                vectors.setdefault(key, []).append(pool_boxes(pyramid, regions.boxes[shape_rows], key))
        return Templates(*({shape: torch.cat(part[shape]) for shape in sorted(part)} for part in (rows, vectors)))

    def match(self, templates: Templates, frames: Sequence[Pyramid], count: int) -> Matches:
        """Each region's best window in its `count` best frames, in the order of the regions."""
        best, searched = None, 0
        for block in _split_blocks(frames, self.pyramids.block_cells):
            block_matches = self._match_block(templates, block, count)
            block_matches = Matches(block_matches.frames + searched, block_matches.boxes, block_matches.similarities)
            best, searched = (
                block_matches if best is None else _merge_best_matches(best, block_matches, count),
                searched + len(block),
            )
        assert best is not None
        return best

    def _match_block(self, templates: Templates, frames: Sequence[Sequence[Tensor]], count: int) -> Matches:
        device, dtype = self.extractor.device, self.extractor.dtype
        parts = [
            match_windows(vectors, Windows(frames, shape, device), count, self.settings.search, dtype)
            for shape, vectors in templates.vectors.items()
        ]
        return Matches.join(parts)[torch.cat(list(templates.rows.values())).argsort()]


def compute_template_shapes(sizes: Tensor, settings: MatchingSettings, max_cells: Tensor | None = None) -> Tensor:
    """Rows and columns (N x 2) with about `template_cells` cells, or N `max_cells`, for N x 2 region sizes."""
    cells, longest = torch.tensor(float(settings.template_cells)), settings.template_side
    if max_cells is not None:
        cells = cells.minimum(max_cells.clamp(min=MIN_TEMPLATE_CELLS))
    aspect = sizes[:, 1] / sizes[:, 0]
    long_side = (cells * torch.maximum(aspect, 1 / aspect)).sqrt().round().clamp(1, longest)
    sides = torch.stack([long_side, (cells / long_side).round().clamp(1, longest)], 1).long()
    return sides.where(aspect[:, None] > 1, sides.flip(1))


def transfer_boxes(regions: Tensor, windows: Tensor, tracked: Tensor) -> Tensor:
    """Place each tracked box against its region as it lies against the matched window; all are ... x 4.

    The paper's r + (t - v), with the offsets scaled from the window's size to the region's.
    """
    scale = box_sizes(regions) / box_sizes(windows)
    return regions + (tracked - windows) * torch.cat([scale, scale], -1)


def _split_blocks(frames: Sequence[Pyramid], max_cells: float) -> Iterator[list[list[Tensor]]]:
    block, cells = [], 0
    for number, pyramid in enumerate(frames, 1):
        block.append(list(pyramid))
        cells += sum(level.shape[0] * level.shape[1] for level in block[-1])
        if cells >= max_cells or number == len(frames):
            yield block
            block, cells = [], 0


def _merge_best_matches(first: Matches, second: Matches, count: int) -> Matches:
    frames, boxes, similarities = (torch.cat([vars(first)[name], vars(second)[name]], 1) for name in vars(first))
    similarities, ranks = similarities.topk(min(count, similarities.shape[1]))
    return Matches(frames.gather(1, ranks), boxes.take_along_dim(ranks[..., None], 1), similarities)
