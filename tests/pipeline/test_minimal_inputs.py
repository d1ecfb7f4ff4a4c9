"""The smallest plausible inputs, from `tt run` to an export, with the tiny backbone and without masks."""

import shutil

from PIL import Image

import track_transfer as tt


def run_and_export(project, **inputs):
    """The classes of each exported image's boxes."""
    options = {"config": project.config, "settings": ["masks.enabled=false"], "cache": project / "cache"}
    tt.run(**inputs, out=project / "new", **options)
    tt.export(project / "new", out=project / "export", val_fraction=0, min_score=0)
    boxes = project.boxes("export/annotations/instances_train.json")
    return {name: {label for label, *_ in rows} for name, rows in boxes.items()}


def test_single_image_is_boxed(project):
    (project / "sorted/car").mkdir(parents=True)
    shutil.copy(project / "images/photo_000.jpg", project / "sorted/car/a.jpg")

    assert run_and_export(project, images=project / "sorted") == {"car_a.jpg": {"car"}}


def test_uniform_and_degenerate_images_keep_their_tags(project):
    sizes = {"car/pixel.png": (1, 1), "car/strip.png": (900, 4), "fish/a.png": (128, 96), "none/b.png": (96, 128)}
    for name, size in sizes.items():
        (project / "sorted" / name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", size, "gray").save(project / "sorted" / name)

    actual = run_and_export(project, images=project / "sorted")

    assert actual == {"car_pixel.png": {"car"}, "car_strip.png": {"car"}, "fish_a.png": {"fish"}, "none_b.png": set()}


def test_single_video_is_boxed(project):
    shutil.rmtree(project / "videos/fish")
    (project / "videos/car/clip_1.mp4").unlink()

    assert list(run_and_export(project, videos=project / "videos").values()) == [{"car"}] * 8
