"""Editing by mouse, touch and keyboard, on a page with known boxes."""

import json
import re
import shutil

import pytest
from review_driver import TABLET

import track_transfer as tt
from track_transfer.webapp.review_page import render_page

# In an image of 128 x 96. SMALL covers the bottom right corner of LARGE.
LARGE, SMALL, RIGHT = [10, 10, 60, 60], [50, 50, 70, 70], [90, 20, 120, 50]


@pytest.fixture(scope="module")
def page_directory(first_project, tmp_path_factory):
    copy = shutil.copytree(first_project.directory, tmp_path_factory.mktemp("editor") / "project")
    return tt.review(copy / "run").parent


@pytest.fixture
def page_data(page_directory):
    """Three images tagged `car`, each with the same three boxes. Their scores rise from box to box."""
    data = json.loads(re.search('id="data">(.*?)</script>', (page_directory / "index.html").read_text())[1])
    data["images"] = [
        image
        | {"tags": ["car"], "priority": 1 - index / 10}
        | {
            "boxes": [
                {"label": "car", "box": box, "score": 0.5 + position / 10 + index / 100}
                for position, box in enumerate([LARGE, SMALL, RIGHT])
            ]
        }
        for index, image in enumerate(data["images"][:3])
    ]
    for entry in data["classes"]:
        entry["clusters"] = []
    return data


@pytest.fixture
def open_editor(page_directory, page_data, open_page):
    def open_with_data(**options):
        (page_directory / "editor.html").write_text(render_page(page_data))
        return open_page(page_directory / "editor.html", **options)

    return open_with_data


def approximate(box):
    return pytest.approx(box, abs=0.6)


def test_mouse_alone_corrects_and_finishes_image(open_editor, tmp_path):
    editor = open_editor()
    name = editor.get_image_name()
    editor.click_point((105, 35), button="right")
    editor.click_point((65, 65))
    editor.page.select_option("#box-class", "fish")
    editor.click_point((20, 20))
    editor.get_button("acceptBox").click()
    editor.drag_mouse((120, 90), (80, 75))
    editor.drag_mouse((100, 80), (-2, 80))
    editor.get_button("rejectBox").click()
    editor.get_button("undo").click()
    editor.get_button("finishImage").click()

    assert editor.get_image_name() != name
    decision = editor.download_corrections(tmp_path / "saved.json")["photos"][name]
    actual = sorted((entry["box"], entry["label"]) for entry in decision["checked"])
    assert actual == [(approximate([0, 75, 40, 90]), "car"), (LARGE, "car"), (SMALL, "fish")]
    assert sorted(entry["box"] for entry in decision["rejected"]) == [SMALL, RIGHT]
    assert decision["complete"]


def test_touch_alone_corrects_and_finishes_image_on_tablet(open_editor):
    editor = open_editor(device=TABLET)
    editor.get_button("useEraseTool").tap()
    editor.tap_point((105, 35))
    editor.get_button("useSelectTool").tap()
    editor.tap_point((20, 20))
    editor.drag_fingers([(10, 10), (4, 20)])
    editor.drag_fingers([(85, 60), (120, 90)])
    assert editor.list_boxes() == [
        ("car", approximate([4, 20, 60, 60]), "checked"),
        ("car", SMALL, "open"),
        ("car", approximate([85, 60, 120, 90]), "checked"),
    ]
    editor.get_button("finishImage").tap()
    assert editor.page.inner_text("#finished-count") == "1 of 3 finished"


@pytest.mark.parametrize(("width", "height"), [(768, 1024), (1024, 768)])
def test_tablet_layout_fits_controls_and_gives_image_most_space(open_editor, width, height):
    editor = open_editor(device=TABLET | {"viewport": {"width": width, "height": height}})
    for control in editor.page.locator("header :is(button, select):visible, #editor :is(button, select):visible").all():
        area = control.bounding_box()
        assert min(area["width"], area["height"]) >= 44
        assert 0 <= area["x"] <= width - area["width"] and 0 <= area["y"] <= height - area["height"]
    viewer = editor.page.locator("#viewer").bounding_box()
    assert viewer["width"] * viewer["height"] > 0.7 * width * height
    editor.get_button("toggleQueue").tap()
    name = editor.page.locator(".row b").last.inner_text()
    editor.page.locator(".row").last.tap()
    assert editor.get_image_name() == name and editor.page.is_hidden("#queue")


def test_pinch_zooms_about_fingers_and_draws_nothing(open_editor):
    editor = open_editor(device=TABLET)
    before, (left, top) = editor.list_boxes(), editor.locate_point((60, 48))
    unit = editor.locate_point((61, 48))[0] - left
    editor.drag_fingers([(50, 48), (35, 48)], [(70, 48), (95, 48)])
    assert editor.locate_point((60, 48)) == pytest.approx((left + 5 * unit, top), abs=2)
    assert editor.locate_point((61, 48))[0] - editor.locate_point((60, 48))[0] == pytest.approx(3 * unit, rel=0.02)
    assert editor.list_boxes() == before


def test_wheel_zooms_about_cursor_and_right_button_pans(open_editor):
    editor = open_editor()
    before, cursor = editor.list_boxes(), editor.locate_point((55, 55))
    editor.page.mouse.move(*cursor)
    for _ in range(4):
        editor.page.mouse.wheel(0, -120)
    editor.wait_until("viewport.scale > 15")
    assert editor.locate_point((55, 55)) == pytest.approx(cursor, abs=2)
    target = editor.locate_point((60, 58))
    editor.drag_mouse((55, 55), (60, 58), button="right")
    assert editor.locate_point((55, 55)) == pytest.approx(target, abs=2)
    assert editor.list_boxes() == before


def test_handle_of_selected_box_is_reachable_under_another_box(open_editor):
    editor = open_editor()
    editor.click_point((20, 20))
    editor.drag_mouse((60, 60), (45, 80))
    assert [box for _, box, _ in editor.list_boxes()] == [approximate([10, 10, 45, 80]), SMALL, RIGHT]


def test_changing_class_then_resizing_leaves_one_box(open_editor):
    editor = open_editor()
    editor.press_keys("c")
    editor.drag_mouse((10, 10), (40, 40))
    [(label, box, state), *others] = editor.list_boxes()
    assert (label != "car", box, state) == (True, approximate([40, 40, 60, 60]), "checked")
    assert [box for _, box, _ in others] == [SMALL, RIGHT]


def test_undo_reverts_one_change_and_restores_its_selection(open_editor):
    editor = open_editor()
    name = editor.get_image_name()
    editor.press_keys("ArrowRight", " ", "ArrowDown", "ArrowDown", " ", "x", "j", "u")
    assert (editor.get_image_name(), editor.get_selected_box()) == (name, RIGHT)
    editor.press_keys("u")
    assert editor.get_selected_box() == [50, 51, 70, 71]
    editor.press_keys("u")
    assert editor.list_boxes()[:2] == [("car", [11, 10, 61, 60], "checked"), ("car", SMALL, "open")]
    editor.press_keys("y")
    assert editor.get_selected_box() == [50, 51, 70, 71]


def test_held_arrow_key_is_one_undo_step(open_editor):
    editor = open_editor()
    for _ in range(5):
        editor.page.keyboard.down("ArrowRight")
    assert editor.get_selected_box() == [15, 10, 65, 60]
    editor.press_keys("u")
    assert editor.list_boxes()[0] == ("car", LARGE, "open")


def test_keys_leave_name_filter_when_pointer_returns_to_image(open_editor):
    editor = open_editor()
    editor.page.click("#search")
    editor.page.keyboard.type("jpg")
    editor.page.mouse.move(*editor.locate_point((80, 80)))
    editor.press_keys("x")
    assert editor.page.input_value("#search") == "jpg"
    assert [box for _, box, _ in editor.list_boxes()] == [SMALL, RIGHT]


def test_two_tabs_share_decisions_and_undo_keeps_those_of_other_tab(open_editor):
    first = open_editor()
    second = open_editor(beside=first)
    first.press_keys("x")
    second.wait_until("listVisibleAnnotations().length === 2")
    second.click_point((105, 35), button="right")
    first.wait_until("listVisibleAnnotations().length === 1")
    first.press_keys("u")
    assert [box for _, box, _ in first.list_boxes()] == [LARGE, SMALL]


def test_leaving_warns_only_with_unsaved_decisions(open_editor, tmp_path):
    editor, dialogs = open_editor(), []
    editor.page.on("dialog", lambda dialog: (dialogs.append(dialog.type), dialog.accept()))
    editor.press_keys("a")
    editor.page.reload()
    editor.wait_until_loaded()
    editor.download_corrections(tmp_path / "saved.json")
    editor.page.reload()
    assert dialogs == ["beforeunload"]


def test_help_opens_on_first_visit_only(open_editor):
    editor = open_editor(dismiss_help=False)
    assert all(text in editor.page.inner_text("#help") for text in ("dashed", "score", "--corrections FILE"))
    editor.press_keys("Enter")
    editor.wait_until("readStorage('helpSeen').length")
    editor.reload()
    assert editor.page.is_hidden("#help")
    assert editor.page.inner_text("#finished-count") == "0 of 3 finished"


def test_crop_grid_lists_least_certain_first_and_decides_all_at_once(open_editor, page_data):
    editor = open_editor()
    editor.get_button("showCrops").click()
    expected_scores = sorted(f"{box['score']:.2f}" for image in page_data["images"] for box in image["boxes"])
    assert editor.page.locator("#crops small").all_inner_texts() == expected_scores
    editor.page.locator("#crops button").nth(0).click()
    editor.press_keys("ArrowRight", "ArrowRight", "ArrowRight", "ArrowRight", " ", "Enter")
    assert editor.page.locator("#crops button").count() == 0
    editor.press_keys("i")
    assert editor.list_boxes() == [("car", RIGHT, "checked")]
    editor.press_keys("j")
    assert editor.list_boxes() == [("car", box, "checked") for box in (LARGE, SMALL, RIGHT)]

    editor.press_keys("u")
    editor.get_button("acceptMarkedCrops").click()
    editor.press_keys("i", "k")
    assert editor.list_boxes() == [("car", box, "checked") for box in (LARGE, SMALL)]


def test_loaded_decision_on_other_content_does_not_displace_valid_one(open_editor, tmp_path):
    editor = open_editor()
    name = editor.get_image_name()
    editor.press_keys("x")
    other = {"digest": "0" * 32, "time": 2**50, "complete": True}
    (tmp_path / "other.json").write_text(json.dumps({"format": 1, "photos": {name: other}}))
    editor.page.set_input_files("#file", tmp_path / "other.json")
    editor.page.wait_for_selector("#notice:has-text('1 were new')")
    editor.reload()
    assert [box for _, box, _ in editor.list_boxes()] == [SMALL, RIGHT]
    saved = editor.download_corrections(tmp_path / "saved.json")["photos"]
    assert sorted(key.partition("#")[0] for key in saved) == [name, name]


def test_editing_keeps_classes_that_box_file_settled(open_editor, page_data, tmp_path):
    image = page_data["images"][0]
    given = {"digest": image["digest"], "time": 1, "tags": ["car"], "complete_classes": ["car"]}
    page_data["corrections"]["photos"][image["name"]] = given | {"checked": [{"label": "car", "box": RIGHT}]}
    editor = open_editor()
    editor.press_keys("ArrowLeft")
    assert editor.list_boxes() == [("car", [89, 20, 119, 50], "checked")]
    decision = editor.download_corrections(tmp_path / "saved.json")["photos"][image["name"]]
    assert (decision["complete"], decision["complete_classes"]) == (False, ["car"])


def test_large_queue_renders_only_visible_rows(open_editor, page_data):
    page_data["images"] = [page_data["images"][0] | {"name": f"{index}.jpg"} for index in range(10_000)]
    editor = open_editor()
    editor.page.eval_on_selector("#list", "list => { list.scrollTop = list.scrollHeight }")
    editor.page.wait_for_selector(".row:has-text('9999.jpg')")
    assert editor.page.locator(".row").count() < 30
    editor.find_image("1234.jpg")
    assert editor.page.locator(".row b").all_inner_texts() == ["1234.jpg"]
