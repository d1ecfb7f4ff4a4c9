"""The candidates of a sample of images as padded tensors, on which label sources and classifiers are fitted."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from torchvision.ops import nms

from track_transfer.detectors.region_classifier import SCALAR_COUNT, compute_feature_blocks
from track_transfer.features.box_pooling import pool_with_surround
from track_transfer.features.image_dataset import ImageDataset
from track_transfer.parallel import parallel_map
from track_transfer.proposals.candidates import Candidates
from track_transfer.proposals.generator import CandidateGenerator
from track_transfer.structures.image_labels import ABSENT, PRESENT, UNKNOWN
from track_transfer.utils.sampling import sample_evenly

# The fraction of an image's candidates, by objectness, that models are fitted on. They score all of them.
FITTED_FRACTION, MIN_FITTED = 0.3, 200
DUPLICATE_IOU = 0.85
BLOCK_DIMENSIONS = 96
WHITENING_IMAGES = 100
# Of an eigenvalue. Full whitening (0.5) would amplify noise, and none leaves small objects to the scene's variance.
WHITENING_POWER = 0.25
EIGENVALUE_FLOOR = 0.1
PADDING_LOG_PRIOR = -100.0


@dataclass(frozen=True)
class CandidateBank:
    """K candidates in each of N images, for C classes.

    `image_indices` (N) and `class_indices` (C) refer to the dataset, and `presence` is N x C. `boxes` is N x K x 4,
    `objectness` and `is_valid` are N x K, `name_queries` is C x E, `name_logits` is N x K x C and `control_logits` is
    N: the best logit of any meaningless name.

    `features` (N x K x D) are the classifier's, less `mean` (F) and times `projection` (F x D).
    """

    image_indices: list[int]
    class_indices: list[int]
    presence: Tensor
    boxes: Tensor
    objectness: Tensor
    is_valid: Tensor
    name_queries: Tensor
    name_logits: Tensor
    control_logits: Tensor
    features: Tensor
    mean: Tensor
    projection: Tensor

    @property
    def descriptors(self) -> Tensor:
        """The features without objectness and size."""
        return self.features[..., :-SCALAR_COUNT]

    @property
    def is_positive(self) -> Tensor:
        return self.presence == PRESENT

    @property
    def is_negative(self) -> Tensor:
        return self.presence == ABSENT

    def pool_map(self, row: int, values: Tensor) -> tuple[Tensor, Tensor]:
        """The K x M means of one image's h x w x M map inside its candidates, and around them."""
        return pool_with_surround(values, self.boxes[row])


def build_candidate_bank(
    dataset: ImageDataset,
    generator: CandidateGenerator,
    image_indices: Sequence[int],
    class_indices: Sequence[int],
    name_queries: Tensor,
    control_queries: Tensor,
) -> CandidateBank:
    """The queries embed the classes' names (C x E) and meaningless ones. Every class's presence is left unknown."""

    def load_blocks(index: int) -> tuple[Candidates, list[Tensor]]:
        candidates = generator.load(dataset, index)
        count = max(MIN_FITTED, int(FITTED_FRACTION * len(candidates)))
        candidates = candidates[nms(candidates.boxes, candidates.objectness, DUPLICATE_IOU)[:count]]
        return candidates, compute_feature_blocks(dataset.load_features(index).tokens, candidates)

    sample = parallel_map(lambda i: load_blocks(i)[1], sample_evenly(image_indices, WHITENING_IMAGES), "Whitening")
    *descriptors, scalars = map(torch.cat, zip(*sample, strict=True))
    mean = torch.cat([block.mean(0) for block in (*descriptors, scalars)])
    projection = torch.block_diag(*map(_fit_whitening, descriptors), torch.eye(SCALAR_COUNT))

    def load_row(index: int) -> list[Tensor]:
        candidates, blocks = load_blocks(index)
        names, controls = map(candidates.compute_text_logits, (name_queries, control_queries))
        features = (torch.cat(blocks, 1) - mean) @ projection
        return [candidates.boxes, candidates.objectness, names, controls.amax(), features]

    rows = parallel_map(load_row, image_indices, "Candidate features")
    boxes, objectness, names, controls, features = map(list, zip(*rows, strict=True))
    pad = partial(pad_sequence, batch_first=True)
    padded_objectness = pad(objectness, padding_value=PADDING_LOG_PRIOR)
    return CandidateBank(
        list(image_indices),
        list(class_indices),
        torch.full((len(rows), len(class_indices)), UNKNOWN),
        pad(boxes),
        padded_objectness,
        padded_objectness > PADDING_LOG_PRIOR,
        name_queries,
        pad(names, padding_value=PADDING_LOG_PRIOR),
        torch.stack(controls),
        pad(features),
        mean,
        projection,
    )


def _fit_whitening(block: Tensor) -> Tensor:
    """M x B samples -> a B x D projection onto their partly whitened principal axes, with a mean square norm of 1."""
    centered = (block - block.mean(0)).double()
    values, vectors = torch.linalg.eigh(centered.T @ centered / len(block))
    values, vectors = values[-BLOCK_DIMENSIONS:].clamp(min=1e-12), vectors[:, -BLOCK_DIMENSIONS:]
    gains = (values + EIGENVALUE_FLOOR * values.mean()) ** -WHITENING_POWER
    return (vectors * gains / (values * gains.square()).sum().sqrt()).float()
