"""Class names scored by any zero-shot detector of `transformers`, in place of the candidate model's own scores."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from track_transfer.datasets.images import read_image
from track_transfer.features.image_collection import ImageRecord
from track_transfer.features.image_dataset import ImageDataset
from track_transfer.label_sources.candidate_bank import PADDING_LOG_PRIOR, CandidateBank
from track_transfer.label_sources.open_vocabulary import CONTROL_NAMES
from track_transfer.parallel import parallel_map
from track_transfer.parallel.lazy import Lazy
from track_transfer.proposals.box_model import convert_loading_errors
from track_transfer.structures.boxes import compute_match_weights, get_size, pairwise_iou, rescale_boxes
from track_transfer.utils.cache import Tensors
from track_transfer.utils.devices import lock_gpu

# Grounding DINO needs the full stop, and the OWL models accept it.
PROMPT = "a {}."
# Each name costs one pass of the model over each image.
CONTROL_COUNT = 2
IMAGE_SIDE = 1333
MIN_SCORE = 1e-3
# A candidate gets a detection's whole score from the second overlap on, and none of it below the first.
MATCH_IOU = (0.4, 0.8)


def load_detection_pipeline(model_name: str, device: torch.device) -> Any:
    from transformers import pipeline

    with convert_loading_errors(f"Cannot load candidates.name_model '{model_name}' as a zero-shot object detector."):
        return pipeline("zero-shot-object-detection", model=model_name, device=device)


class NameDetector:
    """The model is loaded on first use. Its detections are cached for each image and name."""

    def __init__(self, model_name: str, dataset: ImageDataset) -> None:
        self.model_name, self.dataset = model_name, dataset
        self._pipeline = Lazy(partial(load_detection_pipeline, model_name, dataset.extractor.device))

    def rescore_bank(self, bank: CandidateBank) -> CandidateBank:
        """`bank` with this model's `name_logits` and `control_logits`."""
        names = [self.dataset.classes[index] for index in bank.class_indices]

        def score_image(row: int) -> Tensor:
            image = self.dataset.images[bank.image_indices[row]]
            return self._score_candidates(image, bank.boxes[row], [*names, *CONTROL_NAMES[:CONTROL_COUNT]])

        logits = torch.stack(parallel_map(score_image, range(len(bank.boxes)), "Class names")).logit(MIN_SCORE)
        logits = logits.masked_fill(~bank.is_valid[..., None], PADDING_LOG_PRIOR)
        name_logits, control_logits = logits.split([len(names), CONTROL_COUNT], 2)
        return replace(bank, name_logits=name_logits, control_logits=control_logits.amax((1, 2)))

    def _score_candidates(self, image: ImageRecord, boxes: Tensor, names: Sequence[str]) -> Tensor:
        """K x 4 boxes -> K x len(names) scores."""
        columns = []
        for name in names:
            entry = self.dataset.extractor.cache.get_entry("name detections", self.model_name, image.digest, name)
            stored = entry.get_or_compute(partial(self._detect, image, name))
            matches = compute_match_weights(pairwise_iou(boxes, stored["boxes"]), MATCH_IOU)
            columns.append(F.pad(matches * stored["scores"], (0, 1)).amax(1))
        return torch.stack(columns, 1)

    def _detect(self, image: ImageRecord, name: str) -> Tensors:
        pixels, prompt = read_image(image.path, IMAGE_SIDE).pixels, PROMPT.format(name.replace("_", " ").lower())
        with lock_gpu(self.dataset.extractor.device):
            rows = self._pipeline.get()(Image.fromarray(pixels), candidate_labels=[prompt], threshold=MIN_SCORE)
        corners = [[row["box"][key] for key in ("xmin", "ymin", "xmax", "ymax")] for row in rows]
        boxes = rescale_boxes(torch.tensor(corners).float().reshape(-1, 4), get_size(pixels), (1, 1))
        return {"boxes": boxes, "scores": torch.tensor([row["score"] for row in rows])}
