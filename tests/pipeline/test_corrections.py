import json

import pytest
import torch
from PIL import Image

import track_transfer as tt
from track_transfer.labeling.decisions import Corrections
from track_transfer.training.self_training import SelfTrainer
from track_transfer.training.training_module import TrainingModule

BOX = [3.25, 70.5, 21.75, 90]
# The region classifier learns from corrections, so with it a correction can change any image's boxes.
MASKS_ONLY = {"candidates.enabled": False}


def test_checked_boxes_are_unchanged_in_outputs_and_training_rounds(project, monkeypatch):
    (complete_image, label), (partial_image, other_label), (emptied_image, _) = list(project.single_tagged().items())[
        :3
    ]
    negative = next(name for name, tags in project.tags().items() if not tags)
    before = project.boxes()
    project.correct(
        {
            complete_image: {"checked": [(label, BOX)], "complete": True},
            partial_image: {"rejected": before[partial_image]},
            emptied_image: {"complete": True},
            negative: {"checked": [(other_label, BOX)]},
        }
    )
    rounds, fit = [], TrainingModule.fit

    def record_targets(self, examples, *rest):
        rounds.append(dict(zip(project.tags(), (example.target for example in examples), strict=False)))
        fit(self, examples, *rest)

    monkeypatch.setattr(TrainingModule, "fit", record_targets)
    tt.train(project / "run", device="cpu")
    tt.export(project / "run", out=project / "out", val_fraction=0, min_score=0)

    for file in "run/pseudo_gt.json", "run/refined_gt.json", "out/annotations/instances_train.json":
        actual = project.boxes(file)
        assert (actual[complete_image], actual[negative], actual[emptied_image]) == (
            [(label, BOX, 1)],
            [(other_label, BOX, 1)],
            [],
        )
        assert sum(score == 1 for boxes in actual.values() for *_, score in boxes) == 2
        assert "A user checked" in json.loads((project / file).read_text())["info"]["description"]
    assert project.boxes()[partial_image] == []
    assert len(rounds) == 2
    for targets in rounds:
        for name in complete_image, negative:
            torch.testing.assert_close(targets[name].labels.boxes * torch.tensor([128, 96] * 2), torch.tensor([BOX]))
            assert targets[name].labels.scores.tolist() == [1]
            assert targets[name].tags.sum() == 1
        assert targets[emptied_image].tags.sum() == 0


def test_rejected_and_overridden_boxes_are_excluded_from_copy_paste(project, monkeypatch):
    def list_cropped_images():
        with pytest.raises(StopIteration) as raised:
            tt.train(project / "run", device="cpu")
        return {list(project.tags())[instance_crop.image] for instance_crop in raised.value.value}

    def raise_with_crops(self, *_):
        raise StopIteration(self.instance_crops)

    project.run(settings=MASKS_ONLY)
    monkeypatch.setattr(SelfTrainer, "train", raise_with_crops)
    rejected, emptied, accepted, *others = sorted(list_cropped_images())
    boxes = project.boxes()
    decisions = {"rejected": boxes[rejected]}, {"complete": True}, {"checked": boxes[accepted], "complete": True}
    project.correct(dict(zip((rejected, emptied, accepted), decisions, strict=True)))
    assert list_cropped_images() == {accepted, *others}


def test_rejected_video_is_equivalent_to_deleted_video(project, caplog):
    video = next(iter(json.loads((project / "run/tracks.json").read_text())))
    before = project.boxes()
    project.correct(videos=[video])
    tt.export(project / "run", out=project / "out", min_score=0)
    assert f"rejected since ({video})" in caplog.text

    assert project.run().classes[0].clips_rejected == {video: "rejected in review"}
    (project / "videos" / video).unlink()
    project.run(out="without")
    assert project.boxes() == project.boxes("without/pseudo_gt.json") != before


def test_corrections_are_keyed_by_name_and_invalidated_by_input_changes(project, caplog):
    (removed, _), (kept, label), (replaced, old), (retagged, tag), (extended, first) = [
        *project.single_tagged().items()
    ][:5]
    classes = set(project.single_tagged().values())
    [new_tag], [second] = classes - {tag}, classes - {first}
    boxes = {kept: [(label, BOX), ("unicorn", BOX)], replaced: [(old, BOX)], retagged: [(tag, BOX)], removed: []}
    boxes[extended] = [(first, BOX)]
    file = project.correct({name: {"checked": checked, "complete": True} for name, checked in boxes.items()})
    saved = file.read_bytes()
    project.retag({removed: None, retagged: new_tag, extended: f"{first};{second}"})
    Image.open(project / "images" / replaced).rotate(180).save(project / "images" / replaced)
    project.run()

    actual = project.boxes()
    assert actual[kept] == [(label, BOX, 1)]
    assert {(name, score < 1) for name, _, score in actual[replaced]} == {(old, True)}
    assert {(name, score < 1) for name, _, score in actual[retagged]} == {(new_tag, True)}
    assert {(name, score < 1) for name, _, score in actual[extended]} == {(first, False), (second, True)}
    assert f"{replaced} (the image has changed)" in caplog.text
    assert file.read_bytes() == saved


def test_merge_keeps_latest_decision_including_withdrawals(project):
    project.run(settings=MASKS_ONLY)
    (name, label), *_ = project.single_tagged().items()
    before = project.boxes()
    early = project.correct({name: {"checked": [(label, BOX)], "complete": True}}, file="early.json", time=1)
    late = project.correct({name: {}}, file="late.json", time=2)
    tt.review(project / "run", corrections=[early])
    project.run(settings=MASKS_ONLY)
    assert project.boxes()[name] == [(label, BOX, 1)]

    tt.review(project / "run", corrections=[late, early])
    tt.export(project / "run", out=project / "out", val_fraction=0, min_score=0)
    assert project.boxes("out/annotations/instances_train.json")[name] == before[name]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('{"format": 1, "photos": {"a.j', "damaged"),
        ('{"format": 1, "images": "another kind of file"}', "damaged"),
        ('{"format": 1, "photos": {"a": {"digest": "", "time": 1, "checked": [%s]}}}', "x1 < x2"),
        ('{"format": 2}', "newer"),
    ],
)
def test_corrupt_corrections_file_raises_error_and_is_not_modified(project, content, message):
    content, run = content.replace("%s", '{"label": "a", "box": [5, 0, 1, 9]}'), project / "run"
    valid_file = project.correct(file="good.json")
    (run / "corrections.json").write_text(content)
    for command in (
        project.run,
        lambda: tt.export(run, out=project / "out"),
        lambda: tt.review(run, corrections=[valid_file]),
    ):
        with pytest.raises(tt.TrackTransferError, match=message):
            command()
    assert (run / "corrections.json").read_text() == content


def test_corrections_apply_after_class_spelling_changes():
    decision = {"digest": "", "time": 1, "tags": ["dog"], "checked": [{"label": "dog", "box": [0, 0, 1, 1]}]}
    respelled = Corrections(photos={"a.jpg": decision}).with_class_names(["Cat", "Dog"]).photos["a.jpg"]
    assert (respelled.tags, respelled.checked[0].label) == (["Dog"], "Dog")
