"""The one module that maps settings to implementations, and so the only one that imports `papers`."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from track_transfer.config import Config
from track_transfer.detectors.dense_detector import DenseDetector
from track_transfer.detectors.detector import Detector
from track_transfer.detectors.ensemble_detector import EnsembleDetector
from track_transfer.detectors.student import StudentDetector
from track_transfer.detectors.token_detector import TokenDetector
from track_transfer.features.image_dataset import ImageDataset
from track_transfer.features.projection import Projection
from track_transfer.label_sources.video_evidence import VideoEvidence
from track_transfer.label_sources.window_transfer.box_transfer import Votes
from track_transfer.label_sources.window_transfer.modes import ClassModes, find_class_modes
from track_transfer.label_sources.window_transfer.pyramids import Pyramids, ResampledPyramids
from track_transfer.mining.regions import RegionEncoder
from track_transfer.papers.bandwidth_search import search_bandwidths
from track_transfer.papers.contrast_mist import ContrastMistDetector
from track_transfer.papers.contrast_rcnn import ContrastRcnnDetector
from track_transfer.papers.image_pyramids import create_image_pyramids
from track_transfer.papers.mist_detectors import PretrainedDenseDetector, ProposalMistDetector
from track_transfer.papers.multi_scale import apply_random_scale
from track_transfer.papers.pool5_regions import fit_pool5_encoder
from track_transfer.papers.proposal_detection import create_proposer
from track_transfer.papers.proposal_tracks import track_proposals
from track_transfer.papers.rcnn import RcnnDetector
from track_transfer.papers.rcnn_training import train_rcnn
from track_transfer.proposals.propose import Proposer
from track_transfer.tracking.trackers import Tracker, track_masks
from track_transfer.training.co_training import RegionTeacher, run_co_training
from track_transfer.training.self_training import Trainer, run_self_training
from track_transfer.training.training_module import TrainingMethods

# By the `kind` in detector.json: a function of the class names, the spec's values, the weights and the device.
DETECTOR_KINDS: dict[str, Callable[..., Detector]] = {
    EnsembleDetector.kind: EnsembleDetector.restore,
    DenseDetector.kind: DenseDetector.restore,
    PretrainedDenseDetector.kind: PretrainedDenseDetector.restore,
    ProposalMistDetector.kind: ProposalMistDetector.restore,
    RcnnDetector.kind: RcnnDetector.restore,
    ContrastMistDetector.kind: ContrastMistDetector.restore,
    ContrastRcnnDetector.kind: ContrastRcnnDetector.restore,
    StudentDetector.kind: StudentDetector.restore,
}


@dataclass(frozen=True)
class Methods:
    """`find_modes` also returns notes for the summary. `modes_key` holds the settings that it reads."""

    proposer: Proposer
    fit_region_encoder: Callable[[ImageDataset], RegionEncoder]
    tracker: Tracker
    create_pyramids: Callable[[ImageDataset, Projection], Pyramids]
    find_modes: Callable[[ImageDataset, Sequence[Votes], Sequence[VideoEvidence]], tuple[ClassModes, list[str]]]
    modes_key: object
    create_trainer: Callable[[RegionTeacher | None], Trainer]
    trains_on_untagged: bool


def resolve_methods(config: Config) -> Methods:
    proposer = create_proposer(config.proposals)

    def create_pyramids(dataset: ImageDataset, projection: Projection) -> Pyramids:
        if config.matching.pyramid_side is None:
            return ResampledPyramids(projection, config.matching.levels)
        return create_image_pyramids(dataset, projection, config)

    def find_modes(
        dataset: ImageDataset, votes: Sequence[Votes], videos: Sequence[VideoEvidence]
    ) -> tuple[ClassModes, list[str]]:
        if config.voting.candidates:
            return search_bandwidths(dataset, votes, videos, config)
        return find_class_modes(dataset, votes, config.voting), []

    def create_trainer(teacher: RegionTeacher | None) -> Trainer:
        if config.rcnn.enabled:
            return partial(train_rcnn, config)
        training_methods = resolve_training_methods(config)
        if teacher and training_methods.detector_type is DenseDetector:
            return partial(run_co_training, config, training_methods, teacher)
        return partial(run_self_training, config, training_methods)

    rcnn_key = config.rcnn.pool, config.rcnn.cost, config.detector.nms, config.detector.region_features
    search_key = rcnn_key if config.voting.candidates else None
    fit_encoder = fit_pool5_encoder if config.mining.descriptor == "pool5" else RegionEncoder.fit
    return Methods(
        proposer=proposer,
        fit_region_encoder=lambda dataset: fit_encoder(dataset, config, proposer),
        tracker=partial(track_proposals, proposer=proposer)
        if config.tracking.method == "proposals"
        else partial(track_masks, settings=config.tracking),
        create_pyramids=create_pyramids,
        find_modes=find_modes,
        modes_key=(config.dump_sections("voting"), search_key),
        create_trainer=create_trainer,
        trains_on_untagged=not config.rcnn.enabled,  # R-CNN would take an untagged image for a negative.
    )


def resolve_training_methods(config: Config) -> TrainingMethods:
    settings = config.detector
    detector_type: type[TokenDetector[Any, Any]] = DenseDetector
    # A single round from tags produces no boxes to train a dense head on.
    if not settings.dense or (settings.labels == "tags" and settings.rounds == 1):
        detector_type = ContrastMistDetector if settings.region_features == "contrast" else ProposalMistDetector
    elif config.mist.enabled and config.mist.pretrained:
        detector_type = PretrainedDenseDetector
    transforms = [partial(apply_random_scale, scales=settings.scales)] if settings.scales else []
    return TrainingMethods(create_proposer(config.proposals), detector_type, transforms)
