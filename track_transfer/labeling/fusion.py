"""The final boxes of one image and class, each with a score that predicts whether it is right."""

from collections.abc import Mapping, Sequence

import torch

from track_transfer.features.image_dataset import ImageDataset
from track_transfer.label_sources.mask_transfer.mask_prediction import InstanceMask
from track_transfer.label_sources.window_transfer.modes import ClassModes
from track_transfer.label_sources.window_transfer.voting import Modes, compute_vote_agreement
from track_transfer.structures.boxes import Detections, Size, rescale_boxes
from track_transfer.structures.image_labels import ImageLabels, Instances, LabelSource

# Voting that is half as strong as this many votes scores one half.
TYPICAL_VOTES = 20.0
# Stands in for the agreement where no region voted, and keeps one dissenting mode from ruling a box out.
AGREEMENT_FLOOR = 0.25


def fuse_masks_and_votes(
    dataset: ImageDataset, index: int, modes: ClassModes, instance_masks: Mapping[int, Sequence[InstanceMask]]
) -> ImageLabels:
    """One image's labels: from its masks (by class index) if it has any, and otherwise from the modes of its votes."""
    image = dataset.images[index]
    if instance_masks:
        boxes = [fuse_boxes(tag, instance_masks[tag], modes[tag].get(index), image.size) for tag in image.tags]
        masks = torch.stack([instance.mask for tag in image.tags for instance in instance_masks[tag]])
        instances = Instances.from_detections(Detections.join(boxes), LabelSource.MASK_TRANSFER, masks)
    else:
        boxes = [votes_to_boxes(tag, modes[tag][index]) for tag in image.tags if index in modes[tag]]
        instances = Instances.from_detections(Detections.join(boxes), LabelSource.WINDOW_TRANSFER)
    return ImageLabels.from_tags(image.size, image.classes, len(dataset.classes)).with_instances(instances)


def fuse_boxes(class_index: int, instance_masks: Sequence[InstanceMask], modes: Modes | None, size: Size) -> Detections:
    """Masks give the boxes, since they are tighter. Votes are independent evidence, and so tell which to trust."""
    boxes = rescale_boxes(torch.stack([instance_mask.box for instance_mask in instance_masks]), (1, 1), size)
    mass, response = torch.tensor([(instance_mask.mass, instance_mask.response) for instance_mask in instance_masks]).T
    agreement = compute_vote_agreement(boxes, modes).clamp(min=AGREEMENT_FLOOR)
    return Detections.from_class(class_index, boxes, (agreement * mass).sqrt() * response.clamp(0.01, 1))


def votes_to_boxes(class_index: int, modes: Modes) -> Detections:
    return Detections.from_class(class_index, modes.boxes, modes.votes / (modes.votes + TYPICAL_VOTES))
