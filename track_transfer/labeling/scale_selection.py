"""Choosing the number of tiles from the size of the objects, which a quick labeling of a sample measures."""

import math
from collections.abc import Sequence
from dataclasses import replace
from statistics import median

import torch

from track_transfer.config import Config
from track_transfer.features.image_dataset import ImageDataset
from track_transfer.label_sources.scale_estimation import MAX_TILES
from track_transfer.labeling.corrections import ReviewStatus
from track_transfer.labeling.predicted_labels import predict_regions
from track_transfer.labeling.region_labeling import RegionLearner
from track_transfer.labeling.source_evidence import VideoSources
from track_transfer.proposals.generator import CandidateGenerator
from track_transfer.structures.boxes import Detections, box_sizes
from track_transfer.utils.sampling import sample_evenly

SAMPLED_IMAGES = 48
# In pixels of the backbone's input. Tiles are added until every class's typical object is this large: 1.5 tokens.
MIN_OBJECT_SIDE = 21


def select_tile_count(
    dataset: ImageDataset, generator: CandidateGenerator, review_statuses: Sequence[ReviewStatus], config: Config
) -> int:
    """`dataset` and `generator` see whole images. The user's boxes, if there are any, give the size directly."""
    long_side = dataset.extractor.long_side
    max_tiles = min(MAX_TILES, int(median(max(image.size) for image in dataset.images)) // long_side)
    if max_tiles <= 1:
        return 1
    pairs = zip(dataset.images, review_statuses, strict=True)
    objects = Detections.join([status.checked.rescale((max(image.size),) * 2, (1, 1)) for image, status in pairs])
    if not len(objects) and config.candidates.enabled:
        objects = _detect_in_sample(dataset, generator, config)
    sides = long_side * box_sizes(objects.boxes).prod(1).sqrt()
    smallest = min(
        (float(sides[objects.classes == index].median()) for index in objects.classes.unique()), default=math.inf
    )
    return max(1, min(max_tiles, math.ceil(MIN_OBJECT_SIDE / max(1, smallest))))


def _detect_in_sample(dataset: ImageDataset, generator: CandidateGenerator, config: Config) -> Detections:
    """The best box for each tag of a sample of the images, in fractions of its image's long side."""
    sample = replace(dataset, images=tuple(sample_evenly(dataset.images, SAMPLED_IMAGES))).precompute_features()
    generator.precompute(sample)
    learner = RegionLearner(sample, generator, VideoSources({}, [{} for _ in sample.classes]), config.candidates)
    classifier = learner.fit([ReviewStatus()] * len(sample.images)).classifier
    detections = predict_regions(sample, range(len(sample.images)), generator, classifier, config.detector.nms)
    best = []
    for image, predictions in zip(sample.images, detections, strict=True):
        rows = [
            int((predictions.scores * (predictions.classes == tag)).argmax())
            for tag in image.tags
            if tag in predictions.classes
        ]
        best.append(predictions[torch.tensor(rows, dtype=torch.long)].rescale((max(image.size),) * 2, image.size))
    return Detections.join(best)
