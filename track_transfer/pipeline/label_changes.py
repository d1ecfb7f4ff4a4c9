"""label_changes.json: how training again has changed the boxes of the images that had some before."""

from contextlib import suppress

from track_transfer.datasets.coco import AnnotationSet, ImageDetections, read_coco
from track_transfer.errors import InputProblemsError
from track_transfer.pipeline.run_directory import CHANGES_FILE, REFINED_GT_FILE, RunDirectory
from track_transfer.structures.boxes import pairwise_iou
from track_transfer.utils.files import write_json

# A box that overlaps one of its class by more than this counts as unchanged.
SAME_BOX_IOU = 0.7


def read_previous_boxes(run: RunDirectory) -> AnnotationSet | None:
    with suppress(InputProblemsError):  # A damaged result is recomputed, so there is nothing to compare.
        return read_coco(run / REFINED_GT_FILE) if (run / REFINED_GT_FILE).is_file() else None
    return None


def record_changes(run: RunDirectory, previous: AnnotationSet, current: AnnotationSet) -> str:
    """Write the changes of each image that has any, and return a summary of them."""
    earlier = {image.name: image for image in previous.images}
    changes = {
        image.name: {
            "added": _list_unmatched(image, current.classes, earlier[image.name], previous.classes),
            "removed": _list_unmatched(earlier[image.name], previous.classes, image, current.classes),
        }
        for image in current.images
        if image.name in earlier
    }
    changed = {name: change for name, change in changes.items() if any(change.values())}
    write_json(run / CHANGES_FILE, changed)
    added, removed = (sum(len(change[key]) for change in changed.values()) for key in ("added", "removed"))
    return (
        f"The labels of {len(changed)} of {len(changes)} earlier images changed: {added} boxes added and {removed} "
        f"removed. {CHANGES_FILE} lists them."
    )


def _list_unmatched(
    image: ImageDetections, classes: tuple[str, ...], other: ImageDetections, other_classes: tuple[str, ...]
) -> list[dict[str, object]]:
    """The boxes of `image` that `other` lacks."""
    detections, other_labels = image.detections, [other_classes[index] for index in other.detections.classes.tolist()]
    overlaps = (pairwise_iou(detections.boxes, other.detections.boxes) > SAME_BOX_IOU).tolist()
    return [
        {"label": classes[index], "box": [round(value, 2) for value in box]}
        for index, box, row in zip(detections.classes.tolist(), detections.boxes.tolist(), overlaps, strict=True)
        if (classes[index], True) not in zip(other_labels, row, strict=True)
    ]
