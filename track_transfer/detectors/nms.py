"""From scored candidate boxes to detections: score threshold, non-maximum suppression and box voting."""

from torch import Tensor
from torchvision.ops import batched_nms, nms

from track_transfer.structures.boxes import Detections, box_area, box_iou, compute_match_weights

MERGE_IOU = (0.7, 0.8)
MIN_AREA = 1e-8
# Bounds the memory of box voting: candidates times detections in one batch.
VOTING_BATCH_PAIRS = 2**20


def apply_nms(scores: Tensor, boxes: Tensor, nms_iou: float, min_score: float, merge: bool = True) -> Detections:
    """Detections, the best first, from R x C scores and R x C x 4 boxes. Merged, each averages those that agree."""
    candidates = filter_by_score(scores, boxes, min_score)
    kept = candidates[batched_nms(candidates.boxes, candidates.scores, candidates.classes, nms_iou)]
    if not merge:
        return kept
    step = max(1, VOTING_BATCH_PAIRS // max(1, len(scores)))
    return Detections.join(
        [apply_box_voting(kept[start : start + step], scores, boxes) for start in range(0, len(kept), step)]
    )


def apply_static_nms(candidates: Detections, nms_iou: float) -> Detections:
    """For boxes in fractions of the image. `batched_nms` branches on their number, which an ONNX graph cannot."""
    # Shifted apart, classes never overlap.
    return candidates[nms(candidates.boxes + 2 * candidates.classes[:, None], candidates.scores, nms_iou)]


def filter_by_score(scores: Tensor, boxes: Tensor, min_score: float) -> Detections:
    """Those of R x C scores and R x C x 4 boxes that reach `min_score`, and are not empty."""
    rows, classes = ((scores >= min_score) & (box_area(boxes) > MIN_AREA)).nonzero().unbind(1)
    return Detections(boxes[rows, classes], classes, scores[rows, classes])


def apply_box_voting(kept: Detections, scores: Tensor, boxes: Tensor) -> Detections:
    """Each box becomes a mean of its class's R x C x 4 candidates, weighted by their R x C scores and overlaps.

    A candidate's say grows gradually with its overlap. At a threshold, a rounding error could move a box by pixels.
    """
    class_boxes = boxes[:, kept.classes]
    agreement = compute_match_weights(box_iou(class_boxes, kept.boxes), MERGE_IOU)
    weights = (agreement * scores[:, kept.classes].clamp(min=1e-6) ** 2)[..., None]
    return kept.with_boxes((weights * class_boxes).sum(0) / weights.sum(0))
