import pytest
import torch

from track_transfer.labeling.box_suggestions import find_similar_boxes, rank_extents
from track_transfer.proposals.candidates import Candidates

NO_BOXES = torch.zeros(0, 4)
INNER, OUTER, ELSEWHERE = [0.4, 0.4, 0.6, 0.6], [0.2, 0.2, 0.8, 0.8], [0.0, 0.0, 0.1, 0.1]


@pytest.mark.parametrize(
    ("existing", "expected"), [(NO_BOXES, [OUTER, INNER]), (torch.tensor([OUTER]), [INNER, OUTER])]
)
def test_extents_contain_point_are_distinct_and_prefer_unboxed_object(existing, expected):
    # OUTER has nine times the area of INNER, which costs it a logit of 2.2.
    boxes, logits = torch.tensor([ELSEWHERE, INNER, OUTER, [0.21, 0.21, 0.8, 0.8]]), torch.tensor([9, 0, 3, 2.5])
    torch.testing.assert_close(rank_extents(boxes, logits, torch.tensor([0.5, 0.5]), existing), torch.tensor(expected))


def test_off_center_extent_moves_until_click_is_within_tolerance():
    # The click is 0.05 from the center, and the tolerance is 0.08 of the side of 0.2.
    actual = rank_extents(torch.tensor([INNER]), torch.zeros(1), torch.tensor([0.55, 0.5]), NO_BOXES)
    torch.testing.assert_close(actual, torch.tensor([[0.434, 0.4, 0.634, 0.6]]))


def test_point_outside_every_candidate_has_no_extent():
    assert rank_extents(torch.tensor([INNER]), torch.zeros(1), torch.tensor([0.9, 0.9]), NO_BOXES).shape == (0, 4)


def test_similar_boxes_are_unboxed_objects_with_same_features():
    # Nine objects of 2 x 2 tokens on a 12 x 12 map. Those at even indices are of the example's kind.
    tokens, cells = torch.zeros(12, 12, 3), [(x, y) for y in (1, 5, 9) for x in (1, 5, 9)]
    tokens[..., 0] = 1
    for index, (x, y) in enumerate(cells):
        tokens[y : y + 2, x : x + 2] = torch.eye(3)[1 + index % 2]
    boxes = torch.tensor([[x, y, x + 2, y + 2] for x, y in cells]) / 12
    candidates = Candidates(boxes, torch.zeros(9), torch.zeros(9, 0), torch.zeros(9, 2))
    class_scores = torch.ones(9).index_fill(0, torch.tensor(8), 0.01)
    actual = find_similar_boxes(tokens, candidates, boxes[0], boxes[2:3], class_scores)
    assert sorted(actual.boxes.tolist()) == sorted(boxes[[4, 6]].tolist())
