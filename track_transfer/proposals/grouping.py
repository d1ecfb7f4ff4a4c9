"""Proposals from agglomerative clustering of tokens."""

from collections.abc import Iterator
from itertools import islice

import numpy as np
import torch
from scipy import ndimage
from scipy.cluster.hierarchy import linkage
from scipy.spatial.distance import squareform
from torch import Tensor

from track_transfer.features.tiling import compute_tile_spans
from track_transfer.proposals.ranking import rank_boxes
from track_transfer.structures.boxes import get_size, rescale_boxes

# The distance in token space that is added between opposite edges of the image.
POSITION_WEIGHT = 1.5
SIZE_POWER = 0.1
MIN_GROUPS = 200
MIN_CELLS = 2
MIN_COMPONENT_FRACTION = 0.08
# Clustering compares all pairs of cells, so a larger map is grouped in windows of this side.
WINDOW = 48

CellBox = tuple[int, int, int, int]


def group_tokens(tokens: Tensor, count: int) -> Tensor:
    """Boxes as fractions of the image: h x w x C -> at most `count` x 4 for each window, its best first."""

    def propose_in_window(window: Tensor) -> Tensor:
        groups = list(islice(_compute_group_boxes(window), max(MIN_GROUPS, count // 2)))
        return rank_boxes(window, torch.tensor(groups).float(), count)

    boxes = [
        propose_in_window(tokens[y.start : y.stop, x.start : x.stop]) + torch.tensor([x.start, y.start] * 2)
        for y in compute_tile_spans(tokens.shape[0], WINDOW)
        for x in compute_tile_spans(tokens.shape[1], WINDOW)
    ]
    return rescale_boxes(torch.cat(boxes), get_size(tokens), (1, 1))


def _compute_group_boxes(tokens: Tensor) -> Iterator[CellBox]:
    """The boxes of each group and of its connected components, since similar objects fall into one group."""
    yielded_boxes = set()
    for group in _build_groups(tokens):
        if group.sum() < MIN_CELLS:
            continue
        components, _ = ndimage.label(group, np.ones((3, 3)))
        sizes = np.bincount(components[group])[1:]
        is_large = sizes >= max(MIN_CELLS, MIN_COMPONENT_FRACTION * sizes.max())
        extents = ndimage.find_objects(group.view(np.uint8)) + ndimage.find_objects(components)
        for (ys, xs), is_kept in zip(extents, [True, *is_large], strict=True):
            if is_kept and (box := (xs.start, ys.start, xs.stop, ys.stop)) not in yielded_boxes:
                yielded_boxes.add(box)
                yield box


def _build_groups(tokens: Tensor) -> Iterator[np.ndarray]:
    """The h x w masks of the dendrogram's nodes. Those that merge late, and with a large node, come first."""
    rows, columns = tokens.shape[:2]
    cells = np.stack(np.meshgrid(np.arange(columns), np.arange(rows)), -1).reshape(-1, 2)
    positions = (cells * POSITION_WEIGHT / max(rows, columns)).astype(np.float32)
    points = np.hstack([tokens.flatten(0, 1).float().numpy(), positions])
    gram = points @ points.T
    squared_distances = squareform(gram.diagonal()[:, None] + gram.diagonal() - 2 * gram, checks=False)
    tree = linkage(np.sqrt(squared_distances.clip(0)), "average")
    merges = tree[:, :2].astype(int)
    nodes = list(np.eye(len(cells), dtype=bool).reshape(-1, rows, columns))
    for first, second in merges.tolist():
        nodes.append(nodes[first] | nodes[second])
    yield nodes[-1]
    min_child_sizes = np.concatenate([np.ones(len(cells)), tree[:, 3]])[merges].min(1)
    yield from (
        nodes[child] for child in merges[np.argsort(-tree[:, 2] * min_child_sizes**SIZE_POWER, kind="stable")].flat
    )
