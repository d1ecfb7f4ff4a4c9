"""Operating the review page as a user does. Points and boxes are in pixels of the open image."""

import json

DESKTOP = {"viewport": {"width": 1360, "height": 800}}
TABLET = {"viewport": {"width": 768, "height": 1024}, "has_touch": True, "is_mobile": True}


class ReviewPage:
    def __init__(self, page):
        self.page = page

    def wait_until_loaded(self):
        self.page.wait_for_selector("body[aria-busy=false]")

    def wait_until(self, expression):
        self.page.wait_for_function(f"() => {expression}")

    def wait_until_saved(self):
        self.wait_until("backend.countUnsaved() === 0")

    def reload(self):
        self.page.once("dialog", lambda dialog: dialog.accept())
        self.page.reload()
        self.wait_until_loaded()

    def press_keys(self, *keys):
        for key in keys:
            self.page.keyboard.press(key)

    def find_image(self, name):
        self.page.fill("#search", name)
        self.press_keys("Enter")

    def get_button(self, command):
        return self.page.locator(f"[data-command={command}]")

    def get_image_name(self):
        return self.page.text_content("#image-summary h2")

    def list_boxes(self):
        """The class, corners and state of each box that is drawn, from left to right."""
        return [
            tuple(row) for row in self.page.evaluate("listVisibleAnnotations().map(a => [a.label, a.box, a.state])")
        ]

    def get_selected_box(self):
        return self.page.evaluate("getSelection()?.box")

    def download_corrections(self, path):
        with self.page.expect_download() as download:
            self.press_keys("s")
        download.value.save_as(path)
        return json.loads(path.read_text())

    def locate_point(self, point):
        """From where the browser has laid out the image element, so the page's own transform is tested too."""
        area, size = self.page.locator("#preview").bounding_box(), self.page.evaluate("editor.image.size")
        return area["x"] + point[0] / size[0] * area["width"], area["y"] + point[1] / size[1] * area["height"]

    def click_point(self, point, **options):
        self.page.mouse.click(*self.locate_point(point), **options)

    def tap_point(self, point):
        self.page.touchscreen.tap(*self.locate_point(point))

    def drag_mouse(self, start, end, button="left"):
        start, end, mouse = self.locate_point(start), self.locate_point(end), self.page.mouse
        mouse.move(*start)
        mouse.down(button=button)
        mouse.move(*end, steps=2)
        mouse.up(button=button)

    def drag_fingers(self, *paths):
        """Each path is a finger's start and end."""
        session = self.page.context.new_cdp_session(self.page)
        starts, ends = ([self.locate_point(path[index]) for path in paths] for index in (0, 1))
        for event, points in ("touchStart", starts), ("touchMove", ends), ("touchEnd", []):
            # A finger that lifts while it moves starts a fling, and the browser drops the tap that ends one.
            self.page.wait_for_timeout(150 * (event == "touchEnd"))
            touches = [{"x": x, "y": y, "id": index} for index, (x, y) in enumerate(points)]
            session.send("Input.dispatchTouchEvent", {"type": event, "touchPoints": touches})
