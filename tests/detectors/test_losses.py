import math

import pytest
import torch
import torch.nn.functional as F
from torchvision.ops import roi_align

from track_transfer.detectors.dense_head import BOX_WEIGHT, assign_cells, compute_cell_centers, compute_dense_losses
from track_transfer.detectors.drop_block import ConcreteDropBlock
from track_transfer.detectors.mist import MistHead, compute_image_loss, compute_refinement_losses, select_seeds
from track_transfer.detectors.roi_ops import apply_offsets, encode_offsets, pool_regions
from track_transfer.detectors.siamese import SiameseLoss, info_nce_loss
from track_transfer.detectors.targets import PADDING_CLASS, TrainingTarget, stack_detections
from track_transfer.settings import MistSettings
from track_transfer.structures.boxes import Detections
from track_transfer.structures.image_labels import ABSENT, PRESENT, UNKNOWN


def make_labels(*boxes, score=1.0):
    return Detections.from_class(0, torch.tensor(boxes).float(), torch.full((len(boxes),), score))


def test_cell_is_assigned_to_smallest_box_and_tiny_box_gets_cell():
    cells = compute_cell_centers(torch.zeros(1, 7))
    boxes = torch.tensor([[0, 0, 5, 1], [2, 0, 3, 1], [6.05, 0.1, 6.25, 0.2]])
    assert assign_cells(cells, boxes).tolist() == [-1, 0, 1, 0, -1, -1, 2]


def test_dense_losses_match_hand_computed_values():
    """Three cells score 0.5. The first is assigned to the label with an IoU of 0.5; the last is ignored."""
    boxes = torch.tensor([[[0.0, 0, 2, 1]] * 3])
    target = TrainingTarget(torch.tensor([PRESENT]), make_labels([0, 0, 1, 1]), make_labels([2.2, 0, 3, 1]))
    losses = compute_dense_losses(
        torch.zeros(1, 3, 1), boxes, compute_cell_centers(torch.zeros(1, 3)), [target], [(3, 1)]
    )
    assert float(losses["class"]) == pytest.approx(math.log(2) * 0.25)  # Only the background cell is wrong.
    assert float(losses["box"]) == pytest.approx(BOX_WEIGHT * 0.5)


def test_labels_are_weighted_by_score():
    boxes = torch.tensor([[[0.0, 0, 2, 1], [1, 0, 2, 1]]])

    def compute_box_loss(missed_score):
        labels = Detections.join([make_labels([0, 0, 1, 1], score=missed_score), make_labels([1, 0, 2, 1])])
        return compute_dense_losses(
            torch.zeros(1, 2, 1),
            boxes,
            compute_cell_centers(torch.zeros(1, 2)),
            [TrainingTarget(torch.tensor([PRESENT]), labels)],
            [(2, 1)],
        )["box"]

    assert float(compute_box_loss(0.25)) == pytest.approx(BOX_WEIGHT * 0.5 * 0.2)
    assert float(compute_box_loss(1.0)) == pytest.approx(BOX_WEIGHT * 0.5 * 0.5)


@pytest.mark.parametrize(("tag", "grid"), [(PRESENT, (2, 1)), (UNKNOWN, (2, 1)), (ABSENT, (0, 0))])
def test_unlocalized_classes_and_padding_are_not_background(tag, grid):
    losses = compute_dense_losses(
        torch.zeros(1, 2, 1),
        torch.ones(1, 2, 4),
        compute_cell_centers(torch.zeros(1, 2)),
        [TrainingTarget(torch.tensor([tag]))],
        [grid],
    )
    assert float(losses["class"]) == 0


def test_pooling_equals_roi_align():
    torch.manual_seed(0)
    maps, boxes = torch.randn(1, 3, 8, 10), torch.tensor([[1.0, 2, 7, 8], [2.3, 1.2, 4.4, 3.9]])
    torch.testing.assert_close(pool_regions(maps, boxes[None], 3)[0], roi_align(maps, [boxes], 3, aligned=True))


def test_box_offsets_match_hand_computed_values():
    box, target_box = torch.tensor([[0.0, 0, 10, 20], [0, 5, 20, 25]])
    torch.testing.assert_close(encode_offsets(box, target_box), torch.tensor([5, 2.5, 5 * math.log(2), 0]))
    torch.testing.assert_close(apply_offsets(box, encode_offsets(box, target_box)), target_box)


def test_untrained_two_stream_head_outputs_uniform_scores():
    head = MistHead(4, 2, MistSettings()).eval()
    output = head(torch.randn(1, 4, 6, 6), torch.tensor([[[0.0, 0, 3, 3]] * 5]))
    torch.testing.assert_close(output.instances, torch.full((1, 5, 3), 1 / 15), atol=1e-3, rtol=0)


def test_image_loss_matches_hand_computed_value():
    instances = torch.tensor([[[0.5, 0.1, 0.3, 0.0], [0.3, 0.2, 0.3, 0.1]]])
    loss = compute_image_loss(instances, torch.tensor([[PRESENT, ABSENT, UNKNOWN]]))
    assert float(loss) == pytest.approx(-(math.log(0.8) + math.log(0.7) + math.log(0.9)) / 4)
    assert compute_image_loss(torch.ones(1, 1, 2), torch.tensor([[ABSENT]])).isfinite()


def test_rejected_candidate_still_suppresses_seeds():
    """The third overlaps only the second, which greedy NMS would have discarded."""
    boxes = torch.tensor([[x, 0.0, x + 10, 10] for x in (0, 5, 10, 50, *range(100, 330, 10))])
    scores = torch.linspace(1, 0, 27)
    boxes, scores, is_mined = boxes[None], scores[None, :, None], torch.tensor([[True]])
    assert select_seeds(boxes, scores, is_mined).boxes[0, :, 0].tolist() == [0, 50]
    assert select_seeds(boxes[:, :2], scores[:, :2], is_mined).classes.tolist() == [[0]]


def test_seeds_are_padded_to_largest_count_in_batch():
    boxes = torch.tensor([[[0.0, 0, 1, 1], [5, 5, 6, 6]]] * 3)
    scores = torch.tensor([[[0.9, 0.1], [0.2, 0.7]]] * 3)
    seeds = select_seeds(boxes, scores, torch.tensor([[True, True], [False, True], [False, False]]))
    assert seeds.classes.tolist() == [[0, 1], [1, PADDING_CLASS], [PADDING_CLASS] * 2]
    assert seeds.boxes[1, 0].tolist() == [5, 5, 6, 6]
    assert seeds.scores[0].tolist() == pytest.approx([0.9, 0.7])


def test_refinement_losses_match_hand_computed_values():
    boxes = torch.tensor([[[2.0, 0, 12, 10], [30, 30, 40, 40]]])
    logits = torch.tensor([[[0.8, 0.2], [0.4, 0.6]]]).log()
    seeds = stack_detections([make_labels([0, 0, 10, 10], score=0.5)])
    classification, regression = compute_refinement_losses(
        logits, torch.zeros(1, 2, 1, 4), boxes, seeds, torch.ones(1, 2, dtype=torch.bool)
    )
    assert float(classification) == pytest.approx(-0.5 * (math.log(0.8) + math.log(0.6)) / 2)
    assert float(regression) == pytest.approx(0.5 * (2 - 0.5) / 2)  # A shift of 0.2 widths, times ten.


def test_drop_block_masks_blocks_and_preserves_mean():
    torch.manual_seed(0)
    block, ones = ConcreteDropBlock(2), torch.ones(200, 2, 7, 7)
    result = block(ones).detach()
    masked_counts = (result[:, 0] == 0).sum((1, 2))
    assert masked_counts[masked_counts > 0].min() >= 4
    assert 0 < masked_counts.float().mean() / 49 < 0.3
    assert float(result.mean()) == pytest.approx(1, abs=1e-3)
    assert torch.equal(block.eval()(ones), ones)


def test_drop_block_learns_to_mask_discriminative_features():
    torch.manual_seed(0)
    block, features = ConcreteDropBlock(1), torch.ones(4000, 1, 3, 3)
    (-block(features).mean()).backward()
    assert block.shortcut.bias.grad < 0  # So descent drops more, although that raises this loss.


def test_info_nce_is_mean_of_both_cross_entropies():
    torch.manual_seed(0)
    first, second = torch.randn(2, 5, 8)
    logits = F.cosine_similarity(first[:, None], second[None], dim=-1) / 0.2
    expected = (F.cross_entropy(logits, torch.arange(5)) + F.cross_entropy(logits.T, torch.arange(5))) / 2
    torch.testing.assert_close(info_nce_loss(first, second, torch.tensor(0.2)), expected)
    assert float(info_nce_loss(torch.eye(2), torch.eye(2), torch.tensor(1.0))) == pytest.approx(
        math.log(1 + 1 / math.e)
    )


@pytest.mark.parametrize("per_region", [False, True])
def test_siamese_temperature_gradient_matches_finite_difference(per_region):
    torch.manual_seed(0)
    loss, maps = SiameseLoss(4, per_region), torch.randn(2, 3, 4, 6, 8)
    loss(*maps).backward()
    with torch.no_grad():
        loss.log_temperature -= 0.01
        lower = loss(*maps)
        loss.log_temperature += 0.02
        expected = float(loss(*maps) - lower) / 0.02
    assert float(loss.log_temperature.grad) == pytest.approx(expected, rel=0.02)
