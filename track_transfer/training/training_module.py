"""A detector in training: batches in, losses out."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from track_transfer.config import Config
from track_transfer.detectors.network import TokenNetwork
from track_transfer.detectors.siamese import SiameseLoss
from track_transfer.detectors.targets import TrainingTarget
from track_transfer.detectors.token_detector import TokenDetector
from track_transfer.features.extractor import FeatureExtractor
from track_transfer.features.views import ImageView, stack_padded
from track_transfer.proposals.propose import Proposer
from track_transfer.settings import TrainingSettings
from track_transfer.structures.losses import Losses
from track_transfer.training.loop import train_model
from track_transfer.training.motion_pairs import MotionPair
from track_transfer.training.optimizers import ParameterGroup
from track_transfer.utils.cache import CacheEntry

# The adversary learns slowly, so that the heads keep up with it.
DROP_BLOCK_RATE = 0.01
# How often an image without labels is drawn, against one with them.
UNLABELED_SAMPLING_WEIGHT = 0.5


@dataclass(frozen=True)
class TrainingExample:
    view: ImageView
    target: TrainingTarget


@dataclass(frozen=True)
class TrainingMethods:
    """What a recipe plugs into self-training. `transforms` are applied to each example of a batch."""

    proposer: Proposer
    detector_type: type[TokenDetector[Any, Any]]
    transforms: Sequence[Callable[[ImageView, TrainingTarget, FeatureExtractor], tuple[ImageView, TrainingTarget]]] = ()


class TrainingModule(nn.Module):
    """The network, with what only training needs: the Siamese projection, and a backbone of its own to fine-tune."""

    def __init__(
        self, classes: tuple[str, ...], extractor: FeatureExtractor, config: Config, methods: TrainingMethods
    ) -> None:
        super().__init__()
        self.classes, self.extractor, self.config = classes, extractor, config
        self.methods, self.spec = methods, methods.detector_type.make_spec(config.model_dump())
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(config.seed)
            self.network: TokenNetwork = methods.detector_type.build_network(
                self.spec, extractor.backbone.channels, len(classes), config.features.weights
            )
            self.siamese = SiameseLoss(self.network.width, config.motion.contrast == "region")
        self.backbone = None
        if config.detector.fine_tune:
            self.backbone = extractor.backbone.make_trainable_copy(config.detector.frozen_below_stride)
            self.backbone.unit_length = not self.spec.uses_raw_tokens
        self.to(extractor.device)

    def fit(
        self,
        examples: Sequence[TrainingExample],
        pairs: Sequence[MotionPair],
        settings: TrainingSettings,
        checkpoint: CacheEntry,
        seed: object,
        description: str,
    ) -> None:
        has_labels = any(len(example.target.labels) for example in examples)
        example_weights = torch.tensor(
            [1.0 if len(example.target.labels) else UNLABELED_SAMPLING_WEIGHT for example in examples]
        )
        # Upright and wide images go in separate batches, so that little is padding.
        upright = torch.tensor([example.view.size[1] > example.view.size[0] for example in examples])

        def losses(size: int) -> Losses:
            sampling_weights = example_weights * (upright == upright[example_weights.multinomial(1)])
            batch = [
                examples[row]
                for row in sampling_weights.multinomial(min(size, int(sampling_weights.count_nonzero()))).tolist()
            ]
            for transform in self.methods.transforms:
                batch = [TrainingExample(*transform(row.view, row.target, self.extractor)) for row in batch]
            named = self._compute_detection_losses(batch, has_labels)
            if len(pairs) > 1 and self.config.motion.weight:
                pair_batch = [pairs[row] for row in torch.randperm(len(pairs))[: max(2, size)].tolist()]
                maps = self._compute_feature_maps(
                    [pair.image for pair in pair_batch] + [pair.motion for pair in pair_batch]
                )
                named["siamese"] = self.config.motion.weight * self.siamese(*maps.chunk(2))
            return named

        train_model(self, losses, settings, checkpoint, seed, description, self.list_parameter_groups())

    def list_parameter_groups(self) -> list[ParameterGroup]:
        groups = [ParameterGroup(self.network.neck, is_hidden=True)]
        if mist := self.network.mist:
            groups += [ParameterGroup(mist.reduce, is_hidden=True), ParameterGroup(mist.layers, is_hidden=True)]
            groups.append(ParameterGroup(mist.drop_block, DROP_BLOCK_RATE))
        if self.backbone is not None:
            groups.append(ParameterGroup(self.backbone, self.config.training.backbone_rate))
        return groups

    def build_detector(self) -> TokenDetector[Any, Any]:
        extractor = self.extractor
        if self.backbone is not None:
            tuned = copy.deepcopy(self.backbone).requires_grad_(False)
            extractor = FeatureExtractor(self.config.features, extractor.device, extractor.cache, tuned)
        return self.methods.detector_type(self.classes, extractor, self.network, self.spec)

    def _compute_detection_losses(self, batch: Sequence[TrainingExample], has_labels: bool) -> Losses:
        stride = self.extractor.backbone.stride
        grids = [(example.view.size[0] // stride, example.view.size[1] // stride) for example in batch]
        targets = [
            example.target.to_grid(grid, self.extractor.device) for example, grid in zip(batch, grids, strict=True)
        ]
        return self.network.compute_losses(
            self._compute_feature_maps([example.view for example in batch]),
            targets,
            grids,
            has_labels,
            self.config.mist,
        )

    def _compute_feature_maps(self, views: Sequence[ImageView]) -> Tensor:
        if self.backbone is None:
            return self.network.compute_feature_maps(
                stack_padded([view.tokens() for view in views]).to(self.extractor.device)
            )
        pixels = stack_padded([torch.from_numpy(view.pixels()) for view in views]).to(self.extractor.device)
        # Batch statistics of a few images would spoil a pretrained backbone.
        return self.network.compute_feature_maps(
            self.backbone.eval().compute_tokens(pixels.permute(0, 3, 1, 2).float())
        )
