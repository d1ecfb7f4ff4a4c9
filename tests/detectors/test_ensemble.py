import pytest
import torch

from track_transfer.detectors.ensemble_detector import merge_detections
from track_transfer.detectors.region_classifier import suppress_nested
from track_transfer.labeling.thresholds import fit_operating_points
from track_transfer.settings import TrainingSettings
from track_transfer.structures.boxes import Detections
from track_transfer.structures.image_labels import ImageLabels, Instances, LabelSource
from track_transfer.training.schedule import scale_schedule

LEFT, RIGHT, BOTH = [0.0, 0, 0.4, 1], [0.6, 0, 1, 1], [0.0, 0, 1, 1]


def make_detections(*rows):
    boxes, scores = zip(*rows, strict=True)
    return Detections.from_class(0, torch.tensor(boxes), torch.tensor(scores))


def test_box_around_two_objects_is_demoted_but_not_one_around_its_own_part():
    # Odds of 1, against 4 for the second member, become 1 / (1 + 4)².
    group = suppress_nested(make_detections((BOTH, 0.5), (LEFT, 0.9), (RIGHT, 0.8)))
    assert group.scores.tolist() == pytest.approx([1 / 26, 0.9, 0.8])
    assert suppress_nested(make_detections((BOTH, 0.5), (LEFT, 0.9))).scores.tolist() == pytest.approx([0.5, 0.9])


def test_part_of_a_likelier_box_is_demoted():
    assert suppress_nested(make_detections((BOTH, 0.8), (LEFT, 0.5))).scores.tolist() == pytest.approx([0.8, 1 / 6])


def test_members_that_agree_average_their_scores_and_boxes():
    # The square roots of these odds give 0.8 and 0.6.
    regions, dense = make_detections((LEFT, 16 / 17), (RIGHT, 9 / 13)), make_detections(([0.0, 0, 0.48, 1], 0.8))
    merged = merge_detections(regions, dense, torch.tensor([0.25]), 0.45)
    assert merged.scores.tolist() == pytest.approx([0.8, 0.45])
    torch.testing.assert_close(merged.boxes, torch.tensor([[0, 0, 0.42, 1], RIGHT]))


def test_merging_with_an_empty_member_scales_the_other():
    merged = merge_detections(Detections(), make_detections((LEFT, 0.8)), torch.tensor([0.5]), 0.45)
    assert merged.scores.tolist() == pytest.approx([0.4])
    assert len(merge_detections(Detections(), Detections(), torch.tensor([0.5]), 0.45)) == 0


def test_threshold_keeps_as_many_boxes_as_there_are_labels():
    instances = Instances.from_detections(make_detections((LEFT, 1.0), (RIGHT, 1.0)), LabelSource.USER)
    labels = ImageLabels.from_tags((1, 1), [0], 1).with_instances(instances)
    points = fit_operating_points([make_detections((LEFT, 0.9), (BOTH, 0.7), (RIGHT, 0.3), (RIGHT, 0.25))], [labels])
    assert (points.thresholds.item(), points.f1_scores.item()) == pytest.approx((0.5, 0.5))


@pytest.mark.parametrize(("image_count", "expected"), [(20, (100, 8)), (400, (200, 12)), (5000, (600, 16))])
def test_schedule_grows_with_the_image_count(image_count, expected):
    schedule = scale_schedule(TrainingSettings(steps=600, max_epochs=6, batch_size=16), image_count)
    assert (schedule.steps, schedule.batch_size) == expected
