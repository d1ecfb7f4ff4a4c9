"""Training R-CNN on transferred boxes (Track and Transfer, section 3.3). Boxes are in fractions of their image."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property, partial

import torch
import torch.nn.functional as F
from torch import Tensor

from track_transfer.config import Config
from track_transfer.detectors.roi_ops import encode_offsets
from track_transfer.features.backbone import hash_weights
from track_transfer.features.extractor import FeatureExtractor
from track_transfer.features.image_dataset import ImageDataset
from track_transfer.features.views import make_image_view
from track_transfer.labeling.corrections import ReviewStatus, correct_labels
from track_transfer.papers.contrast_rcnn import ContrastRcnnDetector
from track_transfer.papers.linear_models import HardNegativeSvm, compute_norm_scale, fit_box_regression
from track_transfer.papers.proposal_detection import create_proposer
from track_transfer.papers.rcnn import RcnnDetector, RcnnHead, margins_to_scores
from track_transfer.papers.rcnn_examples import RegionExample
from track_transfer.papers.rcnn_fine_tuning import fine_tune_network
from track_transfer.parallel import parallel_map
from track_transfer.proposals.propose import load_proposals
from track_transfer.structures.boxes import Detections
from track_transfer.structures.image_labels import ImageLabels, Instances, LabelSource
from track_transfer.training.motion_pairs import MotionPair
from track_transfer.training.self_training import TrainingResult
from track_transfer.utils.cache import CacheEntry
from track_transfer.utils.files import hash_values
from track_transfer.utils.progress import show_progress

# The margin of a class that has no SVM, because it has no positives or no negatives.
UNTRAINED_BIAS = -10.0


class RegionFeatures:
    """Region features from one backbone and head. `get_entry` returns the cache entry of an image's fc7."""

    def __init__(
        self,
        dataset: ImageDataset,
        extractor: FeatureExtractor,
        head: RcnnHead,
        config: Config,
        get_entry: Callable[..., CacheEntry],
    ) -> None:
        self.dataset, self.extractor, self.head = dataset, extractor, head
        self.config, self.get_entry = config, get_entry
        self.indices = range(len(dataset.images))
        proposer = create_proposer(config.proposals)
        self.proposals = parallel_map(lambda i: load_proposals(dataset, i, proposer), self.indices, "Proposals")
        self.key = hash_values(
            extractor.image_key, hash_weights(head.layers), head.key, config.dump_sections("proposals")
        )

    @torch.no_grad()
    def extract_for_boxes(self, index: int, boxes: Tensor) -> tuple[Tensor, Tensor]:
        """The pool5 and fc7 of N x 4 boxes in an image."""
        pooled, features = self.head.extract_features(
            self.extractor.backbone, [make_image_view(self.dataset, index)], [boxes]
        )
        return pooled.cpu(), features.cpu()

    def extract_for_proposals(self, index: int) -> Tensor:
        """The R x D fc7 of an image's proposals."""
        entry = self.get_entry(self.dataset.images[index].digest, self.key)
        stored = entry.get_or_compute(lambda: {"fc7": self.extract_for_boxes(index, self.proposals[index])[1].half()})
        return stored["fc7"].float()

    @cached_property
    def scale(self) -> float:
        """See `compute_norm_scale`. Also fills the cache in parallel, for the sequential passes that follow."""
        norms = parallel_map(
            lambda i: self.extract_for_proposals(i).norm(dim=1).mean(), self.indices, "Proposal features"
        )
        return compute_norm_scale(torch.stack(norms))

    def build_examples(self, labels: Sequence[Detections]) -> list[RegionExample]:
        rows = zip(self.dataset.images, self.proposals, labels, strict=True)
        return [RegionExample(image.tags, proposals, image_labels) for image, proposals, image_labels in rows]


def build_untrained_detector(dataset: ImageDataset, config: Config) -> RcnnDetector:
    detector_type = ContrastRcnnDetector if config.detector.region_features == "contrast" else RcnnDetector
    extractor, spec = dataset.extractor, detector_type.make_spec(config.model_dump())
    network = detector_type.build_network(
        spec, extractor.backbone.channels, len(dataset.classes), config.features.weights
    )
    return detector_type(dataset.classes, extractor, network.to(extractor.device).eval(), spec)


def load_pretrained_features(dataset: ImageDataset, head: RcnnHead, config: Config) -> RegionFeatures:
    """The features of the pretrained network, which all runs share through the cache."""
    return RegionFeatures(dataset, dataset.extractor, head, config, partial(dataset.extractor.cache.get_entry, "fc7"))


def train_rcnn(
    config: Config,
    dataset: ImageDataset,
    labels: Sequence[ImageLabels],
    review_statuses: Sequence[ReviewStatus],
    pairs: Sequence[MotionPair],
    checkpoint: Callable[..., CacheEntry],
) -> TrainingResult:
    """The latent update, fine-tuning, the SVMs and box regression, each if the settings ask for it. Ignores `pairs`."""
    detector = build_untrained_detector(dataset, config)
    extractor, head = detector.extractor, detector.network.rcnn
    features = load_pretrained_features(dataset, head, config)

    def build_corrected_examples(labels: Sequence[ImageLabels]) -> list[RegionExample]:
        return [
            RegionExample(image.present_classes, proposals, image.instances.to_detections().rescale(image.size, (1, 1)))
            for image, proposals in zip(
                map(correct_labels, labels, review_statuses, strict=True), features.proposals, strict=True
            )
        ]

    examples = build_corrected_examples(labels)
    if config.rcnn.latent_update:
        labels = [
            image.with_instances(
                Instances.from_detections(example.labels.rescale((1, 1), image.size), LabelSource.DETECTOR)
            )
            for image, example in zip(labels, apply_latent_update(features, examples), strict=True)
        ]
        examples = build_corrected_examples(labels)
    if config.detector.fine_tune:
        tuned = fine_tune_network(head, dataset, examples, config, checkpoint("fine-tuning"))
        extractor = FeatureExtractor(config.features, extractor.device, extractor.cache, tuned)
        features = RegionFeatures(dataset, extractor, head, config, checkpoint)
    head.svms.load_state_dict(dict(zip(("weight", "bias"), fit_svms(features, examples), strict=True)))
    if config.rcnn.regression:
        _fit_regression(features, examples)
    return TrainingResult(replace(detector, extractor=extractor), list(labels), None)


def fit_svms(features: RegionFeatures, examples: Sequence[RegionExample]) -> tuple[Tensor, Tensor]:
    """The weights (C x D) and biases (C) of every class, from one pass over the images."""
    scale, labeled_indices = features.scale, [index for index, example in enumerate(examples) if len(example.labels)]
    box_features = parallel_map(
        lambda i: features.extract_for_boxes(i, examples[i].labels.boxes)[1], labeled_indices, "Box features"
    )
    classes = Detections.join([example.labels for example in examples]).classes
    svms = {
        class_index: HardNegativeSvm(torch.cat(box_features)[classes == class_index], scale, features.config.rcnn.cost)
        for class_index in classes.unique().tolist()
    }
    for index, example in enumerate(show_progress(examples, "Hard negatives", len(examples))):
        proposal_features = features.extract_for_proposals(index)
        for class_index, svm in svms.items():
            svm.add_hard_negatives(proposal_features, example.is_negative(class_index))
    class_count = len(features.dataset.classes)
    weights, biases = torch.zeros(class_count, features.head.width), torch.full((class_count,), UNTRAINED_BIAS)
    for class_index, svm in svms.items():
        svm.refit()
        if svm.is_fitted:
            weights[class_index], biases[class_index] = svm.weights, svm.bias
    return weights, biases


def apply_latent_update(features: RegionFeatures, examples: Sequence[RegionExample]) -> list[RegionExample]:
    weights, biases = fit_svms(features, examples)
    has_svm = biases != UNTRAINED_BIAS  # The other classes keep their boxes.

    def update_example(index: int) -> RegionExample:
        example = examples[index]
        if not example.tags:
            return example
        updated = example.apply_latent_update(
            margins_to_scores(F.linear(features.extract_for_proposals(index), weights, biases))
        )
        before, after = example.labels, updated.labels
        return replace(
            example, labels=Detections.join([before[~has_svm[before.classes]], after[has_svm[after.classes]]])
        )

    return parallel_map(update_example, features.indices, "Latent update")


def _fit_regression(features: RegionFeatures, examples: Sequence[RegionExample]) -> None:
    pairs = {index: pair for index, example in enumerate(examples) if len((pair := example.get_positives())[0])}
    if not pairs:
        return
    pooled = torch.cat(
        parallel_map(lambda i: features.extract_for_boxes(i, pairs[i][0])[0], list(pairs), "Box regression")
    )
    targets = Detections.join([matched for _, matched in pairs.values()])
    offsets = encode_offsets(torch.cat([proposals for proposals, _ in pairs.values()]), targets.boxes)
    regress = features.head.regress
    for class_index in targets.classes.unique().tolist():
        is_in_class, outputs = targets.classes == class_index, slice(4 * class_index, 4 * class_index + 4)
        weights, biases = fit_box_regression(pooled[is_in_class], offsets[is_in_class])
        regress.weight[outputs].copy_(weights)
        regress.bias[outputs].copy_(biases)
