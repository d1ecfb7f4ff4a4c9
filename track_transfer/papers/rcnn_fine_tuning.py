"""Fine-tuning R-CNN's CNN to classify proposals as objects or background (Track and Transfer, section 4)."""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from track_transfer.config import Config
from track_transfer.errors import TrackTransferError
from track_transfer.features.backbone import Backbone
from track_transfer.features.image_dataset import ImageDataset
from track_transfer.features.views import make_image_view
from track_transfer.papers.rcnn import RcnnHead
from track_transfer.papers.rcnn_examples import RegionExample
from track_transfer.structures.boxes import Detections
from track_transfer.structures.losses import Losses
from track_transfer.training.loop import train_model
from track_transfer.training.optimizers import ParameterGroup
from track_transfer.utils.cache import CacheEntry


def fine_tune_network(
    head: RcnnHead, dataset: ImageDataset, examples: Sequence[RegionExample], config: Config, checkpoint: CacheEntry
) -> Backbone:
    """Tunes the head's layers in place. Returns the backbone, as a tuned copy if the head runs it."""
    background, device = len(dataset.classes), dataset.extractor.device
    classifier = nn.Linear(head.width, background + 1, device=device)
    for parameter in classifier.parameters():
        nn.init.zeros_(parameter)
    model, backbone = nn.ModuleDict({"layers": head.layers, "classify": classifier}), dataset.extractor.backbone
    groups = []
    if head.uses_backbone:
        model["backbone"] = backbone = backbone.make_trainable_copy(config.detector.frozen_below_stride)
        groups.append(ParameterGroup(backbone, config.training.backbone_rate))
    regions = [label_regions(example, background) for example in examples]

    def compute_losses(size: int) -> Losses:
        batch = sample_batch(regions, background, size, config)
        backbone.eval()  # Freezes batch normalization, since the batches are small.
        views = [make_image_view(dataset, index) for index in batch]
        _, features = head.extract_features(backbone, views, [image_regions.boxes for image_regions in batch.values()])
        classes = Detections.join(list(batch.values())).classes.to(device)
        return {"class": F.cross_entropy(classifier(features).float(), classes)}

    train_model(model, compute_losses, config.training, checkpoint, config.seed, "Fine-tuning", groups)
    return backbone.requires_grad_(False)


def label_regions(example: RegionExample, background: int) -> Detections:
    """An image's boxes and the proposals on them under their classes, and its negatives under `background`."""
    (positives, matched), negatives = example.get_positives(), example.proposals[example.is_negative()]
    background_regions = Detections.from_class(background, negatives, torch.ones(len(negatives)))
    return Detections.join([example.labels, matched.with_boxes(positives), background_regions])


def sample_batch(regions: Sequence[Detections], background: int, size: int, config: Config) -> dict[int, Detections]:
    """The regions of one pass, by image. Of `size` images, half are drawn from those with a box, half from all."""
    with_boxes = torch.tensor(
        [
            index
            for index, image_regions in enumerate(regions)
            if len(image_regions) and image_regions.classes[0] != background
        ]
    )
    if not len(with_boxes):
        raise TrackTransferError("No image has a box to fine-tune on. Try a lower voting.min_votes.")
    images = torch.cat(
        [_sample_rows(with_boxes, size - size // 2), _sample_rows(torch.arange(len(regions)), size // 2)]
    ).unique()
    candidates = Detections.join([regions[index] for index in images.tolist()])
    image_indices = images.repeat_interleave(torch.tensor([len(regions[index]) for index in images.tolist()]))
    rows, is_positive = torch.arange(len(candidates)), candidates.classes != background
    positives, negatives = (
        math.ceil(count * size / config.training.batch_size) for count in (config.rcnn.positives, config.rcnn.negatives)
    )
    rows = torch.cat([_sample_rows(rows[is_positive], positives), _sample_rows(rows[~is_positive], negatives)])
    return {index: candidates[rows[image_indices[rows] == index]] for index in image_indices[rows].unique().tolist()}


def _sample_rows(choices: Tensor, count: int) -> Tensor:
    """`count` random entries of `choices`. An entry repeats only after all have been drawn."""
    return choices[torch.randperm(len(choices)).repeat(count // max(1, len(choices)) + 1)[:count]]
