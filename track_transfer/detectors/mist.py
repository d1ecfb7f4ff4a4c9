"""MIST (Ren et al., 2020): a two-stream multiple-instance head, and three heads that each learn from the one before."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from pydantic import PositiveInt
from torch import Tensor, nn

from track_transfer.detectors.backbone_detector import Spec
from track_transfer.detectors.drop_block import ConcreteDropBlock
from track_transfer.detectors.roi_ops import apply_offsets, build_region_layers, encode_offsets, pool_regions
from track_transfer.detectors.targets import PADDING_CLASS, TrainingTarget, stack_detections
from track_transfer.settings import UnitInterval
from track_transfer.structures.boxes import Detections, box_area, box_intersection, box_iou
from track_transfer.structures.image_labels import PRESENT, UNKNOWN
from track_transfer.structures.losses import Losses

HEAD_WEIGHTS = (3.0, 1.0, 1.0)
SEED_FRACTION = 0.15
SEED_IOU = 0.2
FOREGROUND_IOU = 0.5
# 1 - 1e-10, the published bound, is 1 in float32.
EPSILON = 1e-6


@dataclass(frozen=True)
class MistOutput:
    """For R regions and C classes, with the background last.

    `instances` is B x R x (C + 1), the product of Eq. 2's two softmaxes. `logits` is 3 x B x R x (C + 1) and `offsets`
    is 3 x B x R x C x 4.
    """

    instances: Tensor
    logits: Tensor
    offsets: Tensor

    def compute_predictions(self, boxes: Tensor) -> tuple[Tensor, Tensor]:
        """The heads' mean scores (B x R x C) and boxes (B x R x C x 4) for the B x R x 4 regions."""
        return self.logits.softmax(-1).mean(0)[..., :-1], apply_offsets(boxes[:, :, None], self.offsets.mean(0))


class MistSpec(Spec):
    """The values of `MistSettings` that determine the head's layers."""

    pool: PositiveInt
    channels: PositiveInt | None
    hidden: PositiveInt
    drop_block: bool
    dropout: UnitInterval
    pretrained: bool


class MistHead(nn.Module):
    uses_raw_tokens = False

    def __init__(
        self, width: int, class_count: int, spec: MistSpec, layers: tuple[nn.Linear, nn.Linear] | None = None
    ) -> None:
        """`layers` replaces the two new layers after pooling."""
        super().__init__()
        self.side, self.class_count = spec.pool, class_count
        channels, heads = spec.channels or width, len(HEAD_WEIGHTS)
        self.reduce = nn.Conv2d(width, channels, 1) if spec.channels else nn.Identity()
        self.drop_block = ConcreteDropBlock(channels) if spec.drop_block else nn.Identity()
        first, second = layers or (nn.Linear(channels * self.side**2, spec.hidden), nn.Linear(spec.hidden, spec.hidden))
        hidden = second.out_features
        self.layers = build_region_layers(first, second, spec.dropout)
        self.streams = nn.Linear(hidden, 2 * (class_count + 1))
        self.classify = nn.Linear(hidden, heads * (class_count + 1))
        self.regress = nn.Linear(hidden, heads * class_count * 4)
        for layer in self.streams, self.classify, self.regress:
            nn.init.normal_(layer.weight, std=0.001)
            nn.init.zeros_(layer.bias)

    def pool(self, maps: Tensor, boxes: Tensor) -> Tensor:
        """B x C x h x w maps and B x R x 4 regions in cells -> BR x channels x side x side."""
        return pool_regions(self.reduce(maps), boxes, self.side).flatten(0, 1)

    def forward(self, maps: Tensor, boxes: Tensor) -> MistOutput:
        """B x C x h x w maps and B x R x 4 regions in cells."""
        hidden = self.layers(self.drop_block(self.pool(maps, boxes))).reshape(*boxes.shape[:2], -1)
        return self.build_output(hidden, *self.streams(hidden).float().chunk(2, -1))

    def build_output(self, hidden: Tensor, what: Tensor, where: Tensor) -> MistOutput:
        """From B x R x D region features, and the B x R x (C + 1) logits of the two streams."""
        logits = self.classify(hidden).float().unflatten(-1, (-1, self.class_count + 1))
        offsets = self.regress(hidden).float().unflatten(-1, (-1, self.class_count, 4))
        return MistOutput(what.softmax(2) * where.softmax(1), logits.movedim(2, 0), offsets.movedim(2, 0))


def compute_mist_losses(
    output: MistOutput, boxes: Tensor, targets: Sequence[TrainingTarget], relative_scores: bool = False
) -> Losses:
    """The first head learns from an image's labels where it has some, and otherwise from the two streams.

    With `relative_scores`, a teacher's scores are divided by its best one for that image and class.
    """
    tags = torch.stack([target.tags for target in targets])
    losses = {"tags": compute_image_loss(output.instances, tags)}
    teachers = [output.instances.detach(), *output.logits.detach().softmax(-1)[:-1]]
    if relative_scores:
        teachers = [F.normalize(scores, torch.inf, dim=1) for scores in teachers]
    usable = ~_is_in_ignore_region(boxes, stack_detections([target.ignored for target in targets]).boxes)
    partial_classes = torch.stack([target.get_partial_classes() for target in targets])
    is_unlocalized = torch.stack([target.get_unlocalized_classes() for target in targets])
    for head, (teacher, weight) in enumerate(zip(teachers, HEAD_WEIGHTS, strict=True)):
        seeds = select_seeds(boxes, teacher, (tags == PRESENT) & (is_unlocalized if head == 0 else True))
        if head == 0:
            labels = stack_detections([target.labels for target in targets])
            seeds = Detections(
                *(torch.cat(pair, 1) for pair in zip(vars(labels).values(), vars(seeds).values(), strict=True))
            )
        classification, regression = compute_refinement_losses(
            output.logits[head], output.offsets[head], boxes, seeds, usable, partial_classes
        )
        losses |= {f"refine{head + 1}": weight * classification, f"regress{head + 1}": weight * regression}
    return losses


def compute_image_loss(instances: Tensor, tags: Tensor) -> Tensor:
    """Eq. 3 and 4, without the sigmoid, for B x R x (C + 1) instance scores and B x C tags."""
    predicted, targets = instances.sum(1).clamp(EPSILON, 1 - EPSILON), F.pad(tags, (0, 1))
    return -(predicted.where(targets == PRESENT, 1 - predicted).log() * (targets != UNKNOWN)).mean()


def select_seeds(boxes: Tensor, scores: Tensor, is_mined: Tensor) -> Detections:
    """For each class in `is_mined` (B x C): of its top 15% of B x R x 4 boxes, those that barely overlap any higher
    one, kept or not. `scores` is B x R x C or wider. The result is padded, as by `stack_detections`.
    """
    images = torch.arange(len(boxes), device=boxes.device)[:, None]
    classes, is_class = _find_padded_indices(is_mined)
    best, rows = scores.transpose(1, 2)[images, classes].topk(max(1, int(SEED_FRACTION * scores.shape[1])))
    top = boxes[images[..., None], rows]
    is_apart = box_iou(top[:, :, :, None], top[:, :, None]).triu(1).amax(2) < SEED_IOU
    kept, is_seed = _find_padded_indices((is_apart & is_class[..., None]).flatten(1))
    seed_classes = classes[images, kept // rows.shape[2]].where(is_seed, PADDING_CLASS)
    return Detections(top.flatten(1, 2)[images, kept], seed_classes, best.flatten(1)[images, kept])


def _find_padded_indices(mask: Tensor) -> tuple[Tensor, Tensor]:
    """The indices of each row's true values in a B x N mask, padded to B x K with K >= 1, and which are valid."""
    indices = mask.int().argsort(dim=1, descending=True, stable=True)[:, : max(1, int(mask.sum(1).max()))]
    return indices, mask.gather(1, indices)


def compute_refinement_losses(
    logits: Tensor,
    offsets: Tensor,
    boxes: Tensor,
    seeds: Detections,
    usable: Tensor,
    partial_classes: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """One head's two losses. Each of B x R regions follows its nearest seed, and counts by that seed's score.

    `seeds` is padded, as by `stack_detections`. A background region gives no gradient to the `partial_classes`
    (B x C) of its image, since it may hold one.
    """
    background = logits.shape[-1] - 1
    is_padding = (seeds.classes == PADDING_CLASS)[:, None]
    overlap, nearest = box_iou(boxes[:, :, None], seeds.boxes[:, None]).masked_fill(is_padding, -1).max(2)
    classes = seeds.classes.gather(1, nearest).where(overlap >= FOREGROUND_IOU, background)
    weights = usable * seeds.scores.gather(1, nearest).where(overlap >= 0, 1)
    target_boxes = seeds.boxes.take_along_dim(nearest[..., None], 1)
    if partial_classes is not None:
        excluded = F.pad(partial_classes, (0, 1))[:, None] & (classes == background)[..., None]
        logits = logits.masked_fill(excluded, -torch.inf)
    entropy = F.cross_entropy(logits.flatten(0, 1), classes.flatten(), reduction="none")
    at = (classes != background).nonzero(as_tuple=True)
    errors = F.smooth_l1_loss(offsets[*at, classes[at]], encode_offsets(boxes[at], target_boxes[at]), reduction="none")
    return (entropy * weights.flatten()).mean(), (errors.sum(1) * weights[at]).sum() / weights.numel()


def _is_in_ignore_region(boxes: Tensor, ignored: Tensor) -> Tensor:
    """B x R x 4 and B x K x 4 -> B x R."""
    return (box_intersection(boxes[:, :, None], ignored[:, None]) > box_area(boxes)[..., None] / 2).any(2)
