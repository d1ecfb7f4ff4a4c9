import json
import shutil

import pytest
import timm

import track_transfer as tt
from track_transfer.cli import main
from track_transfer.pipeline import distill
from track_transfer.structures.image_labels import LabelSource
from track_transfer.training.distillation_crops import CropSampler

OPTIONS = {"steps": 3, "long_side": 64, "device": "cpu"}


def test_distill_learns_corrections_and_frames_and_resumes(project, monkeypatch, capsys):
    with pytest.raises(tt.TrackTransferError, match="tt train"):
        tt.distill_detector(project / "run", out=project / "student")
    name, class_name = next(iter(project.single_tagged().items()))
    rejected = sorted(path.relative_to(project / "videos").as_posix() for path in project.directory.rglob("*.mp4"))[0]
    project.correct({name: {"checked": [(class_name, [10, 10, 50, 60])], "complete": True}}, [rejected])
    project.run(train=True, settings=["detector.rounds=1", "motion.source=none"])

    create_model, train_student, sample_crop = timm.create_model, distill.train_student, CropSampler.sample_crop
    monkeypatch.setattr(timm, "create_model", lambda name, pretrained, **options: create_model(name, **options))
    monkeypatch.setattr("track_transfer.pipeline.distill_inputs.MAX_FRAMES", 4)
    monkeypatch.setattr("track_transfer.pipeline.distill_inputs.HELD_OUT_FRACTION", 0.3)
    monkeypatch.setattr("track_transfer.training.loop.CHECKPOINT_SECONDS", 0)
    calls = []
    monkeypatch.setattr(distill, "train_student", lambda *args: calls.append(args) or train_student(*args))
    summary = tt.distill_detector(project / "run", out=project / "student", cache=project / "cache", **OPTIONS)

    images = calls[0][1]
    video_count = len(list((project / "videos").rglob("*.mp4"))) - 1
    assert summary.held_out and name not in summary.held_out
    assert len(images) + len(summary.held_out) == len(project.tags()) + video_count * (4 // video_count)
    [corrected] = [image.labels for image in images if (image.labels.instances.sources == LabelSource.USER).any()]
    assert corrected.instances.boxes.tolist() == [[10, 10, 50, 60]] and corrected.exhaustive.all()
    assert tt.load_detector(project / "student").classes == tuple(summary.agreement) == ("car", "fish")
    assert len(tt.detect(project / "student", project / "images" / name).images) == 1

    # A run that is interrupted in its second step ends with the same weights.
    expected, crops = (project / "student/weights.safetensors").read_bytes(), iter(range(20))
    shutil.rmtree(project / "cache/students")
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):

        def sample_until_interrupted(sampler):
            if next(crops, None) is None:
                raise KeyboardInterrupt
            return sample_crop(sampler)

        patch.setattr(CropSampler, "sample_crop", sample_until_interrupted)
        tt.distill_detector(project / "run", out=project / "student", cache=project / "cache", **OPTIONS)
    options = [f"--{key.replace('_', '-')}={value}" for key, value in OPTIONS.items()]
    with pytest.raises(SystemExit, match="0"):
        main(
            ["distill", str(project / "run"), f"--out={project / 'student'}", f"--cache={project / 'cache'}", *options]
        )
    assert f"on {len(summary.held_out)} images and frames" in capsys.readouterr().out
    assert (project / "student/weights.safetensors").read_bytes() == expected

    with pytest.raises(tt.TrackTransferError, match="already holds other files"):
        tt.distill_detector(project / "run", out=project / "run/detector", **OPTIONS)
    assert json.loads((project / "run/detector/detector.json").read_text())["kind"] != "student"


@pytest.mark.parametrize(("options", "message"), [({"steps": 0}, "steps must"), ({"long_side": 8}, "long_side must")])
def test_invalid_option_raises_error_before_any_output(tmp_path, options, message):
    with pytest.raises(tt.TrackTransferError, match=message):
        tt.distill_detector(tmp_path / "run", out=tmp_path / "student", **options)
    assert not list(tmp_path.iterdir())
