from dataclasses import replace
from types import SimpleNamespace

import cv2
import numpy as np
import pytest
import torch
import torch.nn.functional as F

from track_transfer import TrackTransferError
from track_transfer.mining.clusters import deduplicate_clusters, mine_class, score_discriminativeness
from track_transfer.mining.groups import sample_reference_images, split_positives
from track_transfer.mining.regions import RegionBank
from track_transfer.papers.selective_search import SelectiveSearch
from track_transfer.proposals.grouping import group_tokens
from track_transfer.proposals.ranking import rank_boxes
from track_transfer.search import neighbors as neighbors_module
from track_transfer.settings import MiningSettings, ProposalSettings
from track_transfer.structures.boxes import pairwise_iou

OBJECT, SKY = [0.2, 0.2, 0.6, 0.6], [0, 0, 1, 0.2]
POSITIVES = list(range(8))
CPU = torch.device("cpu")


def make_bank_with_planted_object(images):
    """Region 0 is sky in every image; region 1 is the object in the first eight; the rest is noise."""
    torch.manual_seed(0)
    descriptors = torch.randn(images, 6, 32)
    descriptors[:, 0] = 0.1 * descriptors[:, 0] + torch.eye(32)[0] * 3
    descriptors[POSITIVES, 1] = 0.1 * descriptors[POSITIVES, 1] + torch.eye(32)[1] * 3
    boxes = torch.tensor([SKY, OBJECT, *([0.8, y, 1, y + 0.1] for y in (0.3, 0.5, 0.7, 0.9))]).expand(images, 6, 4)
    return RegionBank(torch.arange(images), boxes, F.normalize(descriptors, dim=-1), torch.full((images,), 6))


def test_grouping_finds_synthetic_rectangle():
    torch.manual_seed(0)
    tokens = 0.05 * torch.randn(10, 20, 8) + torch.eye(8)[0]
    tokens[2:7, 4:10] = 0.05 * torch.randn(5, 6, 8) + torch.eye(8)[1]
    boxes = group_tokens(F.normalize(tokens, dim=-1), 6)
    assert len(boxes) == 6
    assert pairwise_iou(boxes, torch.tensor([[0.2, 0.2, 0.5, 0.7]])).max() == pytest.approx(1)


def test_high_contrast_group_ranks_first_and_its_halves_are_proposed():
    tokens = torch.eye(8)[0].repeat(10, 20, 1)
    tokens[4:6, 4:12] = torch.eye(8)[1]
    groups = torch.tensor([[0.0, 0, 20, 10], [0, 0, 20, 3], [14, 3, 20, 10], [4, 4, 12, 6]])
    boxes = rank_boxes(tokens, groups, 6)
    assert boxes[0].tolist() == [4, 4, 12, 6]
    assert pairwise_iou(torch.tensor([[4.0, 4, 8, 6], [8, 4, 12, 6]]), boxes).amax(1).min() > 0.9


def test_blank_image_proposals_are_within_bounds():
    boxes = group_tokens(torch.eye(8)[0].repeat(2, 2, 1), 30)
    assert len(boxes) and boxes.min() >= 0 and boxes.max() <= 1 and (boxes[:, 2:] > boxes[:, :2]).all()


def test_selective_search_finds_rectangle_deterministically():
    pixels = np.full((40, 200, 3), 220, np.uint8)
    pixels[8:32, 50:100] = (200, 0, 0)
    settings = ProposalSettings(method="selective_search", count=500)
    boxes, repeated = (SelectiveSearch(settings)(lambda: pixels, None) for _ in range(2))
    assert pairwise_iou(boxes, torch.tensor([[0.25, 0.2, 0.5, 0.8]])).max() > 0.85
    assert torch.equal(boxes, repeated)


def test_selective_search_without_opencv_contrib_raises_actionable_error(monkeypatch):
    monkeypatch.delattr(cv2, "ximgproc")
    with pytest.raises(TrackTransferError, match="pip uninstall opencv-python"):
        SelectiveSearch(ProposalSettings(method="selective_search"))(lambda: np.zeros((50, 50, 3), np.uint8), None)


def test_blockwise_neighbors_match_brute_force(monkeypatch):
    monkeypatch.setattr(neighbors_module, "CPU_QUERY_BLOCK", 4)
    monkeypatch.setattr(neighbors_module, "BLOCK_SCORES", 60)
    torch.manual_seed(0)
    queries, regions = torch.randn(10, 8), torch.randn(11, 5, 8)
    images, members = neighbors_module.find_nearest_images(queries, regions, 4)
    for query, actual_images, actual_members in zip(queries, images.tolist(), members.tolist(), strict=True):
        best = [max((float(query @ region), i, j) for j, region in enumerate(image)) for i, image in enumerate(regions)]
        assert list(zip(actual_images, actual_members, strict=True)) == [
            (i, j) for _, i, j in sorted(best, reverse=True)[:4]
        ]


@pytest.mark.parametrize("images", [24, 8], ids=["with negatives", "class in every image"])
def test_top_cluster_contains_object_instead_of_background(images):
    mined = mine_class(
        make_bank_with_planted_object(images), POSITIVES, MiningSettings(clusters=1), torch.Generator(), CPU
    )
    assert len(mined) == 5
    assert set(mined.images.tolist()) <= set(POSITIVES)
    assert (mined.boxes == torch.tensor(OBJECT)).all()


def test_cluster_duplicating_higher_ranked_cluster_is_removed():
    images = torch.tensor([[0, 1, 2, 3], [0, 1, 4, 5], [0, 6, 7, 8], [0, 1, 2, 3]])
    boxes = torch.tensor([OBJECT, OBJECT, OBJECT, SKY])[:, None].expand(4, 4, 4)
    assert deduplicate_clusters(images, boxes, MiningSettings(duplicate_iou=0.25, duplicate_share=0.3)) == [0, 2, 3]
    assert deduplicate_clusters(images, boxes, MiningSettings(duplicate_iou=0.25, duplicate_share=0.1)) == [0, 3]


def test_only_object_regions_correlate_with_tags():
    bank = make_bank_with_planted_object(24)
    assert score_discriminativeness(bank, torch.eye(32)[1:2], POSITIVES, MiningSettings()) == 1
    assert score_discriminativeness(bank, torch.eye(32)[1:2], list(range(8, 16)), MiningSettings()) == 0


def test_distant_similar_objects_get_separate_proposals():
    torch.manual_seed(0)
    tokens = 0.05 * torch.randn(10, 20, 8) + 5 * torch.eye(8)[0]
    tokens[2:4, 2:4] = tokens[6:8, 8:10] = 5 * torch.eye(8)[1]
    objects = torch.tensor([[0.1, 0.2, 0.2, 0.4], [0.4, 0.6, 0.5, 0.8]])
    assert pairwise_iou(objects, group_tokens(tokens, 5)).amax(1).tolist() == pytest.approx([1, 1])


def test_mined_regions_use_image_indices_instead_of_bank_rows():
    bank = replace(make_bank_with_planted_object(24), images=torch.arange(24) * 10 + 3)
    positives = [10 * row + 3 for row in POSITIVES]
    mined = mine_class(bank, positives, MiningSettings(clusters=1), torch.Generator(), CPU)
    assert len(mined) == 5 and set(mined.images.tolist()) <= set(positives)


def test_large_dataset_is_mined_in_groups_against_sample_including_rare_class():
    common, rare, settings = list(range(0, 5000, 2)), [1, 3, 5], MiningSettings(witnesses=100)
    images = SimpleNamespace(images=range(5000), classes="ab", get_positives=[common, rare].__getitem__)
    assert set(rare) <= set(sample := sample_reference_images(images, settings)) and len(sample) <= 123
    groups = split_positives(common, settings)
    assert sorted(index for group in groups for index in group) == common and max(map(len, groups)) == 20
    assert split_positives(common, MiningSettings(witnesses=None)) == [common]
    assert split_positives([], settings) == []
