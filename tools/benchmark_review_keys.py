"""Time keys on the review page: on images with 300 boxes, in a run of 10,000 images of which half are finished.

    python tools/benchmark_review_keys.py RUN

The images are those of RUN, repeated. It needs Playwright, and `chromium` on PATH.
"""

import argparse
import json
import os
import shutil
import time
from itertools import cycle, islice
from pathlib import Path

import numpy as np
from playwright.sync_api import sync_playwright

import track_transfer as tt
from track_transfer.webapp.review_page import render_page

IMAGE_COUNT, CROWDED_COUNT, COLUMNS, ROWS = 10_000, 20, 20, 15
KEYS = {"next box": " ", "move": "ArrowRight", "accept": "a", "reject": "x", "undo": "u", "finish": "Enter"}
REPEAT_COUNT = 15
# Milliseconds to the end of the handler and the layout, and to the end of the next frame.
TIME_KEY = """async (key) => {
  await new Promise((resolve) => setTimeout(resolve, 100));
  const start = performance.now();
  document.body.dispatchEvent(new KeyboardEvent("keydown", { key, bubbles: true }));
  document.body.getBoundingClientRect();
  const handled = performance.now() - start;
  await new Promise((resolve) => requestAnimationFrame(() => setTimeout(resolve)));
  return [handled, performance.now() - start];
}"""


def write_large_page(run: Path, path: Path) -> None:
    data = json.loads(tt.review(run).read_text().partition('id="data">')[2].partition("</script>")[0])
    label, sources = data["classes"][0]["name"], islice(cycle(data["images"]), IMAGE_COUNT)
    data["images"] = [image | {"name": f"{index}.jpg"} for index, image in enumerate(sources)]
    for image in data["images"][:CROWDED_COUNT]:
        cell = np.tile(np.divide(image["size"], (COLUMNS, ROWS)), 2)
        boxes = [cell * [x, y, x + 0.8, y + 0.8] for x, y in np.ndindex(COLUMNS, ROWS)]
        image.update(
            tags=[label], priority=2, boxes=[{"label": label, "box": box.tolist(), "score": 0.7} for box in boxes]
        )
    data["corrections"]["photos"] = {
        image["name"]: {"digest": image["digest"], "time": 1, "tags": image["tags"] or [], "complete": True}
        for image in data["images"][CROWDED_COUNT::2]
    }
    path.write_text(render_page(data))


def time_keys(path: Path) -> None:
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=["--disable-gpu"])
        page, start = browser.new_page(viewport={"width": 1360, "height": 800}), time.perf_counter()
        page.goto(path.as_uri())
        page.wait_for_selector("body[aria-busy=false]")
        print(f"the page has {path.stat().st_size / 1e6:.0f} MB, and opens in {time.perf_counter() - start:.1f} s")
        page.click("#help button")
        for name, key in KEYS.items():
            handled, painted = np.median([page.evaluate(TIME_KEY, key) for _ in range(REPEAT_COUNT)], 0)
            print(f"{name}: median {handled:.0f} ms, and {painted:.0f} ms to the next frame")
    print(f"load average {os.getloadavg()[0]:.1f} on {os.cpu_count()} cores")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("run", type=Path)
    run = parser.parse_args().run
    path = run.absolute() / "review" / "large.html"
    try:
        write_large_page(run, path)
        time_keys(path)
    finally:
        path.unlink(missing_ok=True)


if __name__ == "__main__":
    main()
