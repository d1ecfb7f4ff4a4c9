"""Play a mouse user from the truth files, through the live review server, and count their actions.

    python tools/benchmark_review.py DATA --out DIRECTORY [--sets pigs blood] [--cache CACHE]

Each set in DATA has `images`, `tags.csv` and `truth/train.json`. The figures are those of docs/review.md.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import time
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from urllib.request import Request, urlopen

import numpy as np
from pycocotools.mask import iou

import track_transfer as tt

TARGET, MATCH_IOU = 0.9, 0.5
CLICK_ACTIONS, DRAW_ACTIONS = 1, 2
# The standard deviation of a click around an object's center, and its limit, in sides of the object.
CLICK_NOISE, MAX_CLICK_OFFSET = 0.1, 0.3
# As on the page.
UPCOMING_COUNT, CROPS_PER_PAGE = 6, 48
# To bound the run time, finished images are sent only when their count has grown by this factor.
SAVE_GROWTH = 1.4
RUN_SETTINGS = {"features.tiles": 1, "mining.clusters": 0}

Annotation = dict  # With `label` and `box`, and with `score` if it is predicted.


def compute_overlaps(first: list[Annotation], second: list[Annotation]) -> np.ndarray:
    """N x M IoUs, which are 0 between different classes."""
    if not (first and second):
        return np.zeros((len(first), len(second)))
    corners = [np.array([box["box"] for box in side], dtype=float) for side in (first, second)]
    boxes = [np.hstack([side[:, :2], side[:, 2:] - side[:, :2]]) for side in corners]
    return iou(*boxes, [0] * len(second)) * [[a["label"] == b["label"] for b in second] for a in first]


def match_boxes(actual: list[Annotation], expected: list[Annotation]) -> dict[int, int]:
    """One to one, the best overlap first: indices into `actual` to indices into `expected`."""
    overlaps, matches = compute_overlaps(actual, expected), {}
    for row, column in sorted(np.argwhere(overlaps > MATCH_IOU).tolist(), key=lambda pair: -overlaps[*pair]):
        if row not in matches and column not in matches.values():
            matches[row] = column
    return matches


def read_annotations(path: Path) -> dict[str, list[Annotation]]:
    coco = json.loads(path.read_text())
    names = {image["id"]: image["file_name"] for image in coco["images"]}
    labels = {category["id"]: category["name"] for category in coco["categories"]}
    annotations: dict[str, list[Annotation]] = {name: [] for name in names.values()}
    for entry in coco["annotations"]:
        x, y, width, height = entry["bbox"]
        box = {"label": labels[entry["category_id"]], "box": [x, y, x + width, y + height]}
        annotations[names[entry["image_id"]]].append(box | {"score": entry.get("score", 1)})
    return annotations


def measure_boxes(actual: dict[str, list[Annotation]], truth: dict[str, list[Annotation]]) -> tuple[float, float]:
    """Precision and recall over all images."""
    hit_count = sum(len(match_boxes(actual[name], truth[name])) for name in truth)
    return hit_count / sum(map(len, actual.values())), hit_count / sum(map(len, truth.values()))


@dataclass
class PageImage:
    """What the page holds for one image."""

    name: str
    digest: str
    tags: list[str]
    boxes: list[Annotation]
    priority: float
    fit_count: int = 0
    checked: list[Annotation] = field(default_factory=list)
    rejected: list[Annotation] = field(default_factory=list)
    is_finished: bool = False
    time: int | None = None

    def list_open_boxes(self) -> list[Annotation]:
        is_decided = (compute_overlaps(self.boxes, self.checked + self.rejected) > MATCH_IOU).any(1)
        return (
            []
            if self.is_finished
            else [box for box, decided in zip(self.boxes, is_decided, strict=True) if not decided]
        )

    def list_boxes(self) -> list[Annotation]:
        return self.checked + self.list_open_boxes()


class SimulatedUser:
    def __init__(self, address: str, truth: dict[str, list[Annotation]]) -> None:
        self.address, self.truth, self.random = address, truth, np.random.default_rng(0)
        with urlopen(address) as response:
            data = json.loads(response.read().decode().partition('id="data">')[2].partition("</script>")[0])
        fields = "name", "digest", "tags", "boxes", "priority"
        self.images = {image["name"]: PageImage(*(image[key] for key in fields)) for image in data["images"]}
        self.sequence, self.status, self.active_label = 0, {}, data["classes"][0]["name"]
        self.actions, self.extent_ranks = Counter[str](), list[int | None]()
        self.click_seconds, self.update_seconds = list[float](), list[float]()

    def review_until_target(self) -> None:
        """Images, in the order of the queue, while recall is short; crops while only precision is."""
        self.wait_until_idle()
        finished_count, save_count, unsaved, image = 0, 1, [], self.list_queue()[0]
        shown = image.boxes
        while min(scores := self.measure_page()) < TARGET:
            if scores[1] >= TARGET:
                self.review_crops()
                continue
            image.boxes = shown
            self.correct_image(image)
            finished_count += 1
            unsaved.append(image)
            if not (upcoming := self.list_queue()[:UPCOMING_COUNT]):
                break
            # The page opens the next image at once, so its boxes are not yet those of the new model.
            image, shown = upcoming[0], upcoming[0].boxes
            if finished_count >= save_count:
                self.save_and_wait(unsaved, upcoming)
                self.wait_until_idle()
                save_count, unsaved = finished_count * SAVE_GROWTH, []
        self.save_images(unsaved)

    def correct_image(self, image: PageImage) -> None:
        truth = self.truth[image.name]
        if image.tags and self.active_label not in image.tags:
            self.active_label = image.tags[0]
        while True:
            # A new box can replace a predicted one that overlaps it, so the missing ones are listed anew.
            matches = match_boxes(image.list_boxes(), truth)
            missing = [box for index, box in enumerate(truth) if index not in matches.values()]
            if not missing:
                break
            self.add_box(image, min(missing, key=lambda box: (box["label"] != self.active_label, box["label"])))
        boxes = image.list_boxes()
        wrong = [box for index, box in enumerate(boxes) if index not in matches]
        image.checked, image.rejected = [boxes[index] for index in matches], image.rejected + wrong
        image.is_finished = True
        self.actions.update(reject=len(wrong), finish=1)

    def add_box(self, image: PageImage, target: Annotation) -> None:
        """The user points at the object, clicks if the previewed box fits it, and otherwise draws."""
        self.actions["class"] += target["label"] != self.active_label
        self.active_label, corners = target["label"], np.reshape(target["box"], (2, 2))
        offset = self.random.normal(0, CLICK_NOISE, 2).clip(-MAX_CLICK_OFFSET, MAX_CLICK_OFFSET)
        point, boxes = corners.mean(0) + offset * (corners[1] - corners[0]), image.list_boxes()
        start = time.perf_counter()
        request = {"image": image.name, "label": target["label"], "point": point.tolist()}
        extents = self.post_json("extents", **request, existing=[record["box"] for record in boxes])["boxes"]
        self.click_seconds.append(time.perf_counter() - start)
        extents = [{"label": target["label"], "box": box} for box in extents]
        fitting = np.flatnonzero(compute_overlaps(extents, [target]) > MATCH_IOU).tolist()
        self.extent_ranks.append(fitting[0] if fitting else None)
        truth = self.truth[image.name]
        # The previewed box may fit a neighbor that has a box better than it fits this object.
        is_clicked = 0 in fitting and len(match_boxes([*boxes, extents[0]], truth)) > len(match_boxes(boxes, truth))
        image.checked.append(extents[0] if is_clicked else target)
        self.actions.update({"click": CLICK_ACTIONS} if is_clicked else {"draw": DRAW_ACTIONS})

    def review_crops(self) -> None:
        """One page of the class whose least certain crops have the lowest scores."""
        crops = [(box, image) for image in self.images.values() for box in image.list_open_boxes()]
        crops.sort(key=lambda crop: crop[0]["score"])
        page = [crop for crop in crops if crop[0]["label"] == crops[0][0]["label"]][:CROPS_PER_PAGE]
        is_right = [
            (boxes := image.list_boxes()).index(box) in match_boxes(boxes, self.truth[image.name])
            for box, image in page
        ]
        for (box, image), right in zip(page, is_right, strict=True):
            (image.checked if right else image.rejected).append(box)
        # Open the view or choose the class, mark the fewer kind, and submit.
        self.actions["crops"] += 1 + min(sum(is_right), len(page) - sum(is_right)) + 1
        self.save_images(list({image.name: image for _, image in page}.values()))

    def list_queue(self) -> list[PageImage]:
        return sorted((box for box in self.images.values() if not box.is_finished), key=lambda box: -box.priority)

    def measure_page(self) -> tuple[float, float]:
        return measure_boxes({name: image.list_boxes() for name, image in self.images.items()}, self.truth)

    def save_images(self, images: list[PageImage]) -> None:
        changes = []
        for image in images:
            base_time, image.time = image.time, (image.time or 0) + 1
            decision = {"digest": image.digest, "time": image.time, "tags": image.tags, "complete": image.is_finished}
            for state in "checked", "rejected":
                decision[state] = [{"label": box["label"], "box": box["box"]} for box in getattr(image, state)]
            changes.append({"kind": "photos", "name": image.name, "base_time": base_time, "decision": decision})
        assert not any(self.post_json("decisions", changes=changes)["conflicts"])

    def save_and_wait(self, finished: list[PageImage], upcoming: list[PageImage]) -> None:
        self.fetch_updates(upcoming)
        fit_count, start = self.status["fit_count"], time.perf_counter()
        self.save_images(finished)
        while any(image.fit_count <= fit_count for image in upcoming):
            time.sleep(0.05)
            self.fetch_updates(upcoming)
            if self.status["fit_count"] > fit_count and not (self.status["activity"] or upcoming[0].fit_count):
                return  # No class has enough boxes yet to replace the stored ones.
        self.update_seconds.append(time.perf_counter() - start)

    def wait_until_idle(self) -> None:
        self.fetch_updates([])
        while self.status["activity"]:
            time.sleep(0.25)
            self.fetch_updates([])

    def fetch_updates(self, upcoming: list[PageImage]) -> None:
        update = self.post_json("updates", since=self.sequence, upcoming=[image.name for image in upcoming])
        self.sequence, self.status = update["sequence"], update.get("status", self.status)
        if self.status["activity"].startswith("failed"):
            raise RuntimeError(self.status["activity"])
        for prediction in update["predictions"]:
            vars(self.images[prediction["name"]]).update(prediction)

    def post_json(self, endpoint: str, **body: object) -> dict:
        request = Request(
            f"{self.address}api/{endpoint}", json.dumps(body).encode(), {"Content-Type": "application/json"}
        )
        with urlopen(request) as response:
            return json.load(response)


def benchmark_set(data: Path, out: Path, cache: Path | None) -> float:
    """Prints the set's figures, and returns its actions as a share of those of drawing every box."""
    truth, run = read_annotations(data / "truth/train.json"), out / "reviewed"
    tt.run(data / "images", data / "tags.csv", out=out / "start", train=False, settings=RUN_SETTINGS, cache=cache)
    shutil.rmtree(run, ignore_errors=True)
    shutil.copytree(out / "start", run)
    command = [sys.executable, "-c", "from track_transfer.cli import main; main()", "review", str(run), "--serve"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            user = SimulatedUser(server.stdout.readline().split()[1], truth)
            initial_scores = user.measure_page()
            user.review_until_target()
        finally:
            server.terminate()
    load = os.getloadavg()[0]
    tt.transfer(run)

    action_count, drawing_count = user.actions.total(), DRAW_ACTIONS * sum(map(len, truth.values()))
    finished_count, ranks = sum(image.is_finished for image in user.images.values()), user.extent_ranks
    print(f"{data.name}: {action_count} of {drawing_count} actions ({action_count / drawing_count:.3f})")
    print(f"  {dict(user.actions)}")
    print(f"  finished {finished_count} of {len(truth)} images")
    transferred_scores = measure_boxes(read_annotations(run / "pseudo_gt.json"), truth)
    for stage, scores in ("start", initial_scores), ("page", user.measure_page()), ("tt transfer", transferred_scores):
        print(f"  {stage}: precision {scores[0]:.3f}, recall {scores[1]:.3f}")
    print(f"  of {len(ranks)} missing objects, {ranks.count(0)} fit the first extent, {ranks.count(None)} no extent")
    for name, seconds in ("click to box", user.click_seconds), ("finish to new boxes", user.update_seconds):
        print(f"  {name}: median, 95th percentile, maximum {np.percentile(seconds, [50, 95, 100]).round(3)} s")
    print(f"  load average {load:.1f} on {os.cpu_count()} cores", flush=True)
    return action_count / drawing_count


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--sets", nargs="+", default=["pigs", "blood", "aquarium"])
    parser.add_argument("--out", type=Path, required=True, help="Directory for the runs.")
    parser.add_argument("--cache", type=Path)
    arguments = parser.parse_args()
    shares = [benchmark_set(arguments.data / name, arguments.out / name, arguments.cache) for name in arguments.sets]
    print(f"mean share of actions: {np.mean(shares):.3f}")


if __name__ == "__main__":
    main()
