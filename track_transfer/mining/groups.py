"""Which images mining compares. Comparing all pairs would grow with the square of their number."""

import math

from track_transfer.features.image_dataset import ImageDataset
from track_transfer.settings import MiningSettings
from track_transfer.utils.sampling import sample_evenly

MIN_PER_CLASS = 20
REFERENCES_PER_POSITIVE = 5


def sample_reference_images(dataset: ImageDataset, settings: MiningSettings) -> list[int]:
    """The images that a region is compared with: an even sample, plus a minimum number for each class."""
    class_samples = (
        sample_evenly(dataset.get_positives(index), MIN_PER_CLASS) for index in range(len(dataset.classes))
    )
    return sorted(set(sample_evenly(range(len(dataset.images)), settings.witnesses)).union(*class_samples))


def split_positives(positives: list[int], settings: MiningSettings) -> list[list[int]]:
    """A class's images in groups that are mined separately, each against the reference images that lack the class."""
    count = math.ceil(len(positives) * REFERENCES_PER_POSITIVE / (settings.witnesses or math.inf))
    count = min(len(positives), max(1, count))
    return [positives[start::count] for start in range(count)]
