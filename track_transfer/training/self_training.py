"""Training in rounds: learn from the labels, label the images afresh under their tags, and learn again."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

from track_transfer.config import Config
from track_transfer.detectors.detector import Detector
from track_transfer.detectors.targets import TrainingTarget
from track_transfer.errors import TrackTransferError
from track_transfer.features.image_dataset import ImageDataset
from track_transfer.features.views import ImageView, make_image_view, make_rendered_views
from track_transfer.labeling.corrections import ReviewStatus, correct_labels
from track_transfer.labeling.weights import assign_weights
from track_transfer.parallel import parallel_map
from track_transfer.proposals.propose import load_proposals
from track_transfer.structures.boxes import Detections
from track_transfer.structures.image_labels import ImageLabels, Instances, LabelSource
from track_transfer.training.augmentation import AugmentedSample
from track_transfer.training.copy_paste import CopyPasteSampler, select_instance_crops
from track_transfer.training.motion_pairs import MotionPair
from track_transfer.training.motion_selection import MotionSelection, select_moving_pairs
from track_transfer.training.pseudo_labeling import PseudoLabeler
from track_transfer.training.schedule import scale_schedule
from track_transfer.training.training_module import TrainingExample, TrainingMethods, TrainingModule
from track_transfer.utils.cache import CacheEntry

# Seeds a round and names its checkpoint, so a change alters the trained weights. It is not the progress label.
ROUND_KEY = "Training round {}"
CANVAS_SHAPE = (4, 3)
# Each augmented sample costs a backbone pass, so there is one per image, or per this many draws of a round.
DRAWS_PER_AUGMENTED_SAMPLE = 6
AUGMENTED_SAMPLES_PER_IMAGE = 4


@dataclass(frozen=True)
class TrainingResult:
    """`labels` holds each image's refined labels, before corrections. `selected` counts the pairs that Eq. 8 kept."""

    detector: Detector
    labels: list[ImageLabels]
    selected: int | None


# Takes the dataset, each image's uncorrected labels and review status, the motion pairs, and checkpoints by name.
Trainer = Callable[
    [ImageDataset, Sequence[ImageLabels], Sequence[ReviewStatus], Sequence[MotionPair], Callable[[str], CacheEntry]],
    TrainingResult,
]


def run_self_training(
    config: Config,
    methods: TrainingMethods,
    dataset: ImageDataset,
    labels: Sequence[ImageLabels],
    review_statuses: Sequence[ReviewStatus],
    pairs: Sequence[MotionPair],
    checkpoint: Callable[[str], CacheEntry],
) -> TrainingResult:
    return SelfTrainer(config, methods, dataset, labels, review_statuses).train(pairs, checkpoint)


class SelfTrainer:
    """`labels` holds each image's initial labels. If none has a box, the first round learns from the tags alone."""

    def __init__(
        self,
        config: Config,
        methods: TrainingMethods,
        dataset: ImageDataset,
        labels: Sequence[ImageLabels],
        review_statuses: Sequence[ReviewStatus],
    ) -> None:
        self.config, self.methods, self.dataset = config, methods, dataset
        self.initial_labels, self.review_statuses = labels, review_statuses
        self.instance_crops = select_instance_crops(self.correct(labels), dataset.extractor.tiles)
        self.views = [make_image_view(dataset, index) for index in range(len(dataset.images))]
        proposer = methods.proposer
        self.proposals = parallel_map(
            lambda i: load_proposals(dataset, i, proposer), range(len(self.views)), "Proposals"
        )
        self._bank: list[tuple[AugmentedSample, ImageView]] = []

    def train(self, pairs: Sequence[MotionPair], checkpoint: Callable[[str], CacheEntry]) -> TrainingResult:
        config, labels, selection = self.config, list(self.initial_labels), None
        schedule = scale_schedule(config.training, len(self.views))
        requires_proposals = self.methods.detector_type.requires_proposals
        # Without boxes or a dense head, a first model only selects the images for a new one.
        reinitialize = requires_proposals and not _has_instances(labels)
        for number in range(1, config.detector.rounds + 1):
            name, prepares = f"Training round {number}", number == 1 < config.detector.rounds
            if number == 1 or reinitialize:
                labels = list(self.initial_labels)
                training_module = TrainingModule(self.dataset.classes, self.dataset.extractor, config, self.methods)
            targets = self._build_targets(labels)
            training_pairs = selection.pairs if selection else [] if reinitialize and prepares else pairs
            round_key = ROUND_KEY.format(number)
            examples, seed = self.build_examples(targets, selection), (config.seed, round_key)
            training_module.fit(examples, training_pairs, schedule, checkpoint(round_key), seed, name)
            # The dense head has learnt nothing in a round without labels.
            on_proposals = requires_proposals or not any(len(target.labels) for target in targets)
            labeler = PseudoLabeler(training_module.build_detector(), self.dataset.extractor, on_proposals)
            detector, labels = self.relabel(labeler)
            labels = assign_weights(labels)
            if prepares and config.motion.select != "none" and pairs:
                boxes = [_normalize_boxes(image) for image in labels]
                selection = select_moving_pairs(pairs, boxes, labeler, self.methods.proposer, config)
        return TrainingResult(detector, labels, len(selection.pairs) if selection else None)

    def relabel(self, labeler: PseudoLabeler) -> tuple[Detector, list[ImageLabels]]:
        """The detector after a round, and the labels that it gives the images."""
        return labeler.detector, parallel_map(partial(self._relabel, labeler), range(len(self.views)), "Relabeling")

    def correct(self, labels: Sequence[ImageLabels]) -> list[ImageLabels]:
        return [correct_labels(*pair) for pair in zip(labels, self.review_statuses, strict=True)]

    def _build_targets(self, labels: Sequence[ImageLabels]) -> list[TrainingTarget]:
        # A few checked boxes must not pass for a labelled set in a round that has only tags.
        corrected = self.correct(labels) if _has_instances(labels) else labels
        return [
            replace(TrainingTarget.from_labels(image, self.config.detector.ignore_below), proposals=proposals)
            for image, proposals in zip(corrected, self.proposals, strict=True)
        ]

    def build_examples(
        self, targets: Sequence[TrainingTarget], selection: MotionSelection | None
    ) -> list[TrainingExample]:
        augmented_samples = self._sample_augmentations(targets)
        left_out, frames = (selection.left_out, selection.frames) if selection else (set(), [])
        images = [
            TrainingExample(self.views[index], target) for index, target in enumerate(targets) if index not in left_out
        ]
        if augmented_samples and self.dataset.extractor.tiles > 1:
            images = []  # A whole tiled image is mostly background, at many times the cost of a composite.
        if not images and not augmented_samples and not frames:
            raise TrackTransferError("No image's object moves enough to be selected. Lower motion.min_motion.")
        return [*images, *augmented_samples, *frames]

    def _sample_augmentations(self, targets: Sequence[TrainingTarget]) -> list[TrainingExample]:
        """The bank is drawn once, when there first are labels, so that its features are computed once."""
        config, extractor = self.config, self.dataset.extractor
        if not self._bank and (labeled := sum(len(target.labels) > 0 for target in targets)):
            sizes, canvas = [view.size for view in self.views], extractor.get_input_size(CANVAS_SHAPE)
            sampler = CopyPasteSampler(sizes, targets, self.instance_crops, canvas, config.crowds, config.seed)
            schedule = scale_schedule(config.training, len(self.views))
            sample_count = schedule.steps * schedule.batch_size * schedule.accumulation
            count = min(config.crowds.composites, AUGMENTED_SAMPLES_PER_IMAGE * labeled)
            plans = [
                sampler.sample()
                for _ in range(min(count, max(len(self.views), sample_count // DRAWS_PER_AUGMENTED_SAMPLE)))
            ]
            renders = [partial(plan.render, lambda index: self.views[index].pixels()) for plan in plans]
            views = make_rendered_views(renders, extractor, "Composites", precompute=not config.detector.fine_tune)
            self._bank = list(zip(plans, views, strict=True))
        return [TrainingExample(view, plan.build_target(targets)) for plan, view in self._bank]

    def _relabel(self, labeler: PseudoLabeler, index: int) -> ImageLabels:
        initial = self.initial_labels[index]
        if not (tags := initial.present_classes):
            return initial
        detections = labeler(self.views[index], tags, self.proposals[index], _normalize_boxes(initial))
        return initial.with_instances(
            Instances.from_detections(detections.rescale((1, 1), initial.size), LabelSource.DETECTOR)
        )


def _has_instances(labels: Sequence[ImageLabels]) -> bool:
    return any(len(image.instances) for image in labels)


def _normalize_boxes(labels: ImageLabels) -> Detections:
    return labels.instances.to_detections().rescale(labels.size, (1, 1))
