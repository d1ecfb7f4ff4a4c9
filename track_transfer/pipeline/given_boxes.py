"""The boxes of `--boxes` as decisions, which `RunDirectory.corrections` merges with those from the review page."""

import time
from collections.abc import Sequence

from track_transfer.features.image_collection import ImageRecord
from track_transfer.labeling.decisions import Corrections, ImageDecision
from track_transfer.pipeline.input_sources import GivenBoxes
from track_transfer.pipeline.run_directory import RunDirectory


def update_given_boxes(
    run: RunDirectory, sources: Sequence[GivenBoxes], images: Sequence[ImageRecord], classes: Sequence[str]
) -> None:
    """An image's boxes keep the time at which they were first read, so a later correction overrules them."""
    earlier = run.read_given_boxes().match_images(images).photos
    now, decisions = get_decision_time(run), dict[str, ImageDecision]()
    for source in sources:
        decisions |= Corrections.from_boxes(source.boxes, images, classes, source.is_partial, now).photos
    for name, decision in decisions.items():
        if (old := earlier.get(name)) and (old.digest, old.checked) == (decision.digest, decision.checked):
            decision.time = old.time
    run.write_given_boxes(Corrections(photos=decisions))


def get_decision_time(run: RunDirectory) -> int:
    """Now, in milliseconds, but later than every stored decision even if another machine's clock was ahead."""
    return max([time.time_ns() // 10**6, *(decision.time + 1 for decision in run.corrections.photos.values())])
