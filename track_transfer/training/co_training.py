"""Self-training with the region classifier: it labels the images for the dense head, and then both relabel them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from track_transfer.config import Config
from track_transfer.detectors.dense_detector import DenseDetector
from track_transfer.detectors.detector import Detector
from track_transfer.detectors.ensemble_detector import MEMBER_MIN_SCORE, EnsembleDetector, merge_detections
from track_transfer.detectors.region_classifier import RegionClassifier
from track_transfer.detectors.targets import TrainingTarget
from track_transfer.features.image_dataset import ImageDataset
from track_transfer.labeling.class_selection import merge_by_class
from track_transfer.labeling.corrections import ReviewStatus
from track_transfer.labeling.predicted_labels import predict_regions, select_labels
from track_transfer.labeling.thresholds import fit_operating_points
from track_transfer.parallel import parallel_map
from track_transfer.proposals.model_candidates import ModelCandidateGenerator
from track_transfer.proposals.region_candidates import RegionCandidateGenerator
from track_transfer.structures.boxes import Detections
from track_transfer.structures.image_labels import ImageLabels, LabelSource
from track_transfer.training.motion_pairs import MotionPair
from track_transfer.training.motion_selection import MotionSelection
from track_transfer.training.pseudo_labeling import PseudoLabeler
from track_transfer.training.self_training import SelfTrainer, TrainingResult
from track_transfer.training.training_module import TrainingExample, TrainingMethods
from track_transfer.utils.cache import CacheEntry

# The dense head's share of the score in a class whose labels it reproduces perfectly: if those are the classifier's
# own, and if they are all the user's.
MAX_DENSE_WEIGHT, MAX_SUPERVISED_DENSE_WEIGHT = 0.4, 0.6


@dataclass(frozen=True)
class RegionTeacher:
    """`classes` (C bools) marks the classes that the classifier labeled. The others' boxes come from masks.

    It labeled the first `image_count` images. The rest are negatives that only training uses, and have no candidates.
    """

    classifier: RegionClassifier
    generator: ModelCandidateGenerator | RegionCandidateGenerator
    classes: Tensor
    image_count: int
    track_examples: Sequence[TrainingExample] = ()


def run_co_training(
    config: Config,
    methods: TrainingMethods,
    teacher: RegionTeacher,
    dataset: ImageDataset,
    labels: Sequence[ImageLabels],
    review_statuses: Sequence[ReviewStatus],
    pairs: Sequence[MotionPair],
    checkpoint: Callable[[str], CacheEntry],
) -> TrainingResult:
    return CoTrainer(teacher, config, methods, dataset, labels, review_statuses).train(pairs, checkpoint)


class CoTrainer(SelfTrainer):
    def __init__(self, teacher: RegionTeacher, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.teacher = teacher
        self.nms_iou = self.config.detector.nms
        self.rows = range(teacher.image_count)
        self.region_detections = predict_regions(
            self.dataset, self.rows, teacher.generator, teacher.classifier, self.nms_iou
        )

    def build_examples(
        self, targets: Sequence[TrainingTarget], selection: MotionSelection | None
    ) -> list[TrainingExample]:
        return [*super().build_examples(targets, selection), *self.teacher.track_examples]

    def relabel(self, labeler: PseudoLabeler) -> tuple[Detector, list[ImageLabels]]:
        dense = labeler.detector
        assert isinstance(dense, DenseDetector)

        def detect(row: int) -> Detections:
            return dense.detect(labeler.load_tokens(self.views[row]), None, MEMBER_MIN_SCORE)

        reference = self.correct(self.initial_labels)
        reference = [reference[row] for row in self.rows]
        dense_detections = parallel_map(detect, self.rows, "Relabeling")
        # Objects that are too small for the token grid show in how poorly the dense head fits its own labels.
        fit = fit_operating_points(self._to_pixels(dense_detections), reference).f1_scores
        user_shares = _compute_user_shares(reference, len(fit))
        max_weights = MAX_DENSE_WEIGHT + (MAX_SUPERVISED_DENSE_WEIGHT - MAX_DENSE_WEIGHT) * user_shares
        weights = torch.where(self.teacher.classes, max_weights * fit, 1)
        pairs = zip(self.region_detections, dense_detections, strict=True)
        detections = self._to_pixels([merge_detections(*pair, weights, self.nms_iou) for pair in pairs])
        points = fit_operating_points(detections, reference)

        labels = list(self.initial_labels) if self.teacher.classes.all() else super().relabel(labeler)[1]
        tags = [self._get_tags(row) for row in self.rows]
        selected = select_labels(tags, list(map(points.calibrate, detections)), LabelSource.DETECTOR)
        for row, image_labels in zip(self.rows, selected, strict=True):
            labels[row] = merge_by_class(labels[row], image_labels, self.teacher.classes)
        spec = dense.spec.model_copy(update={"score_thresholds": tuple(points.thresholds.tolist())})
        return EnsembleDetector(
            DenseDetector(dense.classes, dense.extractor, dense.network, spec),
            self.teacher.classifier,
            self.teacher.generator,
            weights,
        ), labels

    def _get_tags(self, row: int) -> ImageLabels:
        image = self.dataset.images[row]
        return ImageLabels.from_tags(image.size, image.classes, len(self.dataset.classes))

    def _to_pixels(self, detections: Sequence[Detections]) -> list[Detections]:
        return [
            image_detections.rescale((1, 1), self.dataset.images[row].size)
            for row, image_detections in zip(self.rows, detections, strict=True)
        ]


def _compute_user_shares(labels: Sequence[ImageLabels], class_count: int) -> Tensor:
    """C values: the share of each class's boxes that are the user's."""
    classes = torch.cat([image.instances.classes for image in labels])
    is_user = torch.cat([image.instances.sources for image in labels]) == LabelSource.USER
    return classes[is_user].bincount(minlength=class_count) / classes.bincount(minlength=class_count).clamp(min=1)
