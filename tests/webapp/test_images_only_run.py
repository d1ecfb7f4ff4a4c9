"""A run that starts from a directory of images, with classes that are named on the page."""

import json

import pytest
from PIL import Image
from review_driver import TABLET

import track_transfer as tt


@pytest.fixture
def start_new_run(project, start_server):
    return lambda: start_server(project / "images", out=project / "new", config=project.config, cache=project / "cache")


def test_named_class_and_one_tapped_image_lead_to_export(project, start_new_run, open_page):
    server, label = start_new_run(), "<b id=x>toy"
    editor = open_page(server.address, device=TABLET)
    editor.page.fill("#class-name", label)
    editor.page.tap("#class-form .primary")
    editor.page.wait_for_selector("#class-dialog", state="hidden")
    editor.tap_point((64, 48))
    editor.page.wait_for_selector("#extents button")
    name, box = editor.get_image_name(), editor.get_selected_box()
    editor.get_button("finishImage").tap()
    assert len(server.wait_until_learned(1)["predictions"]) == 12
    assert editor.page.locator("#x").count() == 0

    tt.transfer(project / "new", device="cpu")
    tt.export(project / "new", out=project / "out", val_fraction=0)
    assert project.boxes("out/annotations/instances_train.json")[name] == [(label, pytest.approx(box, abs=0.011), 1)]


def test_new_class_reopens_finished_images_and_survives_restart(project, start_new_run, start_server):
    for path in (project / "images").iterdir():  # Large enough that the objects' size decides the tile count.
        Image.open(path).resize((256, 192)).save(path)
    server, path = start_new_run(), project / "images/photo_000.jpg"
    with pytest.raises(tt.TrackTransferError, match="no class yet"):
        tt.transfer(project / "new", device="cpu")
    server.post_json("classes", name=" toy  car ")
    server.stop()
    server = start_new_run()
    server.save_decision(path, checked=[("toy car", [10, 20, 60, 70])], complete=True)
    tt.transfer(project / "new", device="cpu")
    assert server.post_json("classes", name="Toy_Car")["name"] == "toy car"
    assert server.send_request("api/classes", {"name": " "})[0] == 400
    server.post_json("classes", name="ant")
    decision = json.loads((project / "new/corrections.json").read_text())["photos"][path.name]
    assert (decision["complete"], decision["complete_classes"]) == (False, ["toy car"])

    server.stop()
    classes = start_server(project / "new").post_json("classes", name="ant")["classes"]
    assert [entry["name"] for entry in classes] == ["toy car", "ant"]


def test_missing_image_directory_creates_no_run(tmp_path):
    with pytest.raises(tt.TrackTransferError, match="no such directory"):
        tt.serve_review(tmp_path / "missing", out=tmp_path / "run")
    assert not (tmp_path / "run").exists()
