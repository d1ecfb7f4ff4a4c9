"""The boxes of `--proposals`: they replace the proposals of mining, and join the candidate boxes."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import torch
from torch import Tensor

from track_transfer.datasets.box_files import read_boxes
from track_transfer.errors import InputProblemsError
from track_transfer.features.image_dataset import ImageDataset, ImageRecord
from track_transfer.mining.regions import RegionEncoder
from track_transfer.proposals.candidates import Candidates
from track_transfer.proposals.model_candidates import ModelCandidateGenerator
from track_transfer.proposals.region_candidates import RegionCandidateGenerator
from track_transfer.structures.boxes import pairwise_iou, rescale_boxes
from track_transfer.utils.files import hash_values

logger = logging.getLogger(__name__)

# Added to a proposal's log prior, so that non-maximum suppression prefers it to a duplicate of the same rank.
TIE_MARGIN = 1e-3


@dataclass(frozen=True)
class GivenProposals:
    """`boxes` maps an image's digest to N x 4 boxes in fractions of it, the best first. N is at least 1."""

    boxes: Mapping[str, Tensor]
    key: str

    @classmethod
    def read(cls, path: Path, images: Sequence[ImageRecord], max_count: int) -> Self:
        """Each image keeps its `max_count` highest-scoring boxes, whatever their classes."""
        digests, boxes, truncated_count = {image.name: image.digest for image in images}, {}, 0
        for image in read_boxes(path, {image.name: image.size for image in images}).images:
            if len(image.detections):
                best = image.detections.scores.argsort(descending=True, stable=True)[:max_count]
                boxes[digests[image.name]] = rescale_boxes(image.detections.boxes[best], image.size, (1, 1))
                truncated_count += len(image.detections) > max_count
        if not boxes:
            raise InputProblemsError([f"{path}: holds no box for any of the images"])
        logger.info("Proposals: from %s for %d of %d images", path.name, len(boxes), len(images))
        if truncated_count:
            logger.warning("%s: %d images keep only their best %d (proposals.count)", path, truncated_count, max_count)
        return cls(boxes, hash_values({digest: hash_values(rows.tolist()) for digest, rows in boxes.items()}))

    def extend_candidates(self, image: ImageRecord, candidates: Candidates) -> Candidates:
        """The file's scores have an unknown scale, so the n-th proposal takes the n-th highest objectness.

        The box model cannot embed a box that it did not predict: each takes that of the candidate it overlaps most.
        """
        if (boxes := self.boxes.get(image.digest)) is None:
            return candidates
        nearest = candidates[pairwise_iou(boxes, candidates.boxes).argmax(1)]
        ranks = torch.arange(len(boxes)).clamp(max=len(candidates) - 1)
        objectness = candidates.objectness.sort(descending=True).values[ranks] + TIE_MARGIN
        return Candidates.join([candidates, Candidates(boxes, objectness, nearest.embeddings, nearest.calibration)])


@dataclass(frozen=True)
class GivenProposalEncoder(RegionEncoder):
    """Computes descriptors as `base` does. An image without given proposals keeps those of `base`."""

    base: RegionEncoder
    proposals: GivenProposals

    @classmethod
    def wrap(cls, base: RegionEncoder, proposals: GivenProposals) -> Self:
        key = hash_values(base.key, proposals.key)
        return cls(base.dataset, base.config, base.proposer, key, base.projection, base, proposals)

    def extract_features(self, tokens: Tensor, boxes: Tensor) -> Tensor:
        return self.base.extract_features(tokens, boxes)

    def extract_image_features(self, index: int, boxes: Tensor) -> Tensor:
        return self.base.extract_image_features(index, boxes)

    def load_proposals(self, index: int) -> Tensor:
        boxes = self.proposals.boxes.get(self.dataset.images[index].digest)
        return self.base.load_proposals(index) if boxes is None else boxes[: self.config.mining.proposals]


# A detector is saved by its generator's type, so these two are subclasses and not one wrapper.
@dataclass(frozen=True)
class ExtendedModelGenerator(ModelCandidateGenerator):
    proposals: GivenProposals

    def load(self, dataset: ImageDataset, index: int) -> Candidates:
        return self.proposals.extend_candidates(dataset.images[index], super().load(dataset, index))


@dataclass(frozen=True)
class ExtendedRegionGenerator(RegionCandidateGenerator):
    proposals: GivenProposals

    def load(self, dataset: ImageDataset, index: int) -> Candidates:
        return self.proposals.extend_candidates(dataset.images[index], super().load(dataset, index))
