import itertools

import numpy as np
import torch
from PIL import Image

import track_transfer as tt
from track_transfer.datasets.coco import read_coco
from track_transfer.label_sources.mask_transfer.instance_separation import (
    ScatterMatrices,
    compute_normalized_cut,
    separate_instances,
)
from track_transfer.synthetic.sprites import draw_background, draw_car, paste_sprite


def test_cut_matches_brute_force_optimum():
    torch.manual_seed(0)
    points = torch.cat([torch.randn(4, 2), torch.randn(5, 2) + 3])[torch.randperm(9)]
    affinity = (-torch.cdist(points, points).square() / 4).exp()

    def compute_cut_cost(side):
        return affinity[side][:, ~side].sum() * (1 / affinity[side].sum() + 1 / affinity[~side].sum())

    best = min(
        (torch.tensor([False, *rest]) for rest in itertools.product([True, False], repeat=8) if any(rest)),
        key=compute_cut_cost,
    )
    assert (compute_normalized_cut(affinity) ^ best).unique().numel() == 1


def test_mask_splits_only_at_discontinuity_between_similar_regions():
    mask = np.zeros((8, 20), bool)
    mask[2:7, 1:19] = True

    def split_mask(codes, appearance=0):
        """Channel 0 is the code. In channel 1, the cells of an object differ from row to row."""
        channels = torch.broadcast_tensors(codes, 3.0 * torch.arange(8)[:, None] + appearance)
        return separate_instances(mask, torch.stack(channels, -1), torch.tensor([[1.0], [0]]), 1)

    steps = torch.tensor([0.0] * 6 + [1.5] * 7 + [3.0] * 7)
    parts = split_mask(steps)
    assert sorted(np.flatnonzero(part.any(0))[[0, -1]].tolist() for part in parts) == [[1, 5], [6, 12], [13, 18]]
    for [whole] in split_mask(torch.linspace(0, 3, 20)), split_mask(steps, appearance=100 * steps):
        assert np.array_equal(whole, mask)


def test_discriminant_directions_separate_instances_and_ignore_parts():
    """Channel 0 differs by object, channel 1 still more by part, and channel 2 by image."""
    torch.manual_seed(0)

    def make_instance(image_offset):
        return torch.randn(30, 3) * torch.tensor([0.1, 3, 0.1]) + torch.tensor([torch.randn(()), 0, image_offset])

    directions = ScatterMatrices.from_images(
        ([make_instance(image_offset), make_instance(image_offset)] for image_offset in 5 * torch.randn(50)), 3
    ).compute_directions()
    weights = directions.norm(dim=1)
    assert weights[0] > 10 * weights[1:].max()


def test_adjacent_instances_get_separate_boxes(tmp_path, quick, cache_directory):
    rng, truth = np.random.default_rng(0), {}
    (tmp_path / "images").mkdir()
    for index in range(24):
        image_pixels, width = draw_background(rng, (224, 168)), int(rng.integers(70, 90))
        left, top = int(rng.integers(20, 40)) + 40 * (index % 4 != 0), int(rng.integers(50, 80))
        count = 2 if index % 4 == 0 else index % 4 != 3
        truth[f"{index}.png"] = [
            paste_sprite(image_pixels, draw_car(rng, width), left + n * (width - 8), top + 10 * n) for n in range(count)
        ]
        Image.fromarray(image_pixels).save(tmp_path / "images" / f"{index}.png")
    (tmp_path / "tags.csv").write_text(
        "image,labels\n" + "".join(f"{name},{'car' * bool(boxes)}\n" for name, boxes in truth.items())
    )

    def count_boxes(*settings):
        """The box counts of the images with one car, and of those with two."""
        inputs = tmp_path / "images", tmp_path / "tags.csv"
        run = tt.run(*inputs, out=tmp_path / "run", train=False, config=quick, settings=settings, cache=cache_directory)
        images = read_coco(run.path).images
        return [[len(image.detections) for image in images if len(truth[image.name]) == cars] for cars in (1, 2)]

    single_counts, pair_counts = count_boxes(f"masks.part={tt.Config().masks.part}")
    assert single_counts.count(1) >= 11 and pair_counts.count(2) >= 4, (single_counts, pair_counts)
    assert count_boxes("masks.part=null") == [[1] * 12, [1] * 6]
