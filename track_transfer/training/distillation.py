"""Training the student on a teacher's labels, and measuring how well it reproduces them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor, nn

from track_transfer.detectors.dense_head import compute_cell_centers, compute_dense_losses
from track_transfer.detectors.detector import DEFAULT_SCORE_THRESHOLD
from track_transfer.detectors.student import StudentDetector, StudentSpec
from track_transfer.detectors.student_network import COARSEST_STRIDE, STRIDE, StudentNetwork
from track_transfer.labeling.thresholds import find_count_thresholds, fit_operating_points, match_labels
from track_transfer.parallel import parallel_map
from track_transfer.settings import TrainingSettings
from track_transfer.structures.boxes import Detections, box_area, get_size
from track_transfer.structures.losses import Losses
from track_transfer.training.distillation_crops import CropSampler, LabeledImage
from track_transfer.training.loop import train_model
from track_transfer.training.optimizers import ParameterGroup
from track_transfer.utils.cache import Cache
from track_transfer.utils.files import hash_values
from track_transfer.utils.sampling import derive_seed, sample_evenly

# Part of a checkpoint's cache key. Increment it when a code change alters the training.
TRAINING_VERSION = 1
# The input is sized so that three quarters of the objects span at least this many pixels.
OBJECT_PIXELS = 38
# Training uses this fraction of that size. A network finds more objects at a size above the one that it learned.
TRAINING_SCALE = 0.8
MIN_LONG_SIDE, MIN_CROP_SIDE = 384, 192
# A crop is at least this many times as wide as three quarters of the objects.
CROP_CONTEXT = 1.5
STEPS_PER_IMAGE, MIN_STEPS, MAX_STEPS = 4, 400, 4000
SCHEDULE = TrainingSettings(batch_size=16, learning_rate=1e-2)
BACKBONE_RATE = 0.25
# These features must learn the classes too, which a transformer's already tell apart.
CLASS_LOSS_WEIGHT = 4.0
NMS_IOU = 0.55
MAX_THRESHOLD_IMAGES, MIN_HELD_OUT_BOXES = 300, 20


@dataclass(frozen=True)
class Agreement:
    """Numbers of boxes at each detector's own thresholds. A pair matches in its class and at an IoU above 0.5."""

    teacher_boxes: int
    student_boxes: int
    matches: int


def select_long_side(images: Sequence[LabeledImage], teacher_side: int) -> int:
    """From the objects' size. Above `MIN_LONG_SIDE`, it exceeds neither the images' own nor the teacher's."""
    image_side = float(np.median([max(image.labels.size) for image in images]))
    required = OBJECT_PIXELS / _compute_object_sizes(images).quantile(0.25).item()
    return round_to_stride(max(MIN_LONG_SIDE, min(required, image_side, teacher_side)))


def select_step_count(image_count: int) -> int:
    return min(MAX_STEPS, max(MIN_STEPS, STEPS_PER_IMAGE * image_count))


def round_to_stride(pixels: float) -> int:
    return math.ceil(pixels / COARSEST_STRIDE) * COARSEST_STRIDE


def train_student(
    classes: tuple[str, ...],
    images: Sequence[LabeledImage],
    long_side: int,
    steps: int,
    seed: int,
    device: torch.device,
    cache: Cache,
) -> StudentDetector:
    """`images` must hold a box. Training resumes from its checkpoint in `cache`. `fit_thresholds` comes next."""
    side = round_to_stride(TRAINING_SCALE * long_side)
    context = CROP_CONTEXT * _compute_object_sizes(images).quantile(0.75).item() * side
    sampler = CropSampler(images, side, min(side, round_to_stride(max(MIN_CROP_SIDE, context))))
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(derive_seed(seed, "student"))
        network = StudentNetwork(len(classes), pretrained=True).to(device)

    def compute_losses(batch_size: int) -> Losses:
        crops, targets = zip(*(sampler.sample_crop() for _ in range(batch_size)), strict=True)
        maps, grid = network(torch.from_numpy(np.stack(crops)).to(device)), (sampler.crop_side // STRIDE,) * 2
        on_grid = [target.to_grid(grid, device) for target in targets]
        logits, boxes = network.head(maps)
        losses = compute_dense_losses(logits, boxes, compute_cell_centers(maps), on_grid, [grid] * batch_size)
        return losses | {"class": CLASS_LOSS_WEIGHT * losses["class"]}

    inputs = TRAINING_VERSION, [_hash_image(image) for image in images], long_side, steps, seed
    schedule, checkpoint = SCHEDULE.model_copy(update={"steps": steps}), cache.get_entry("students", *inputs)
    train_model(network, compute_losses, schedule, checkpoint, seed, "Distilling", _list_parameter_groups(network))
    network.load_state_dict(network.get_weights())  # The thresholds are fitted to the weights as they are saved.

    spec = StudentSpec(long_side=long_side, nms=NMS_IOU, score_thresholds=(DEFAULT_SCORE_THRESHOLD,) * len(classes))
    return StudentDetector(classes, network, spec)


def fit_thresholds(
    student: StudentDetector, images: Sequence[LabeledImage], held_out: Sequence[LabeledImage]
) -> StudentDetector:
    """With the thresholds at which it counts as many objects of each class as the training `images` have labels.

    It scores new images lower than those. So all thresholds then move by one offset, fitted to the `held_out` count.
    """
    sample = sample_evenly(images, MAX_THRESHOLD_IMAGES)
    points = fit_operating_points(_detect_in_images(student, sample), [image.labels for image in sample])
    thresholds, box_count = points.thresholds, sum(len(image.labels.instances) for image in held_out)
    if box_count >= MIN_HELD_OUT_BOXES:
        detections = points.calibrate(Detections.join(_detect_in_images(student, held_out)))
        pooled = replace(detections, classes=torch.zeros_like(detections.classes))
        thresholds = (thresholds.logit() + find_count_thresholds(pooled, torch.tensor([box_count])).logit()).sigmoid()
    return replace(student, spec=student.spec.model_copy(update={"score_thresholds": tuple(thresholds.tolist())}))


def measure_agreement(student: StudentDetector, images: Sequence[LabeledImage]) -> dict[str, Agreement]:
    """By class name, on `images` whose labels are the teacher's detections."""
    counts, thresholds = torch.zeros(3, len(student.classes), dtype=torch.long), torch.tensor(student.score_thresholds)
    for image, detections in zip(images, _detect_in_images(student, images), strict=True):
        detections = detections[detections.scores >= thresholds[detections.classes]]
        _, is_match = match_labels(
            detections, replace(image.labels, exhaustive=torch.ones_like(image.labels.exhaustive))
        )
        for row, indices in enumerate(
            [image.labels.instances.classes, detections.classes, detections.classes[is_match]]
        ):
            counts[row] += indices.bincount(minlength=len(student.classes))
    return {name: Agreement(*column) for name, column in zip(student.classes, counts.T.tolist(), strict=True)}


def _detect_in_images(student: StudentDetector, images: Sequence[LabeledImage]) -> list[Detections]:
    def detect(image: LabeledImage) -> Detections:
        pixels = image.read_pixels(student.image_side)
        return student([pixels])[0].rescale(get_size(pixels), image.labels.size)

    return parallel_map(detect, images, "Running the student")


def _compute_object_sizes(images: Sequence[LabeledImage]) -> Tensor:
    """The root of each box's area, as a fraction of its image's long side."""
    return torch.cat([box_area(image.labels.instances.boxes).sqrt() / max(image.labels.size) for image in images])


def _list_parameter_groups(network: StudentNetwork) -> list[ParameterGroup]:
    """Muon takes the hidden convolutions, except the depthwise ones, whose kernels form no matrix."""
    groups = []
    for part, rate_scale in (network.stages, BACKBONE_RATE), (network.neck, 1.0):
        mixing = [layer for layer in part.modules() if isinstance(layer, nn.Conv2d) and layer.groups == 1]
        groups += [ParameterGroup(part, rate_scale), ParameterGroup(nn.ModuleList(mixing), rate_scale, is_hidden=True)]
    return groups


def _hash_image(image: LabeledImage) -> str:
    labels, instances, ignored = image.labels, image.labels.instances, image.labels.ignore_regions
    columns = labels.presence, labels.exhaustive, instances.boxes, instances.classes, instances.weights
    return hash_values(image.digest, [column.tolist() for column in (*columns, ignored.boxes, ignored.classes)])
