"""The region classifier of a run: fitting it on the label sources, and storing it with the transfer stage."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from track_transfer.detectors.region_classifier import RegionClassifier
from track_transfer.label_sources.size_prior import SizePriors
from track_transfer.labeling.assessment import assess_classes
from track_transfer.labeling.class_selection import merge_by_class, select_region_classes
from track_transfer.labeling.predicted_labels import find_doubtful_tags, predict_regions, select_labels
from track_transfer.labeling.region_labeling import ClassDiagnostics, RegionLearner
from track_transfer.labeling.source_evidence import VideoSources
from track_transfer.pipeline.transfer_sources import MaskTransfer, TrackedVideos, WindowTransfer
from track_transfer.pipeline.workspace import Workspace
from track_transfer.structures.image_labels import ImageLabels, LabelSource
from track_transfer.structures.summary import ClassQuality
from track_transfer.training.co_training import RegionTeacher
from track_transfer.utils.cache import Tensors

# Keys of evidence.safetensors. They belong to the run format: a change needs a migration.
CLASSIFIER_PREFIX, CLASSES_KEY = "classifier.", "region classes"


@dataclass(frozen=True)
class RegionLabels:
    """`wrong_tags` and `missing_tags` hold, for each class, the names of the images that contradict their tags."""

    teacher: RegionTeacher
    labels: list[ImageLabels]
    diagnostics: list[ClassDiagnostics]
    quality: list[ClassQuality]
    wrong_tags: list[list[str]]
    missing_tags: list[list[str]]

    def to_tensors(self) -> Tensors:
        return self.teacher.classifier.state_dict(prefix=CLASSIFIER_PREFIX) | {CLASSES_KEY: self.teacher.classes}


def create_region_learner(workspace: Workspace, videos: TrackedVideos, windows: WindowTransfer) -> RegionLearner:
    dataset, generator = workspace.labeled_dataset, workspace.candidate_generator
    # A box model's objectness already tells one object from a group.
    size_classes = dataset.classes if workspace.config.candidates.model is None else ()
    size_videos = {
        index: [row.video for row in videos.evidence if row.is_usable_for(name)]
        for index, name in enumerate(size_classes)
    }
    track_models = {index: statistics.fit() for index, statistics in videos.statistics.items()}
    sources = VideoSources(track_models, windows.modes, SizePriors(size_videos))
    return RegionLearner(dataset, generator, sources, workspace.config.candidates, workspace.custom_sources)


def label_with_regions(
    workspace: Workspace,
    videos: TrackedVideos,
    windows: WindowTransfer,
    masks: MaskTransfer | None,
    transferred: Sequence[ImageLabels],
) -> RegionLabels:
    """`transferred` holds the tagged images' labels from `masks`, which stay for the classes where they are better."""
    dataset, config, generator = workspace.labeled_dataset, workspace.config, workspace.candidate_generator
    learner, statuses = create_region_learner(workspace, videos, windows), workspace.list_review_statuses(dataset)
    model = learner.fit(statuses)
    predictions = predict_regions(dataset, range(len(dataset.images)), generator, model.classifier, config.detector.nms)
    predictions = [
        detections.rescale((1, 1), image.size) for detections, image in zip(predictions, dataset.images, strict=True)
    ]
    tags = [ImageLabels.from_tags(image.size, image.classes, len(dataset.classes)) for image in dataset.images]
    labels = select_labels(tags, predictions, LabelSource.REGION_CLASSIFIER)
    classes = torch.ones(len(dataset.classes)).bool()
    if masks:
        tagged = labels[: len(transferred)]
        classes = select_region_classes(transferred, masks.responses, tagged, model.diagnostics)
        labels[: len(tagged)] = [merge_by_class(*pair, classes) for pair in zip(transferred, tagged, strict=True)]
    wrong_tags, missing_tags = (
        [[dataset.images[row].name for row in column.nonzero()[:, 0].tolist()] for column in (mask & classes).T]
        for mask in find_doubtful_tags(predictions, torch.stack([image_tags.presence for image_tags in tags]))
    )
    teacher = RegionTeacher(model.classifier, generator, classes, len(labels))
    quality = assess_classes(
        learner, model, statuses, predictions, config.detector.nms, (~classes).nonzero()[:, 0].tolist()
    )
    return RegionLabels(teacher, labels, model.diagnostics, quality, wrong_tags, missing_tags)


def read_region_teacher(workspace: Workspace, stored: Tensors) -> RegionTeacher | None:
    """From the tensors of the transfer stage. None if the region classifier labeled no class."""
    if CLASSES_KEY not in stored or not stored[CLASSES_KEY].any():
        return None
    classifier = RegionClassifier.from_tensors(stored, CLASSIFIER_PREFIX)
    return RegionTeacher(
        classifier, workspace.candidate_generator, stored[CLASSES_KEY], len(workspace.labeled_dataset.images)
    )
