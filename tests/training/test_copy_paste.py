import numpy as np
import pytest
import torch

from track_transfer.labeling.weights import compute_label_weights
from track_transfer.settings import CrowdSettings
from track_transfer.structures.boxes import Detections, box_intersection, rescale_boxes
from track_transfer.structures.image_labels import ABSENT, PRESENT, UNKNOWN
from track_transfer.training.augmentation import AugmentedSample, InstanceCrop, MosaicTile, PastedInstance
from track_transfer.training.copy_paste import CopyPasteSampler
from track_transfer.training.pseudo_labeling import make_target, select_pseudo_labels

SIZE, FULL_BOX = (200, 100), torch.tensor([0.0, 0, 1, 1])
BOX = torch.tensor([0.1, 0.2, 0.4, 0.6])
IMAGE = np.zeros((100, 200, 3), np.uint8)
IMAGE[20:60, 20:80] = 255
TARGET = make_target([0], Detections.from_class(0, BOX[None], torch.ones(1)), torch.ones(1), 2, 0.5)
INSTANCE_CROP = InstanceCrop(0, 0, BOX, torch.ones(8, 8, dtype=torch.bool))


def sample_plans(count, **settings):
    sampler = CopyPasteSampler([SIZE], [TARGET], [INSTANCE_CROP], SIZE, CrowdSettings(**settings), seed=0)
    return [sampler.sample() for _ in range(count)]


@pytest.mark.parametrize("plan", sample_plans(12, mosaics=0.4))
def test_augmented_labels_align_with_rendered_objects(plan):
    white, target = plan.render(lambda _: IMAGE)[..., 0] > 200, plan.build_target([TARGET])
    for x1, y1, x2, y2 in rescale_boxes(target.labels.boxes, (1, 1), SIZE).round().int().tolist():
        assert white[y1 + 2 : y2 - 2, x1 + 2 : x2 - 2].all()
    for x1, y1, x2, y2 in (
        rescale_boxes(torch.cat([target.labels.boxes, target.ignored.boxes]), (1, 1), SIZE).int().tolist()
    ):
        white[max(0, y1 - 2) : y2 + 3, max(0, x1 - 2) : x2 + 3] = False
    assert white.mean() < 0.015  # Slivers of a cropped object count as background.


def test_most_pasted_objects_are_adjacent_to_another_object():
    touching = []
    for plan in sample_plans(40, mosaics=0):
        boxes = torch.cat([plan.tiles[0].move(BOX[None]), *(paste.destination[None] for paste in plan.pastes)])
        touching += (box_intersection(boxes[:, None], boxes[None]).triu(1) > 0).any(0)[1:].tolist()
    assert 0.6 < np.mean(touching) < 0.95


def test_occluded_object_is_ignored():
    occluder = PastedInstance(InstanceCrop(0, 1, BOX, INSTANCE_CROP.mask), False, BOX)
    target = AugmentedSample(SIZE, (MosaicTile(0, False, FULL_BOX, FULL_BOX),), (occluder,)).build_target([TARGET])
    assert (target.labels.classes.tolist(), target.ignored.classes.tolist()) == ([1], [0])
    assert target.tags.tolist() == [UNKNOWN, PRESENT]


def test_cropping_out_object_removes_its_tag():
    tile = MosaicTile(0, False, torch.tensor([-1.0, 0, 1, 1]), FULL_BOX)
    assert AugmentedSample(SIZE, (tile,), ()).build_target([TARGET]).tags.tolist() == [ABSENT, ABSENT]


def test_label_weights_are_normalized_per_class():
    scores = torch.tensor([0.8, 0.8, 0.8, 0.2, 0.1, 0.1])
    labels = Detections(BOX.expand(6, 4), torch.tensor([0, 0, 0, 0, 1, 1]), scores)
    [weights] = compute_label_weights([labels], 2)
    assert weights.tolist() == pytest.approx([1, 1, 1, 0.25, 1, 1])
    assert len(make_target([0, 1], labels, weights, 2, 0.5).ignored) == 1


def test_relabeling_keeps_high_scoring_boxes_and_drops_nested_or_low_scoring_boxes():
    boxes = torch.tensor([[0.0, 0, 10, 10], [2, 2, 5, 5], [20, 0, 30, 10], [40, 0, 50, 10]])
    detections = Detections.from_class(0, boxes, torch.tensor([0.9, 0.8, 0.75, 0.1]))
    assert select_pseudo_labels(detections, Detections()).boxes[:, 0].tolist() == [0, 20]
