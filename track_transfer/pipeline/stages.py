"""The stage API: the intermediate results of a run, in pixels and by name."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Literal

import torch
from torch import Tensor

from track_transfer.datasets.coco import read_coco
from track_transfer.errors import TrackTransferError
from track_transfer.label_sources.video_evidence import VideoEvidence
from track_transfer.label_sources.window_transfer.box_transfer import select_search_frames
from track_transfer.labeling.fusion import fuse_masks_and_votes, votes_to_boxes
from track_transfer.labeling.source_labels import label_by_source
from track_transfer.pipeline.custom_sources import MASK_SOURCE_NAME
from track_transfer.pipeline.input_sources import read_inputs
from track_transfer.pipeline.mine_stage import get_mine_key, read_mined_regions
from track_transfer.pipeline.region_source import create_region_learner
from track_transfer.pipeline.run_directory import PSEUDO_GT_FILE, REFINED_GT_FILE, RunDirectory, open_run
from track_transfer.pipeline.run_inputs import AnyPath, require_inputs_present
from track_transfer.pipeline.run_record import Stage
from track_transfer.pipeline.stage_results import ClassVotes, Clusters, ImageBoxes, RegionMatches, VideoTracks
from track_transfer.pipeline.transfer_sources import (
    InstanceMasks,
    create_matcher,
    load_mask_transfer,
    load_tracked_videos,
    load_window_transfer,
)
from track_transfer.pipeline.transfer_stage import get_transfer_key
from track_transfer.pipeline.workspace import Workspace
from track_transfer.structures.boxes import Detections, Size, rescale_boxes
from track_transfer.structures.tensor_table import empty_boxes, empty_indices

CLASS_AGNOSTIC = ("object",)


def open_stages(run: AnyPath, *, device: str | None = None) -> Stages:
    """The results of each stage of `run`. They come from the run and the cache, and are recomputed if it lacks them."""
    with open_run(Path(run)) as directory:
        record = directory.record
        images = [] if record.samples_frames else ["images"]
        require_inputs_present(directory.directory, record, *images, "tags", "videos", "boxes")
        return Stages(Workspace(directory, read_inputs(record), device))


class Stages:
    """No method changes the run's results. Each raises an error if its stage is not up to date with the inputs."""

    def __init__(self, workspace: Workspace) -> None:
        self._workspace, self._dataset = workspace, workspace.labeled_dataset
        self._image_paths = {image.name: image.path for image in workspace.collection.all_images}

    @property
    def classes(self) -> tuple[str, ...]:
        return self._dataset.classes

    @property
    def image_names(self) -> list[str]:
        """The images that the transfer stage labels."""
        return [image.name for image in self._dataset.images]

    def load_proposals(self, images: Sequence[str] | None = None) -> ImageBoxes:
        """The regions that mining searches in the tagged images. The score is 1 / (1 + rank)."""
        with self._lock_run("mine") as workspace:
            result = {}
            for index in self._find_images(images, len(workspace.dataset.images)):
                boxes = workspace.regions.load_proposals(index)
                result[index] = self._to_pixels(index, boxes, 1 / (1 + torch.arange(len(boxes))))
            return self._name_images(result, CLASS_AGNOSTIC)

    def load_clusters(self, class_name: str) -> Clusters:
        with self._lock_run("mine") as workspace:
            mined = read_mined_regions(workspace.run, len(self.classes))[self._find_class(class_name)]
        return Clusters(*self._locate_boxes(mined.images, mined.boxes), mined.clusters, self._image_paths)

    def load_candidates(self, images: Sequence[str] | None = None) -> ImageBoxes:
        """The boxes that the label sources rank. The score is their objectness."""
        with self._lock_run("transfer") as workspace:
            if not workspace.config.candidates.enabled:
                raise TrackTransferError("The run has no candidate boxes, since candidates.enabled is false.")
            result = {}
            for index in self._find_images(images, len(self._dataset.images)):
                candidates = workspace.candidate_generator.load(self._dataset, index)
                result[index] = self._to_pixels(index, candidates.boxes, candidates.objectness.exp().clamp(max=1))
            return self._name_images(result, CLASS_AGNOSTIC)

    def load_tracks(self) -> dict[str, VideoTracks]:
        """By video name, the rejected videos included."""
        with self._lock_run("transfer") as workspace:
            videos = load_tracked_videos(workspace).evidence
        return {evidence.video.video.name: _convert_tracks(evidence) for evidence in videos}

    def compute_matches(self, class_name: str) -> RegionMatches:
        """Every mined region's best windows in the accepted videos. No stage stores them, so this searches again."""
        with self._lock_run("transfer") as workspace:
            mined = read_mined_regions(workspace.run, len(self.classes))[self._find_class(class_name)]
            evidence = load_tracked_videos(workspace).evidence
            files = {video_evidence.video.video.name: video_evidence.video.video for video_evidence in evidence}
            accepted = {
                index: video_evidence
                for index, video_evidence in enumerate(evidence)
                if video_evidence.is_usable_for(class_name)
            }
            if not (accepted and len(mined)):
                return RegionMatches([], empty_boxes(), [], empty_indices(), empty_boxes(), torch.zeros(0), {}, {})
            matcher = create_matcher(workspace)
            frames = select_search_frames(accepted, matcher)
            templates = matcher.build_templates(workspace.dataset, mined, bool(frames.is_multi_object.any()))
            matches = matcher.match(templates, frames.pyramids, matcher.settings.matches)
        scores, order = matches.similarities.flatten().sort(descending=True, stable=True)
        regions, frame_rows = mined[order // matches.frames.shape[1]], matches.frames.flatten()[order]
        videos = [evidence[index].video for index in frames.videos[frame_rows].tolist()]
        return RegionMatches(
            *self._locate_boxes(regions.images, regions.boxes),
            [video.video.name for video in videos],
            frames.numbers[frame_rows],
            _scale_rows(matches.boxes.flatten(0, 1)[order], [video.size for video in videos]),
            scores,
            self._image_paths,
            files,
        )

    def load_votes(self, class_name: str) -> ClassVotes:
        class_index = self._find_class(class_name)
        with self._lock_run("transfer") as workspace:
            windows = load_window_transfer(workspace, load_tracked_videos(workspace))
        votes = windows.votes[class_index]
        modes = {
            index: votes_to_boxes(class_index, image_modes) for index, image_modes in windows.modes[class_index].items()
        }
        videos = [workspace.video_files[index].name for index in votes.videos.tolist()]
        return ClassVotes(
            *self._locate_boxes(votes.images, votes.boxes), videos, votes.frames, self._name_images(modes)
        )

    def compute_source_labels(self) -> dict[str, ImageBoxes]:
        """By source name: what each label source would box alone, whatever weight it earned."""
        with self._lock_run("transfer") as workspace:
            dataset, config, videos = self._dataset, workspace.config, load_tracked_videos(workspace)
            windows = load_window_transfer(workspace, videos)

            def transfer_boxes(masks: Sequence[InstanceMasks]) -> dict[int, Detections]:
                return {
                    index: fuse_masks_and_votes(dataset, index, windows.modes, image_masks).instances.to_detections()
                    for index, image_masks in enumerate(masks)
                }

            if config.candidates.enabled:
                learner = create_region_learner(workspace, videos, windows)
                labels = label_by_source(learner, workspace.list_review_statuses(dataset))
            else:
                labels = {"votes": transfer_boxes([{}] * len(dataset.images))}
            if config.masks.enabled and dataset.has_positives:
                labels[MASK_SOURCE_NAME] = transfer_boxes(load_mask_transfer(workspace, videos).masks)
        return {name: self._name_images(detections) for name, detections in labels.items()}

    def load_labels(self, stage: Literal["transfer", "train"] | None = None) -> ImageBoxes:
        """The final labels as `stage` wrote them, by default those of the last stage that is up to date."""
        with open_run(self._workspace.run.directory) as run:
            selected = stage or run.get_newest_stage()
            if selected not in ("transfer", "train"):
                raise TrackTransferError(f"stage must be 'transfer' or 'train'; got {stage!r}.")
            if not run.is_current(selected):
                raise _create_outdated_error(run, selected)
            boxes = read_coco(run / (REFINED_GT_FILE if selected == "train" else PSEUDO_GT_FILE))
        detections = {image.name: image.detections for image in boxes.images if image.name in self._image_paths}
        return ImageBoxes(boxes.classes, detections, self._image_paths)

    @contextmanager
    def _lock_run(self, stage: Literal["mine", "transfer"]) -> Iterator[Workspace]:
        """The stored results refer to images by index, so they must belong to the inputs as they were read."""
        workspace = self._workspace
        with open_run(workspace.run.directory) as run:
            workspace.run.record.stages = run.record.stages
            if not run.is_up_to_date("mine", get_mine_key(workspace)) or (
                stage == "transfer" and not run.is_up_to_date(stage, get_transfer_key(workspace))
            ):
                raise _create_outdated_error(run, "transfer")
            yield workspace

    def _find_class(self, name: str) -> int:
        if name not in self.classes:
            raise TrackTransferError(f"class_name must be one of {', '.join(self.classes)}; got {name!r}.")
        return self.classes.index(name)

    def _find_images(self, names: Sequence[str] | None, image_count: int) -> list[int]:
        """The indices of `names` among the first `image_count` images, or of all those."""
        indices = {name: index for index, name in enumerate(self.image_names[:image_count])}
        if unknown := [name for name in names or () if name not in indices]:
            raise TrackTransferError(f"images must list names of images that this stage uses; got {unknown[0]!r}.")
        return [indices[name] for name in (indices if names is None else names)]

    def _to_pixels(self, index: int, boxes: Tensor, scores: Tensor) -> Detections:
        return Detections.from_class(0, boxes, scores).rescale((1, 1), self._dataset.images[index].size)

    def _locate_boxes(self, image_indices: Tensor, boxes: Tensor) -> tuple[list[str], Tensor]:
        """The image name and the pixel box of each of N x 4 `boxes`, given in fractions of their images."""
        images = [self._dataset.images[index] for index in image_indices.tolist()]
        return [image.name for image in images], _scale_rows(boxes, [image.size for image in images])

    def _name_images(self, detections: Mapping[int, Detections], classes: tuple[str, ...] = ()) -> ImageBoxes:
        named = {self._dataset.images[index].name: image_detections for index, image_detections in detections.items()}
        return ImageBoxes(classes or self.classes, named, self._image_paths)


def _convert_tracks(evidence: VideoEvidence) -> VideoTracks:
    video, tracks = evidence.video, evidence.tracks
    if tracks is None:
        return VideoTracks(
            video.video, empty_indices(), empty_boxes(), torch.zeros(0), empty_indices(), evidence.rejection
        )
    rows, columns = tracks.is_object.nonzero().unbind(1)
    # A shot with a single subject stores no IDs, and is one track.
    keys = torch.stack([tracks.shots[rows], tracks.track_ids[rows, columns]], 1)
    boxes = rescale_boxes(tracks.boxes[rows, columns], (1, 1), video.size)
    track_ids = keys.unique(dim=0, return_inverse=True)[1]
    return VideoTracks(
        video.video, tracks.frames[rows], boxes, tracks.quality[rows, columns], track_ids, evidence.rejection
    )


def _scale_rows(boxes: Tensor, sizes: Sequence[Size]) -> Tensor:
    return boxes * torch.tensor(sizes).reshape(-1, 2).repeat(1, 2)


def _create_outdated_error(run: RunDirectory, stage: Stage) -> TrackTransferError:
    return TrackTransferError(
        f"The {stage} stage is not up to date. Run `tt {stage} {run.directory}`, and call open_stages again."
    )
