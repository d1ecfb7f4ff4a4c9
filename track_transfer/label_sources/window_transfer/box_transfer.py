"""The votes of one class: tracked boxes carried over to the images by the regions that match their frames."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from track_transfer.features.image_dataset import ImageDataset
from track_transfer.features.pyramid import Pyramid
from track_transfer.label_sources.video_evidence import VideoEvidence
from track_transfer.label_sources.window_transfer.matching import Templates, WindowMatcher, transfer_boxes
from track_transfer.mining.clusters import MinedRegions
from track_transfer.parallel import parallel_groups
from track_transfer.search.window_matching import Matches
from track_transfer.structures.boxes import box_area, clip_boxes, pairwise_iou
from track_transfer.structures.tensor_table import TensorTable, empty_boxes, empty_indices
from track_transfer.utils.sampling import sample_evenly

# A class with very many videos gets fewer frames of each.
MAX_FRAMES = 500
REGIONS_PER_JOB = 4000
# Almost any window overlaps some box of a crowd, so there a vote needs more than this IoU.
MIN_CROWD_IOU = 0.1


@dataclass(frozen=True)
class Votes(TensorTable):
    """N votes: the image, the box in fractions of it, and the video (an index) and frame number that it came from."""

    images: Tensor = field(default_factory=empty_indices)
    boxes: Tensor = field(default_factory=empty_boxes)
    videos: Tensor = field(default_factory=empty_indices)
    frames: Tensor = field(default_factory=empty_indices)


@dataclass(frozen=True)
class SearchedFrames:
    """F frames with a tracked object: their pyramids, boxes, video indices and frame numbers.

    `boxes` is F x K x 4, padded with empty boxes. `is_multi_object` is F.
    """

    pyramids: list[Pyramid]
    boxes: Tensor
    videos: Tensor
    numbers: Tensor
    is_multi_object: Tensor


def collect_votes(
    dataset: ImageDataset, mined: Sequence[MinedRegions], videos: Sequence[VideoEvidence], matcher: WindowMatcher
) -> list[Votes]:
    """Each class's regions vote with the boxes of its accepted videos."""
    teachers = [
        {number: video for number, video in enumerate(videos) if video.is_usable_for(name)} for name in dataset.classes
    ]
    jobs = [
        [class_regions[rows] for rows in class_regions.images.argsort(stable=True).split(REGIONS_PER_JOB)]
        if class_videos and len(class_regions)
        else []
        for class_regions, class_videos in zip(mined, teachers, strict=True)
    ]

    def votes_of(tag: int, regions: MinedRegions) -> Votes:
        frames = select_search_frames(teachers[tag], matcher)
        templates = matcher.build_templates(dataset, regions, limit_cells=bool(frames.is_multi_object.any()))
        return compute_votes(regions, templates, frames, matcher)

    return [Votes.join(parts) for parts in parallel_groups(votes_of, jobs, "Window matching")]


def select_search_frames(videos: dict[int, VideoEvidence], matcher: WindowMatcher) -> SearchedFrames:
    pyramids, boxes, sources, count = [], [], [], matcher.settings.frames_per_clip
    is_multi_object = []
    count = count and min(count, math.ceil(MAX_FRAMES / len(videos)))
    for index, evidence in videos.items():
        tracks = evidence.tracks
        assert tracks is not None
        rows = sample_evenly(tracks.has_box.nonzero()[:, 0].tolist(), count)
        pyramids += _build_pyramids(evidence, tracks.frames[rows].tolist(), matcher)
        boxes += [
            frame_boxes[keep] for frame_boxes, keep in zip(tracks.boxes[rows], tracks.is_object[rows], strict=True)
        ]
        is_multi_object.append(tracks.is_multi_object[rows])
        sources += [(index, number) for number in tracks.frames[rows].tolist()]
    indices, numbers = torch.tensor(sources).unbind(1)
    return SearchedFrames(pyramids, pad_sequence(boxes, batch_first=True), indices, numbers, torch.cat(is_multi_object))


def compute_votes(regions: MinedRegions, templates: Templates, frames: SearchedFrames, matcher: WindowMatcher) -> Votes:
    """A match votes with the tracked box that its window overlaps best, if it overlaps any."""
    matches = matcher.match(templates, frames.pyramids, matcher.settings.matches)
    tracked, ious = select_overlapping_boxes(matches, frames.boxes)
    boxes = clip_boxes(transfer_boxes(regions.boxes[:, None], matches.boxes, tracked), (1, 1))
    votes = Votes(
        regions.images[:, None].expand_as(matches.frames),
        boxes,
        frames.videos[matches.frames],
        frames.numbers[matches.frames],
    )
    return votes[(ious > MIN_CROWD_IOU * frames.is_multi_object[matches.frames]) & (box_area(boxes) > 0)]


def select_overlapping_boxes(matches: Matches, boxes: Tensor) -> tuple[Tensor, Tensor]:
    """For N x M matches, the box of its frame in F x K x 4 `boxes` with the highest IoU: N x M x 4, and N x M IoUs."""
    ious, columns = torch.zeros(matches.frames.shape), torch.zeros_like(matches.frames)
    for index, frame_boxes in enumerate(boxes):
        in_frame = matches.frames == index
        ious[in_frame], columns[in_frame] = pairwise_iou(matches.boxes[in_frame], frame_boxes).max(1)
    return boxes[matches.frames, columns], ious


def _build_pyramids(evidence: VideoEvidence, numbers: Sequence[int], matcher: WindowMatcher) -> list[Pyramid]:
    pyramids: list[Pyramid] = []
    for index in range(len(evidence.video.shots)):
        segment = evidence.video.load_segment(index)
        rows = [row for row, number in enumerate(segment.frames.tolist()) if number in numbers]
        pyramids += matcher.pyramids.build_for_frames(evidence.video, segment, rows)
    return pyramids
