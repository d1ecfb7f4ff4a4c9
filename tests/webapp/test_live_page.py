"""The live page in a browser, against a running server."""

import json

import pytest


def read_checked_boxes(project, name):
    decision = json.loads((project / "run/corrections.json").read_text())["photos"][name]
    return sorted(entry["box"] for entry in decision["checked"])


def draw_box(editor, box):
    editor.press_keys("Escape", "w")
    editor.drag_mouse(box[:2], box[2:])
    return editor.get_selected_box()


def test_click_adds_box_and_key_switches_its_extent(project, start_server, open_page):
    editor = open_page(start_server(project / "run").address)
    editor.press_keys("Escape", "w")
    editor.click_point((64, 48))
    editor.page.wait_for_selector("#extents button")
    first = editor.get_selected_box()
    editor.press_keys("e")
    second = editor.get_selected_box()
    assert first != second and all(x1 <= 64 <= x2 and y1 <= 48 <= y2 for x1, y1, x2, y2 in (first, second))
    editor.wait_until_saved()
    assert read_checked_boxes(project, editor.get_image_name()) == [second]
    editor.page.locator("#extents button").first.click()
    editor.wait_until_saved()
    editor.reload()
    assert [box for _, box, state in editor.list_boxes() if state == "checked"] == [first]


def test_finish_waits_for_unanswered_click(project, start_server, open_page):
    editor, requests = open_page(start_server(project / "run").address), []
    name, box_count = editor.get_image_name(), len(editor.list_boxes())
    editor.page.route("**/api/extents", lambda route: requests.append(route))
    editor.press_keys("Escape", "w")
    with editor.page.expect_request("**/api/extents"):
        editor.click_point((4, 4))
    editor.press_keys("Enter")
    assert editor.get_image_name() == name
    for route in requests:
        route.fulfill(json={"boxes": [[1, 1, 7, 7]]})
    editor.page.wait_for_selector("#finished-count:has-text('1 of 12')")
    editor.wait_until_saved()
    boxes = read_checked_boxes(project, name)
    assert [1, 1, 7, 7] in boxes and len(boxes) == box_count + 1


def test_concurrent_edits_of_one_image_are_merged(project, start_server, open_page):
    address = start_server(project / "run").address
    first, second = open_page(address), open_page(address)
    second.page.context.set_offline(True)
    expected = [draw_box(first, [5, 5, 30, 30]), draw_box(second, [90, 60, 120, 90])]
    first.wait_until_saved()
    second.page.context.set_offline(False)
    second.page.evaluate("backend.wake()")
    for editor in first, second:
        editor.page.wait_for_selector("#box-counts:has-text('2 checked')")
        editor.wait_until_saved()
    assert read_checked_boxes(project, first.get_image_name()) == expected


def test_decision_made_while_server_is_down_is_saved_after_restart(project, start_server, open_page):
    server = start_server(project / "run")
    editor = open_page(server.address)
    server.stop()
    name, box = editor.get_image_name(), draw_box(editor, [5, 5, 30, 30])
    editor.page.wait_for_selector("#save-status:has-text('1 unsaved decision')")
    open_page(start_server(project / "run").address, beside=editor).wait_until_saved()
    assert read_checked_boxes(project, name) == [box] == [pytest.approx([5, 5, 30, 30], abs=0.6)]


def test_open_image_keeps_its_boxes_until_user_asks(project, start_server, open_page):
    server = start_server(project / "run")
    editor = open_page(server.address)
    name, before = editor.get_image_name(), editor.list_boxes()
    tags = project.tags()[name].split(";")
    checked = [(tag, [40, 30, 80, 70]) for tag in tags]
    for other in sorted(project.tags().keys() - {name})[:3]:
        server.save_decision(project / "images" / other, checked=checked, complete=True)
    [prediction] = [entry for entry in server.wait_until_learned(3)["predictions"] if entry["name"] == name]
    editor.page.wait_for_selector("#newer-boxes")
    assert editor.list_boxes() == before
    editor.get_button("showNewerBoxes").click()
    assert sorted(box for _, box, _ in editor.list_boxes()) == sorted(entry["box"] for entry in prediction["boxes"])
