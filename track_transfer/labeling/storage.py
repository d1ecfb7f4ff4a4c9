"""A list of `ImageLabels` as named tensors."""

from collections.abc import Sequence

import torch

from track_transfer.structures.boxes import Detections
from track_transfer.structures.image_labels import ImageLabels, Instances
from track_transfer.utils.cache import Tensors

# In field order. They belong to the run format: a change needs a migration.
INSTANCE_KEYS = ("boxes", "classes", "scores", "weights", "sources", "masks")
IGNORE_REGION_KEYS = ("boxes", "classes", "scores")


def serialize_labels(labels: Sequence[ImageLabels]) -> Tensors:
    """Of at least one image. Every key starts with `labels.`."""
    instances = Instances.join([image.instances for image in labels])
    regions = Detections.join([image.ignore_regions for image in labels])
    return {
        "labels.sizes": torch.tensor([image.size for image in labels]),
        "labels.presence": torch.stack([image.presence for image in labels]),
        "labels.exhaustive": torch.stack([image.exhaustive for image in labels]),
        "labels.counts": torch.tensor([(len(image.instances), len(image.ignore_regions)) for image in labels]),
        **dict(zip((f"labels.instances.{key}" for key in INSTANCE_KEYS), vars(instances).values(), strict=True)),
        **dict(zip((f"labels.ignore.{key}" for key in IGNORE_REGION_KEYS), vars(regions).values(), strict=True)),
    }


def deserialize_labels(stored: Tensors) -> list[ImageLabels]:
    instance_counts, region_counts = stored["labels.counts"].T.tolist()
    instances = map(
        Instances, *(stored[f"labels.instances.{key}"].split(instance_counts) for key in INSTANCE_KEYS), strict=True
    )
    regions = map(
        Detections, *(stored[f"labels.ignore.{key}"].split(region_counts) for key in IGNORE_REGION_KEYS), strict=True
    )
    sizes = [(width, height) for width, height in stored["labels.sizes"].tolist()]
    return list(
        map(ImageLabels, sizes, stored["labels.presence"], stored["labels.exhaustive"], instances, regions, strict=True)
    )
