"""The offline page of a run, and the way from it back into the run."""

import json
import shutil

import numpy as np
import pytest
from PIL import Image

import track_transfer as tt


def test_keyboard_corrections_of_boxes_and_videos_propagate_to_export(project, open_page):
    (accepted, _), (redrawn, label), *_ = project.single_tagged().items()
    before, editor = project.boxes(), open_page(tt.review(project / "run"))
    editor.find_image(accepted)
    editor.press_keys("Enter")
    editor.find_image(redrawn)
    editor.press_keys(*"x" * len(before[redrawn]), "Enter")
    assert "No box for" in editor.page.inner_text("#notice")
    # The new box is the middle third of 128 x 96, and a step is one pixel.
    editor.press_keys("n", "ArrowLeft", "ArrowLeft", "Shift+ArrowDown", "Alt+ArrowUp", "Enter", "x", "u")
    editor.press_keys("v", "j", "x")
    video = editor.page.inner_text(".video.selected b")
    editor.reload()
    assert editor.page.inner_text("#save") == "Save (3)"

    editor.download_corrections(project / "downloaded.json")
    tt.review(project / "run", corrections=[project / "downloaded.json"])
    assert editor.page.inner_text("#save") == "Save"
    assert project.run().classes[0].clips_rejected == {video: "rejected in review"}
    tt.export(project / "run", out=project / "out", val_fraction=0, min_score=0)
    actual = project.boxes("out/annotations/instances_train.json")
    assert sorted(actual[accepted]) == sorted((name, box, 1) for name, box, _ in before[accepted])
    assert actual[redrawn] == [(label, [40.67, 31, 83.33, 65], 1)]

    editor = open_page(tt.review(project / "run"))
    assert editor.page.inner_text("#finished-count") == "2 of 12 finished"
    editor.press_keys("v")
    assert editor.page.locator(".video.rejected").inner_text().startswith(f"{video}\nNot used: rejected in review")


def test_page_loads_saved_corrections_and_rejects_invalid_file(project, open_page):
    path = tt.review(project / "run")
    first, second = open_page(path), open_page(path)
    first.press_keys("n")
    first.download_corrections(project / "saved.json")
    second.page.set_input_files("#file", project / "run/pseudo_gt.json")
    second.page.wait_for_selector("#notice:has-text('not a corrections file')")
    second.page.set_input_files("#file", project / "saved.json")
    second.page.wait_for_selector("#box-counts:has-text('1 checked')")
    second.reload()
    assert second.list_boxes() == first.list_boxes()
    second.press_keys("r")
    assert second.page.inner_text("#box-counts").startswith("0 checked")


def test_page_escapes_names_and_applies_image_orientation(project, open_page):
    label, images = "</script><b id=x>&amp", project / "images"
    image, exif = Image.open(images / "photo_000.jpg"), Image.Exif()
    exif[0x0112] = 6
    names = ["<img id=x src=x> #1 %20'.heic", "scan.tiff", "turned.jpg"]
    for name in names[:2]:
        image.save(images / name)
    image.transpose(Image.Transpose.ROTATE_90).save(images / names[2], exif=exif, quality=95)
    project.retag(dict.fromkeys(names, label))
    project.run()
    editor = open_page(tt.review(project / "run"))
    editor.page.select_option("#class-filter", label)
    assert sorted(editor.page.locator(".row b").all_inner_texts()) == names
    assert label in editor.page.locator(".class-row b").all_inner_texts()
    for name in names:
        editor.find_image(name)
        assert editor.get_image_name() == name
        editor.wait_until("$('preview').naturalWidth === 128")
        preview = Image.open(project / "run/review" / editor.page.get_attribute("#preview", "src"))
        assert np.abs(np.array(preview, float) - np.array(image)).mean() < 6
    editor.press_keys("o", "v")
    assert editor.page.locator("#x").count() == 0


def test_zooming_in_loads_full_resolution(project, open_page):
    Image.open(project / "images/photo_000.jpg").resize((2400, 1800)).save(project / "images/photo_000.jpg")
    project.run()
    editor = open_page(tt.review(project / "run"))
    editor.find_image("photo_000.jpg")
    editor.wait_until("$('preview').naturalWidth === 1600")
    assert editor.page.locator("#full-image").count() == 0
    editor.press_keys("+", "+", "+")
    editor.wait_until("$('full-image').naturalWidth === 2400")


def test_page_sorts_images_by_uncertainty_and_shows_evidence(labeled_run, tmp_path, open_page):
    run = shutil.copytree(labeled_run, tmp_path / "run")
    coco = json.loads((run / "pseudo_gt.json").read_text())
    top_annotation = max(coco["annotations"], key=lambda annotation: annotation["score"])
    name, label = (
        coco["images"][top_annotation["image_id"] - 1]["file_name"],
        coco["categories"][top_annotation["category_id"] - 1]["name"],
    )
    editor = open_page(tt.review(run))
    # For one box, the uncertainty is 1 less its score.
    scores = editor.page.evaluate(
        "queue.filter(image => image.tags?.length === 1 && image.boxes.length === 1).map(image => image.boxes[0].score)"
    )
    assert len(scores) > 3 and scores == sorted(scores)

    editor.find_image(name)
    x, y, width, height = top_annotation["bbox"]
    editor.click_point((x + width / 2, y + height / 2))
    editor.press_keys("h", "m", "z")
    heatmap = editor.page.eval_on_selector(".heatmap", "c => [...c.getContext('2d').getImageData(0, 0, 24, 24).data]")
    red = np.reshape(heatmap, (24, 24, 4))[..., 0]
    assert red[int((y + height / 2) / 168 * 24), int((x + width / 2) / 224 * 24)] > 250 > 2 * red.min()
    editor.page.locator("#source-frames figure").first.click()
    assert editor.page.inner_text(".video.selected b").startswith(f"{label}/")
    assert editor.page.locator(".video.selected .outline").count() > 1 < editor.page.locator(".cluster figure").count()


def test_video_frames_show_every_tracked_object(project, open_page, monkeypatch):
    monkeypatch.setattr("track_transfer.pipeline.run_directory.RunDirectory.require_intact", lambda *_: None)
    tracks = json.loads((project / "run/tracks.json").read_text())
    boxes = [[1, 2, 30, 40], [50, 20, 70, 60]]
    (project / "run/tracks.json").write_text(json.dumps({name: {"0": boxes} for name in tracks}))
    editor = open_page(tt.review(project / "run"))
    editor.press_keys("v")
    assert editor.page.get_attribute(".video.selected .outline", "d") == "M1 2H30V40H1ZM50 20H70V60H50Z"


@pytest.mark.parametrize("box_format", ["coco", "yolo", "voc"])
def test_corrections_option_takes_boxes_of_other_tools(project, box_format):
    other = shutil.copytree(project / "run", project / "other")
    name, label = next(iter(project.single_tagged().items()))
    project.correct({name: {"checked": [(label, [16, 24, 64, 72])], "complete": True}}, file="other/corrections.json")
    tt.export(other, out=project / "boxes", format=box_format, val_fraction=0, min_score=0)

    tt.review(project / "run", corrections=[project / "boxes"])
    decision = json.loads((project / "run/corrections.json").read_text())["photos"][name]
    assert decision["checked"] == [{"label": label, "box": pytest.approx([16, 24, 64, 72], abs=0.01)}]
    assert decision["complete"]


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("export.zip", b"PK\x03\x04\xff", "not a COCO JSON file, or a VOC or YOLO dataset"),
        ("corrections.json", b'{"format": 1, "pho', "save it again from the page"),
    ],
)
def test_unreadable_corrections_file_is_reported_by_its_kind(project, name, content, expected):
    (project / name).write_bytes(content)
    with pytest.raises(tt.TrackTransferError, match=expected):
        tt.review(project / "run", corrections=[project / name])
