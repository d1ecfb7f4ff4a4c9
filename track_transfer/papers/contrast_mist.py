"""MIST on a frozen transformer's tokens. It has MIST's heads and losses, on features that show a box's extent."""

from functools import partial

import torch
from torch import Tensor, nn

from track_transfer.detectors.mist import MistHead, MistOutput, MistSpec
from track_transfer.papers.mist_detectors import ProposalMistDetector, ProposalMistNetwork, ProposalMistSpec
from track_transfer.papers.region_contrast import SHAPE_DIMENSIONS, describe_regions


class ContrastMistHead(MistHead):
    """The two streams share one linear classifier: `what` applies it inside a box, and `where` to the box's contrast.

    With weights of its own, `where` would learn to find one part, such as a head, against the rest of the object.
    """

    def __init__(self, width: int, class_count: int, spec: MistSpec) -> None:
        channels = spec.channels or width
        layers = nn.Linear(2 * channels + SHAPE_DIMENSIONS, spec.hidden), nn.Linear(spec.hidden, spec.hidden)
        super().__init__(width, class_count, spec, layers)
        self.streams = nn.Linear(channels, class_count + 1, bias=False)
        nn.init.zeros_(self.streams.weight)

    def forward(self, maps: Tensor, boxes: Tensor) -> MistOutput:
        inside, contrast, shape = describe_regions(self.reduce(maps), boxes)
        if self.training:
            inside = self.drop_block(self.pool(maps, boxes)).mean((2, 3)).view_as(inside)
        hidden = self.layers(torch.cat([inside, contrast, shape], 2).flatten(0, 1)).unflatten(0, boxes.shape[:2])
        return self.build_output(hidden, self.streams(inside).float(), self.streams(contrast).float())


class ContrastMistNetwork(ProposalMistNetwork):
    def __init__(self, channels: int, class_count: int, width: int, spec: MistSpec) -> None:
        super().__init__(channels, width, partial(ContrastMistHead, class_count=class_count, spec=spec))
        # Wider kernels would mix a box's surround into its inside.
        self.neck = nn.Conv2d(channels, width, 1)

    def compute_feature_maps(self, tokens: Tensor) -> Tensor:
        """A batch's zero padding takes its image's mean, at which it adds no contrast."""
        maps, is_image = super().compute_feature_maps(tokens), tokens[:, None].any(4)
        means = (maps * is_image).sum((2, 3), keepdim=True) / is_image.sum((2, 3), keepdim=True)
        return maps.where(is_image, means)


class ContrastMistDetector(ProposalMistDetector):
    kind = "contrast_mist"

    @classmethod
    def build_network(
        cls, spec: ProposalMistSpec, channels: int, class_count: int, weights: str
    ) -> ContrastMistNetwork:
        if spec.mist is None or spec.width is None:
            raise ValueError("this kind of detector needs values for mist and width; got null")
        return ContrastMistNetwork(channels, class_count, spec.width, spec.mist)
