import math
from unittest.mock import Mock

import pytest
import torch

from track_transfer.label_sources.size_prior import SizePrior, SizePriors
from track_transfer.labeling.class_selection import select_region_classes
from track_transfer.labeling.region_labeling import ClassDiagnostics
from track_transfer.structures.boxes import Detections
from track_transfer.structures.image_labels import ImageLabels, Instances, LabelSource

CENTER, CORNER = [20.0, 20, 80, 80], [0.0, 0, 10, 10]


def make_labels(*boxes):
    detections = Detections(torch.tensor(boxes), torch.arange(2), torch.ones(2))
    instances = Instances.from_detections(detections, LabelSource.DETECTOR)
    return [ImageLabels.from_tags((100, 100), [0, 1], 2).with_instances(instances)]


@pytest.mark.parametrize(("first_region", "expected"), [(CENTER, False), (CORNER, True)])
def test_class_without_evidence_follows_the_other_classes(first_region, expected):
    weights = {"boxes": 0, "background_subtraction": 0}
    diagnostics = [ClassDiagnostics(weights, 0.95), ClassDiagnostics(weights, None)]

    actual = select_region_classes(
        make_labels(CENTER, CENTER), torch.zeros(1, 2), make_labels(first_region, CORNER), diagnostics
    )

    assert actual.tolist() == [expected, expected]


def test_size_prior_follows_the_objects_and_not_their_many_fragments():
    objects, fragments = torch.tensor([[0, 0, 0.1, 0.1]] * 10), torch.tensor([[0, 0, 0.01, 0.01]] * 90)

    prior = SizePrior.from_boxes(torch.cat([objects, fragments]))

    assert math.exp(prior.mean) == pytest.approx(0.1)
    assert prior.compute_log_density(objects[0] * math.exp(2 * prior.deviation)) == pytest.approx(-2)
    assert SizePrior.from_boxes(objects) is None


def test_size_priors_load_segments_once_and_only_on_use():
    video = Mock(shots=(0, 0))
    video.load_segment.return_value.objects.boxes = torch.tensor([[0, 0, 0.25, 0.25]] * 10)
    priors = SizePriors({1: [video]})
    assert priors.get(0) is None and not video.load_segment.called
    assert priors.get(1).mean == priors.get(1).mean == pytest.approx(math.log(0.25))
    assert video.load_segment.call_count == 2
