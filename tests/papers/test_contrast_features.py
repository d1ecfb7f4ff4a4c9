"""The region features of the quick recipes, and the detectors that use them."""

import pytest
import torch

from track_transfer.detectors.mist import MistOutput, MistSpec, compute_mist_losses
from track_transfer.detectors.targets import TrainingTarget
from track_transfer.features.views import stack_padded
from track_transfer.papers.contrast_mist import ContrastMistNetwork
from track_transfer.papers.region_contrast import AREA_EXPONENT, CONTRAST_GAIN, LAYOUT_GAIN, describe_regions
from track_transfer.structures.image_labels import PRESENT


@pytest.mark.parametrize("box", [(4, 4, 12, 8), (0, 0, 8, 4), (0, 0, 16, 12)], ids=["inside", "corner", "whole"])
def test_contrast_matches_explicit_sums(box):
    maps = torch.rand(3, 12, 16, generator=torch.Generator().manual_seed(0))
    x1, y1, x2, y2 = box
    dx, dy = (x2 - x1) // 4, (y2 - y1) // 4
    # Beyond the border, the centered map is 0.
    padded = torch.nn.functional.pad(maps - maps.mean((1, 2), keepdim=True), (dx, dx, dy, dy))
    outer = padded[:, y1 : y2 + 2 * dy, x1 : x2 + 2 * dx]
    inner = outer[:, dy:-dy, dx:-dx]
    surround = (outer.sum((1, 2)) - inner.sum((1, 2))) / (outer[0].numel() - inner[0].numel())
    expected = CONTRAST_GAIN * (inner.mean((1, 2)) - surround) * (inner[0].numel() / 192) ** AREA_EXPONENT

    inside, contrast, _ = describe_regions(maps[None], torch.tensor([[box]]).float())
    torch.testing.assert_close(inside[0, 0], maps[:, y1:y2, x1:x2].mean((1, 2)))
    torch.testing.assert_close(contrast[0, 0], expected)


def test_whole_object_has_more_contrast_than_its_part_or_its_scene():
    maps = torch.zeros(1, 1, 24, 32)
    maps[..., 8:16, 8:20] = 1
    whole, part, scene = [8.0, 8, 20, 16], [10.0, 10, 14, 14], [0.0, 0, 32, 24]
    inside, contrast, shape = (values[0] for values in describe_regions(maps, torch.tensor([[whole, part, scene]])))
    assert inside[:2, 0].tolist() == pytest.approx([1, 1])
    # The object covers an eighth of the map.
    assert contrast[:, 0].tolist() == pytest.approx([CONTRAST_GAIN / 8**AREA_EXPONENT, 0, 0], abs=1e-4)
    expected_layout = torch.nn.functional.pad(torch.ones(4, 4), (1, 1, 1, 1), value=-1)
    torch.testing.assert_close(shape[0, :36].view(6, 6), LAYOUT_GAIN * expected_layout)


def test_batch_padding_does_not_change_class_contrast():
    torch.manual_seed(0)
    spec = MistSpec(pool=4, channels=None, hidden=8, drop_block=False, dropout=0, pretrained=False)
    network, tokens, box = ContrastMistNetwork(6, 2, 4, spec), torch.randn(4, 8, 6), torch.tensor([[[2.0, 1, 6, 4]]])
    alone, padded = (
        describe_regions(network.compute_feature_maps(batch)[:1], box)[1]
        for batch in (tokens[None], stack_padded([tokens, torch.randn(8, 8, 6)]))
    )
    # Only the box's fraction of the map differs, which scales all boxes of the image alike.
    torch.testing.assert_close(padded, alone * 0.5**AREA_EXPONENT)


def test_relative_scores_give_the_best_seed_full_weight():
    boxes, targets = torch.tensor([[[0.0, 0, 2, 2], [4, 4, 6, 6]]]), [TrainingTarget(torch.tensor([PRESENT]))]
    output = MistOutput(torch.tensor([[[0.2, 0], [0.1, 0]]]), torch.zeros(3, 1, 2, 2), torch.zeros(3, 1, 2, 1, 4))
    absolute, relative = (compute_mist_losses(output, boxes, targets, flag)["refine1"] for flag in (False, True))
    assert float(absolute / relative) == pytest.approx(0.2)
