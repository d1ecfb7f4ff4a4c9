"""Keeping what moves for the later rounds (the motion paper, section 2.3)."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from track_transfer.config import Config
from track_transfer.features.views import make_rendered_views
from track_transfer.labeling.weights import compute_label_weights
from track_transfer.motion.selection import is_object_moving, measure_box_motion
from track_transfer.parallel import parallel_map
from track_transfer.proposals.propose import Proposer
from track_transfer.structures.boxes import Detections
from track_transfer.structures.image_labels import ABSENT, UNKNOWN
from track_transfer.training.motion_pairs import MotionPair
from track_transfer.training.pseudo_labeling import PseudoLabeler, make_target
from track_transfer.training.training_module import TrainingExample


@dataclass(frozen=True)
class MotionSelection:
    """The pairs whose object moves, the video frames that join the training set, and the images that leave it."""

    pairs: list[MotionPair]
    frames: list[TrainingExample]
    left_out: set[int | None]


def select_moving_pairs(
    pairs: Sequence[MotionPair],
    labels: Sequence[Detections],
    labeler: PseudoLabeler,
    proposer: Proposer,
    config: Config,
) -> MotionSelection:
    """By the first model's boxes. `labels` holds those of the images."""
    count, settings = len(labeler.detector.classes), config.motion
    frame_pairs = [pair for pair in pairs if pair.subject.image is None]
    views = make_rendered_views([pair.subject.pixels for pair in frame_pairs], labeler.frozen, "Frame features")

    def label_frame(row: int) -> Detections:
        view = views[row]
        proposals = proposer(view.pixels, view.tokens) if labeler.on_proposals else None
        return labeler(view, frame_pairs[row].subject.classes, proposals, Detections())

    def is_moving(pair: MotionPair, detections: Detections) -> bool:
        return is_object_moving(*measure_box_motion(pair.flow, detections.boxes), settings)

    detections = parallel_map(label_frame, range(len(views)), "Selecting frames")
    weights = compute_label_weights([*detections, *labels], count)
    moving = [pair for pair in pairs if pair.subject.image is not None and is_moving(pair, labels[pair.subject.image])]
    frames = []
    for row, pair in enumerate(frame_pairs):
        if is_moving(pair, detections[row]):
            moving.append(pair)
            target = make_target(
                pair.subject.classes, detections[row], weights[row], count, config.detector.ignore_below
            )
            # Nobody has said that a video lacks the other classes.
            frames.append(
                TrainingExample(views[row], replace(target, tags=target.tags.where(target.tags != ABSENT, UNKNOWN)))
            )
    still = {pair.subject.image for pair in pairs} - {pair.subject.image for pair in moving}
    return MotionSelection(
        moving, frames if settings.add_frames else [], still if settings.select == "images" else set()
    )
