"""The command that fetches a recipe's pretrained models, for use on a machine with no network."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from huggingface_hub.constants import HF_HUB_CACHE

from track_transfer.config import Overrides
from track_transfer.detectors.student_network import STUDENT_BACKBONE, load_student_backbone
from track_transfer.features.backbone import Backbone
from track_transfer.label_sources.name_detector import load_detection_pipeline
from track_transfer.motion.flow import compute_optical_flow
from track_transfer.pipeline.workspace import Recipe, resolve_config
from track_transfer.proposals.box_model import BoxModel


@dataclass(frozen=True)
class DownloadSummary:
    """The models' names, and the cache directories to copy to the other machine."""

    models: list[str]
    directories: list[Path]


def download_models(config: Recipe = "default", *, settings: Overrides = ()) -> DownloadSummary:
    """Load each pretrained model of the recipe, and that of `tt distill`, which downloads and checks it."""
    recipe, directories = resolve_config(config, settings), dict[str, Path]()
    hub_directory, torch_directory = Path(HF_HUB_CACHE), Path(torch.hub.get_dir())
    if (features := recipe.features).weights == "pretrained":
        Backbone(features.backbone, features.weights, features.conv_stride)
        directories[features.backbone] = torch_directory if features.backbone == "alexnet" else hub_directory
    if recipe.candidates.enabled and (name := recipe.candidates.model):
        BoxModel.from_pretrained(name)
        directories[name] = Path(name) if Path(name).is_dir() else hub_directory
    if recipe.candidates.enabled and (name := recipe.candidates.name_model):
        load_detection_pipeline(name, torch.device("cpu"))
        directories[name] = Path(name) if Path(name).is_dir() else hub_directory
    if recipe.tracking.flow == "raft":
        frame = np.zeros((128, 128, 3), np.uint8)
        compute_optical_flow(frame, frame, "raft", "cpu")
        directories["raft_small"] = torch_directory
    load_student_backbone(pretrained=True)
    directories[STUDENT_BACKBONE] = hub_directory
    return DownloadSummary(list(directories), sorted(set(directories.values())))
