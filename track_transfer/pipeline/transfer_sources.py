"""The label sources of the transfer stage. Each has its own cache entry, which no corrected box invalidates."""

import json
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from track_transfer.features.image_dataset import ImageDataset
from track_transfer.features.ridge_classifier import RidgeClassifier, RidgeStatistics, compute_score_range
from track_transfer.label_sources.mask_transfer.class_models import fit_class_models
from track_transfer.label_sources.mask_transfer.instance_embedding import fit_instance_projection
from track_transfer.label_sources.mask_transfer.mask_prediction import InstanceMask, MaskPredictor
from track_transfer.label_sources.video_evidence import VideoEvidence, analyze_videos
from track_transfer.label_sources.window_transfer.box_transfer import Votes, collect_votes
from track_transfer.label_sources.window_transfer.matching import WindowMatcher
from track_transfer.label_sources.window_transfer.modes import ClassModes
from track_transfer.label_sources.window_transfer.voting import Modes
from track_transfer.parallel import parallel_map
from track_transfer.pipeline.mine_stage import read_mined_regions
from track_transfer.pipeline.run_directory import STAGE_VERSIONS
from track_transfer.pipeline.workspace import Workspace
from track_transfer.tracking.tracks import Tracks
from track_transfer.utils.cache import Tensors
from track_transfer.utils.files import hash_values

# An image's masks by class index.
InstanceMasks = dict[int, list[InstanceMask]]


@dataclass(frozen=True)
class TrackedVideos:
    """`statistics` holds each class's token statistics from its accepted tracks. `key` identifies all of this."""

    key: str
    evidence: list[VideoEvidence]
    statistics: dict[int, RidgeStatistics]


@dataclass(frozen=True)
class WindowTransfer:
    votes: list[Votes]
    modes: ClassModes
    notes: list[str]


@dataclass(frozen=True)
class MaskTransfer:
    """`responses` (N x C) is the peak of each class's model in each image, tagged with the class or not."""

    masks: list[InstanceMasks]
    responses: Tensor


def get_tracking_key(workspace: Workspace) -> str:
    sections = workspace.config.dump_sections("tracking", "matching", "masks"), workspace.config.candidates.enabled
    return hash_values(
        workspace.run.record.stages["mine"].key, STAGE_VERSIONS["transfer"], workspace.videos_key, sections
    )


def load_tracked_videos(workspace: Workspace) -> TrackedVideos:
    videos, dataset = workspace.videos, workspace.dataset
    entry = dataset.extractor.cache.get_entry("tracked videos", get_tracking_key(workspace))
    if all(video.problem for video in videos) or not dataset.has_positives:
        rejected = [VideoEvidence(video, rejection=video.problem or "no tagged image to check it") for video in videos]
        return TrackedVideos(entry.key, rejected, {})

    def compute() -> Tensors:
        mined = read_mined_regions(workspace.run, len(dataset.classes))
        evidence, statistics = analyze_videos(
            videos, mined, workspace.regions, create_matcher(workspace), workspace.tracker
        )
        stored = {"rejections": _encode_json([video.rejection for video in evidence])}
        stored |= _serialize_records(
            "tracks", {i: row.tracks for i, row in enumerate(evidence) if row.tracks is not None}
        )
        return stored | _serialize_records("statistics", statistics)

    stored = entry.get_or_compute(compute)
    tracks, rejections = _deserialize_records(stored, "tracks", Tracks), _decode_json(stored["rejections"])
    evidence = [VideoEvidence(video, tracks.get(index), rejections[index]) for index, video in enumerate(videos)]
    return TrackedVideos(entry.key, evidence, _deserialize_records(stored, "statistics", RidgeStatistics))


def load_window_transfer(workspace: Workspace, videos: TrackedVideos) -> WindowTransfer:
    dataset, methods = workspace.dataset, workspace.methods
    accepted = [video for video in videos.evidence if not video.rejection]
    if not accepted:
        return WindowTransfer([Votes() for _ in dataset.classes], [{} for _ in dataset.classes], [])

    def compute() -> Tensors:
        mined = read_mined_regions(workspace.run, len(dataset.classes))
        votes = collect_votes(dataset, mined, videos.evidence, create_matcher(workspace))
        modes, notes = methods.find_modes(dataset, votes, accepted)
        stored = {"notes": _encode_json(notes)} | _serialize_records("votes", dict(enumerate(votes)))
        for class_index, image_modes in enumerate(modes):
            stored |= _serialize_records(f"modes.{class_index}", image_modes)
        return stored

    stored = dataset.extractor.cache.get_entry("window transfer", videos.key, methods.modes_key).get_or_compute(compute)
    return WindowTransfer(
        list(_deserialize_records(stored, "votes", Votes).values()),
        [_deserialize_records(stored, f"modes.{index}", Modes) for index in range(len(dataset.classes))],
        _decode_json(stored["notes"]),
    )


def load_mask_transfer(workspace: Workspace, videos: TrackedVideos) -> MaskTransfer:
    dataset, config, settings = workspace.dataset, workspace.config, workspace.config.masks
    result: list[InstanceMasks] = [{} for _ in dataset.images]

    def compute() -> Tensors:
        models = fit_class_models(dataset, videos.statistics, config)
        projection = (
            fit_instance_projection(dataset, models, settings.threshold, config.seed) if settings.part else None
        )
        predicted = parallel_map(MaskPredictor(dataset, models, projection, settings), range(len(result)), "Masks")
        rows = [(i, tag, mask) for i, image in enumerate(predicted) for tag, masks in image.items() for mask in masks]
        responses = parallel_map(lambda index: _compute_responses(dataset, models, index), range(len(result)), "Peaks")
        return {
            "responses": torch.stack(responses),
            "rows": _encode_json([(index, tag, mask.mass, mask.response) for index, tag, mask in rows]),
            "boxes": torch.stack([mask.box for *_, mask in rows]),
            "masks": torch.stack([mask.mask for *_, mask in rows]),
        }

    stored = dataset.extractor.cache.get_entry("mask transfer", videos.key).get_or_compute(compute)
    for row, (index, tag, mass, response) in enumerate(_decode_json(stored["rows"])):
        result[index].setdefault(tag, []).append(
            InstanceMask(stored["boxes"][row], stored["masks"][row], mass, response)
        )
    return MaskTransfer(result, stored["responses"])


def _compute_responses(dataset: ImageDataset, models: dict[int, RidgeClassifier], index: int) -> Tensor:
    tokens, responses = dataset.load_features(index).tokens, torch.zeros(len(dataset.classes))
    for class_index, model in models.items():
        responses[class_index] = compute_score_range(model(tokens))[1]
    return responses


def create_matcher(workspace: Workspace) -> WindowMatcher:
    pyramids = workspace.methods.create_pyramids(workspace.dataset, workspace.regions.projection)
    return WindowMatcher(workspace.dataset.extractor, pyramids, workspace.config.matching)


def _serialize_records(prefix: str, records: dict[int, Any]) -> Tensors:
    """Dataclasses of tensors, keyed by field position, so that renaming a field changes no entry."""
    return {
        f"{prefix}/{index}/{position}": value
        for index, record in records.items()
        for position, value in enumerate(vars(record).values())
    }


def _deserialize_records[Record](stored: Tensors, prefix: str, record_type: type[Record]) -> dict[int, Record]:
    fields: dict[int, list[Tensor]] = {}
    keys = (map(int, key.split("/")[1:]) for key in stored if key.startswith(f"{prefix}/"))
    for index, position in sorted(map(tuple, keys)):
        fields.setdefault(index, []).append(stored[f"{prefix}/{index}/{position}"])
    return {index: record_type(*values) for index, values in fields.items()}


def _encode_json(value: object) -> Tensor:
    return torch.frombuffer(bytearray(json.dumps(value).encode()), dtype=torch.uint8)


def _decode_json(encoded: Tensor) -> Any:
    return json.loads(encoded.numpy().tobytes())
