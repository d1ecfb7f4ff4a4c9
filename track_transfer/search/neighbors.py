"""Each query's best match in every image, in blocks so that memory stays bounded."""

import torch
from torch import Tensor

from track_transfer.structures.tensor_table import group_rows_by_value
from track_transfer.utils.devices import get_block_size

BLOCK_SCORES = 2**21
CPU_QUERY_BLOCK, GPU_QUERY_BLOCK = 512, 8192


def find_nearest_images(queries: Tensor, regions: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """The `count` images whose best region has the highest dot product with each query.

    `queries` is Q x D and `regions` is images x R x D, on one device; pad an image by repeating a region.
    Returns the images and their best regions, each Q x count, the most similar first.
    """
    query_block = CPU_QUERY_BLOCK if queries.is_cpu else GPU_QUERY_BLOCK
    images_per_block = max(1, get_block_size(queries.device, BLOCK_SCORES) // (query_block * regions.shape[1]))
    images, members = [], []
    for block in queries.split(query_block):
        # amax vectorizes better than argmax, so argmax runs only on the top images.
        best = block.new_empty(len(regions), len(block))
        for image_block, out in zip(regions.split(images_per_block), best.split(images_per_block), strict=True):
            torch.amax(image_block @ block.T, 1, out=out)
        nearest = best.T.float().topk(count).indices
        region_indices = torch.empty_like(nearest)
        for image, entries in group_rows_by_value(nearest.flatten()):  # It reads from the device once for all images.
            rows, ranks = entries // count, entries % count
            region_indices[rows, ranks] = (block[rows].float() @ regions[image].float().T).argmax(1)
        images.append(nearest)
        members.append(region_indices)
    return torch.cat(images), torch.cat(members)
