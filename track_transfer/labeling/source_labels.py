"""What each label source would box alone, for inspection. No stage uses these labels."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from track_transfer.label_sources.mil import run_mil
from track_transfer.label_sources.open_vocabulary import compute_name_evidence
from track_transfer.labeling.corrections import ReviewStatus, correct_labels
from track_transfer.labeling.region_labeling import BankInputs, RegionLearner
from track_transfer.labeling.seeds import select_seeds
from track_transfer.labeling.source_fusion import USER_SOURCE_NAME
from track_transfer.labeling.user_source import fit_user_source, mark_boxed_images
from track_transfer.structures.boxes import Detections


def label_by_source(learner: RegionLearner, statuses: Sequence[ReviewStatus]) -> dict[str, dict[int, Detections]]:
    """By source name and image index: the seeds, in pixels, if only objectness and that source ranked the candidates.

    Only the images that `learner` samples are listed.
    """
    result: dict[str, dict[int, Detections]] = {}
    for inputs in learner.iter_banks(statuses):
        bank = inputs.bank
        for name, scores, boxes, is_informed in _rank_by_source(inputs):
            is_seeded, by_image = bank.is_positive & is_informed, result.setdefault(name, {})
            for row, index in enumerate(bank.image_indices):
                labels = select_seeds(scores[row], boxes[row], is_seeded[row], inputs.stated[row], bank.class_indices)
                if name == USER_SOURCE_NAME:
                    labels = correct_labels(labels, inputs.statuses[row])
                seeds = labels.instances.to_detections()
                seeds = seeds[torch.isin(seeds.classes, torch.tensor(bank.class_indices))]
                by_image[index] = Detections.join([by_image.get(index, Detections()), seeds])
    return result


def _rank_by_source(inputs: BankInputs) -> Iterator[tuple[str, Tensor, Tensor, Tensor]]:
    """Each source's name, N x K x C log odds, N x K x C x 4 boxes, and N x C bools: where it has information."""
    bank = inputs.bank
    prior = bank.objectness[..., None].expand_as(bank.name_logits)
    boxes = bank.boxes[:, :, None].expand(*prior.shape, 4)
    evidence = {"mil": run_mil(bank, prior).evidence}
    if bank.name_queries.numel():
        evidence["open_vocabulary"] = compute_name_evidence(inputs.evidence.name_bank)
    for name, values in (evidence | inputs.evidence.by_source | {"saliency": inputs.evidence.saliency}).items():
        yield name, prior + values, boxes, (values * bank.is_valid[..., None]).any(1)
    user = fit_user_source(bank, inputs.stated, mark_boxed_images(bank, inputs.statuses))
    yield USER_SOURCE_NAME, user.logits, user.boxes, user.weights > 0
