from dataclasses import replace

import pytest
import torch

import track_transfer as tt
from track_transfer.detectors.dense_head import compute_cell_centers, compute_dense_losses
from track_transfer.detectors.mist import compute_refinement_losses
from track_transfer.detectors.targets import TrainingTarget, stack_detections
from track_transfer.labeling.corrections import ReviewStatus, correct_labels
from track_transfer.labeling.storage import deserialize_labels, serialize_labels
from track_transfer.structures.boxes import Detections
from track_transfer.structures.image_labels import ABSENT, PRESENT, UNKNOWN, ImageLabels, Instances, LabelSource


def make_detections(*lefts, class_index=0):
    boxes = torch.tensor([[left, 0.0, left + 10, 10] for left in lefts])
    return Detections.from_class(class_index, boxes, torch.full((len(lefts),), 0.5))


def make_labels(*lefts, tags=(0,)):
    masks = torch.ones(len(lefts), 48, 48, dtype=torch.bool)
    instances = Instances.from_detections(make_detections(*lefts), LabelSource.MASK_TRANSFER, masks)
    return ImageLabels.from_tags((40, 10), tags, 2).with_instances(instances)


def test_corrections_replace_remove_and_add_instances():
    checked = Detections.join([make_detections(1), make_detections(30, class_index=1)])
    actual = correct_labels(make_labels(0, 10, 20), ReviewStatus(checked, rejected=make_detections(10)))
    assert actual.instances.boxes[:, 0].tolist() == [1, 30, 20]
    assert actual.instances.sources.tolist() == [LabelSource.USER, LabelSource.USER, LabelSource.MASK_TRANSFER]
    assert actual.instances.has_mask.tolist() == [True, False, True]
    assert actual.presence.tolist() == [PRESENT, PRESENT]


def test_settled_class_without_checked_box_becomes_absent():
    labels = replace(make_labels(0, tags=None), ignore_regions=make_detections(20))
    actual = correct_labels(labels, ReviewStatus(settled=frozenset([0])))
    assert (len(actual.instances), len(actual.ignore_regions)) == (0, 0)
    assert (actual.presence.tolist(), actual.exhaustive.tolist()) == ([ABSENT, UNKNOWN], [True, False])


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({}, [[1, 1], [1, 1], [1, 1], [1, 1]]),
        ({"exhaustive": torch.tensor([False, True])}, [[1, 1], [0, 1], [0, 1], [0, 1]]),
        ({"presence": torch.tensor([PRESENT, UNKNOWN])}, [[1, 0], [1, 0], [1, 0], [1, 0]]),
        ({"ignore_regions": make_detections(20)}, [[1, 1], [1, 1], [0, 1], [1, 1]]),
    ],
)
def test_dense_head_gets_no_gradient_where_background_is_not_known(changes, expected):
    target = TrainingTarget.from_labels(replace(make_labels(0), **changes), 0.5).to_grid((4, 1), "cpu")
    logits, boxes = torch.zeros(1, 4, 2, requires_grad=True), torch.tensor([[[0.0, 0, 1, 1]] * 4])
    compute_dense_losses(logits, boxes, compute_cell_centers(torch.zeros(1, 4)), [target], [(4, 1)])["class"].backward()
    assert (logits.grad[0] != 0).int().tolist() == expected


def test_mist_background_region_gives_no_gradient_to_partial_class():
    logits, regions = torch.zeros(1, 2, 3, requires_grad=True), make_detections(0, 20).boxes[None]
    usable, partial_classes = torch.ones(1, 2).bool(), torch.tensor([[True, False]])
    loss, _ = compute_refinement_losses(
        logits, torch.zeros(1, 2, 2, 4), regions, stack_detections([make_detections(0)]), usable, partial_classes
    )
    loss.backward()
    assert logits.grad[0].sign().tolist() == [[-1, 1, 1], [0, 1, -1]]


def test_labels_round_trip_through_tensors():
    labels = [ImageLabels.from_tags((3, 5), None, 2), replace(make_labels(0, 10), ignore_regions=make_detections(20))]
    for actual, expected in zip(deserialize_labels(serialize_labels(labels)), labels, strict=True):
        assert actual.size == expected.size
        assert actual.presence.equal(expected.presence) and actual.exhaustive.equal(expected.exhaustive)
        torch.testing.assert_close(vars(actual.instances), vars(expected.instances))
        torch.testing.assert_close(vars(actual.ignore_regions), vars(expected.ignore_regions))


@pytest.mark.parametrize("has_candidates", [True, False])
def test_corrected_box_reruns_no_label_source(project, monkeypatch, has_candidates):
    project.run(settings={"candidates.enabled": has_candidates})
    name, label = next(iter(project.single_tagged().items()))
    expected = project.boxes() | {name: [(label, [1, 2, 30, 40], 1)]}
    project.correct({name: {"checked": expected[name], "complete": True}})
    for function in "analyze_videos", "collect_votes", "fit_class_models":
        monkeypatch.setattr(f"track_transfer.pipeline.transfer_sources.{function}", None)
    tt.transfer(project / "run", device="cpu")
    assert project.boxes()[name] == expected[name]
    if not has_candidates:  # The region classifier learns from the correction, which may change other images.
        assert project.boxes() == expected
