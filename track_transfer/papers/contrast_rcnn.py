"""R-CNN on a frozen transformer's cached tokens, with region features that show a box's extent."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from track_transfer.features.backbone import Backbone
from track_transfer.features.views import ImageView
from track_transfer.papers.rcnn import DROPOUT, RcnnDetector, RcnnHead, RcnnNetwork, RcnnSpec
from track_transfer.papers.region_contrast import SHAPE_DIMENSIONS, describe_regions
from track_transfer.structures.boxes import get_size, rescale_boxes

HIDDEN = 256


class ResidualLayers(nn.Module):
    """Stands for fc6 and fc7. It is the identity until it is fine-tuned."""

    def __init__(self, width: int) -> None:
        super().__init__()
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(0)  # The weights are part of the cache key of the features.
            self.expand = nn.Sequential(nn.Linear(width, HIDDEN), nn.ReLU(), nn.Dropout(DROPOUT))
        self.project = nn.Linear(HIDDEN, width, bias=False)
        nn.init.zeros_(self.project.weight)

    def forward(self, features: Tensor) -> Tensor:
        return features + self.project(self.expand(features))


class ContrastRcnnHead(RcnnHead):
    uses_backbone = False

    def __init__(self, channels: int, class_count: int) -> None:
        width = 2 * channels + SHAPE_DIMENSIONS
        super().__init__(ResidualLayers(width), width, width, class_count)

    @property
    def key(self) -> object:
        return "contrast"

    def pool(self, backbone: Backbone, views: Sequence[ImageView], boxes: Sequence[Tensor]) -> Tensor:
        def describe(view: ImageView, image_boxes: Tensor) -> Tensor:
            tokens = view.tokens().to(self.svms.weight.device)
            maps = tokens.permute(2, 0, 1)[None].float() * tokens.shape[2] ** 0.5
            cells = rescale_boxes(image_boxes.to(tokens.device), (1, 1), get_size(tokens))
            return torch.cat(describe_regions(maps, cells[None]), 2)[0]

        return torch.cat(list(map(describe, views, boxes, strict=True))).float()


class ContrastRcnnDetector(RcnnDetector):
    kind = "contrast_rcnn"

    @classmethod
    def build_network(cls, spec: RcnnSpec, channels: int, class_count: int, weights: str) -> RcnnNetwork:
        return RcnnNetwork(ContrastRcnnHead(channels, class_count))
