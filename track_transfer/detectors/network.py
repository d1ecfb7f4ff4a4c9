"""The detector's trainable part: a neck and its heads, from backbone tokens to scored boxes."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn
from torchvision.ops import nms

from track_transfer.detectors.dense_head import DenseHead, compute_cell_centers, compute_dense_losses
from track_transfer.detectors.mist import MistHead, compute_mist_losses
from track_transfer.detectors.neck import Neck
from track_transfer.detectors.targets import TrainingTarget
from track_transfer.settings import MistSettings
from track_transfer.structures.boxes import (
    Size,
    box_sizes,
    clip_boxes,
    get_size,
    rescale_boxes,
)
from track_transfer.structures.losses import Losses

# The best MIN_CANDIDATES cells are candidates, and so is every other cell that reaches CANDIDATE_SCORE.
MIN_CANDIDATES, CANDIDATE_SCORE = 800, 0.05
RESCORING_BATCH = 800
TRAINING_CANDIDATES = 300
DISTINCT_IOU = 0.7
DENSE_FRACTION = 1 / 3
LABEL_FRACTION = 1 / 3
JITTER = 0.15


class TokenNetwork(nn.Module, ABC):
    """A neck of `width` channels, or none. A subclass adds the heads. Attribute names are keys of saved weights."""

    mist: MistHead | None

    def __init__(self, channels: int, width: int | None) -> None:
        super().__init__()
        self.width = width or channels
        self.neck: nn.Module = Neck(channels, width) if width else nn.Identity()

    @abstractmethod
    def compute_losses(
        self,
        maps: Tensor,
        targets: Sequence[TrainingTarget],
        grids: Sequence[Size],
        has_labels: bool,
        settings: MistSettings,
    ) -> Losses:
        """Targets are in cells. `has_labels` says whether any image of the training set has a box."""

    def compute_feature_maps(self, tokens: Tensor) -> Tensor:
        """B x h x w x C tokens -> B x width x h x w. Unit-length tokens are scaled to unit variance."""
        gain = 1 if self.mist and self.mist.uses_raw_tokens else tokens.shape[-1] ** 0.5
        return self.neck(tokens.permute(0, 3, 1, 2).float() * gain)

    def compute_region_losses(
        self, maps: Tensor, regions: Tensor, targets: Sequence[TrainingTarget], settings: MistSettings
    ) -> Losses:
        """MIST's weighted losses on B x R x 4 regions."""
        assert self.mist is not None
        named = compute_mist_losses(self.mist(maps, regions), regions, targets, settings.relative_scores)
        named["tags"] = settings.tag_weight * named["tags"]
        return {name: settings.weight * loss for name, loss in named.items()}

    def score_proposals(self, tokens: Tensor, proposals: Tensor) -> tuple[Tensor, Tensor]:
        """MIST's scores (R x C) and boxes (R x C x 4) for R x 4 proposals, all in fractions of the image."""
        grid, maps = get_size(tokens), self.compute_feature_maps(tokens[None])
        scores, boxes = self._score_regions(maps, rescale_boxes(proposals, (1, 1), grid))
        return scores, clip_boxes(rescale_boxes(boxes, grid, (1, 1)), (1, 1))

    def _score_regions(self, maps: Tensor, regions: Tensor) -> tuple[Tensor, Tensor]:
        assert self.mist is not None
        batches = [
            self.mist(maps, batch).compute_predictions(batch) for batch in regions[None].split(RESCORING_BATCH, 1)
        ]
        scores, boxes = (torch.cat(parts, 1)[0] for parts in zip(*batches, strict=True))
        return scores, boxes


class DenseNetwork(TokenNetwork):
    """`build_mist` makes the rescoring head, if there is one, for a given number of channels."""

    def __init__(
        self, channels: int, class_count: int, width: int | None, build_mist: Callable[[int], MistHead] | None
    ) -> None:
        super().__init__(channels, width)
        self.dense = DenseHead(self.width, class_count)
        self.mist = build_mist(self.width) if build_mist else None

    def compute_losses(
        self,
        maps: Tensor,
        targets: Sequence[TrainingTarget],
        grids: Sequence[Size],
        has_labels: bool,
        settings: MistSettings,
    ) -> Losses:
        losses: Losses = {}
        predicted_boxes = [maps.new_zeros(0, 4, dtype=torch.float32)] * len(targets)
        if has_labels:
            logits, boxes = self.dense(maps)
            losses |= compute_dense_losses(logits, boxes, compute_cell_centers(maps), targets, grids)
            predicted_boxes = _select_top_distinct(boxes.detach(), logits.detach().amax(2))
        if self.mist:
            regions = [
                sample_training_regions(*parts, settings.proposals)
                for parts in zip(predicted_boxes, targets, grids, strict=True)
            ]
            losses |= self.compute_region_losses(maps, torch.stack(regions), targets, settings)
        return losses

    def forward(self, tokens: Tensor, static_shapes: bool = False) -> tuple[Tensor, Tensor]:
        """Candidate scores (R x C) and boxes (R x C x 4, in fractions of the image) for one h x w x C map.

        With `static_shapes`, for graph export, every cell has a row, and those that are not candidates score -1.
        """
        grid, maps = get_size(tokens), self.compute_feature_maps(tokens[None])
        logits, regions = (part[0] for part in self.dense(maps))
        best, rows = logits.amax(1).topk(len(logits))
        is_candidate = (best.sigmoid() >= CANDIDATE_SCORE) | (
            torch.arange(len(rows), device=rows.device) < MIN_CANDIDATES
        )
        if not static_shapes:
            rows = rows[is_candidate]
        scores, regions = logits[rows].sigmoid(), clip_boxes(regions[rows], grid)
        boxes = regions[:, None].expand(-1, scores.shape[1], -1)
        if self.mist:
            second_scores, boxes = self._score_regions(maps, regions)
            scores = (scores * second_scores).sqrt()
        if static_shapes:
            scores = scores.masked_fill(~is_candidate[:, None], -1)
        return scores, clip_boxes(rescale_boxes(boxes, grid, (1, 1)), (1, 1))


def _select_top_distinct(boxes: Tensor, scores: Tensor) -> list[Tensor]:
    """Each image's best of B x M x 4 boxes. NMS runs on the CPU, since on a GPU each call would synchronize."""
    scores, rows = scores.topk(min(TRAINING_CANDIDATES, scores.shape[1]))
    top_boxes = boxes.take_along_dim(rows[..., None], 1).cpu()
    kept = [
        image_boxes[nms(image_boxes, image_scores, DISTINCT_IOU)]
        for image_boxes, image_scores in zip(top_boxes, scores.cpu(), strict=True)
    ]
    return list(torch.cat(kept).to(boxes.device).split([len(image_boxes) for image_boxes in kept]))


def sample_training_regions(
    predicted_boxes: Tensor, target: TrainingTarget, grid: Size, count: int, repeat: bool = False
) -> Tensor:
    """`count` x 4: the dense head's boxes join the labels, shaken, and the proposals.

    Random boxes fill up or, with `repeat`, the proposals again.
    """
    parts, labels = [predicted_boxes[: int(count * DENSE_FRACTION)]], target.labels.boxes
    if len(labels):
        sampled = labels[torch.arange(int(count * LABEL_FRACTION)) % len(labels)]
        parts.append(sampled + torch.randn_like(sampled) * JITTER * box_sizes(sampled).repeat(1, 2))
    corners = torch.rand(count, 2, 2).sort(1).values.flatten(1).to(predicted_boxes.device)
    proposals = target.proposals[torch.randperm(len(target.proposals))]
    parts += [proposals.repeat(1 + repeat * count // max(1, len(proposals)), 1), rescale_boxes(corners, (1, 1), grid)]
    regions = clip_boxes(torch.cat(parts)[:count], grid)
    return torch.cat([regions[:, :2], torch.maximum(regions[:, 2:], regions[:, :2] + 0.5)], 1)
