"""Matching the user's boxes to the video frames, to find the tracks that follow such an object at such an extent."""

from collections.abc import Sequence

import torch
from torch import Tensor

from track_transfer.features.image_dataset import ImageDataset
from track_transfer.label_sources.video_evidence import VideoEvidence
from track_transfer.label_sources.window_transfer.box_transfer import SearchedFrames, select_search_frames
from track_transfer.label_sources.window_transfer.matching import WindowMatcher
from track_transfer.mining.clusters import MinedRegions
from track_transfer.search.window_matching import Matches
from track_transfer.structures.boxes import Detections, pairwise_iou
from track_transfer.tracking.tracks import Tracks
from track_transfer.utils.sampling import sample_evenly

MATCH_IOU = 0.5
MAX_TEMPLATES = 400


def find_matched_tracks(
    dataset: ImageDataset, user_boxes: Sequence[Detections], videos: Sequence[VideoEvidence], matcher: WindowMatcher
) -> dict[int, Tensor]:
    """By video index, the result of `mark_matched_tracks`, for the accepted videos of each class that has a box.

    `user_boxes` holds each image's, in its pixels.
    """
    boxes = Detections.join(
        [detections.rescale(image.size, (1, 1)) for detections, image in zip(user_boxes, dataset.images, strict=True)]
    )
    images = torch.repeat_interleave(torch.tensor(list(map(len, user_boxes))))
    matched = {}
    for class_index in boxes.classes.unique().tolist():
        name = dataset.classes[class_index]
        if not (class_videos := {index: video for index, video in enumerate(videos) if video.is_usable_for(name)}):
            continue
        rows = sample_evenly((boxes.classes == class_index).nonzero()[:, 0].tolist(), MAX_TEMPLATES)
        regions = MinedRegions(images[rows], boxes.boxes[rows], torch.zeros_like(images[rows]))
        frames = select_search_frames(class_videos, matcher)
        templates = matcher.build_templates(dataset, regions, limit_cells=bool(frames.is_multi_object.any()))
        matches = matcher.match(templates, frames.pyramids, matcher.settings.matches)
        for index, video in class_videos.items():
            assert video.tracks is not None
            matched[index] = mark_matched_tracks(video.tracks, index, frames, matches)
    return matched


def mark_matched_tracks(tracks: Tracks, video_index: int, frames: SearchedFrames, matches: Matches) -> Tensor:
    """T x K bools: every box of each track that, in some frame, coincides with the best window of a user's box.

    `matches` indexes `frames`. A shot without track IDs has one subject, which counts as one track.
    """
    is_matched = torch.zeros_like(tracks.is_object)
    for index in (frames.videos == video_index).nonzero()[:, 0].tolist():
        row = int((tracks.frames == frames.numbers[index]).nonzero())
        overlaps = pairwise_iou(tracks.boxes[row], matches.boxes[matches.frames == index])
        track_ids = tracks.track_ids[row, tracks.is_object[row] & (overlaps > MATCH_IOU).any(1)]
        is_matched |= torch.isin(tracks.track_ids, track_ids) & (tracks.shots == tracks.shots[row])[:, None]
    return is_matched & tracks.is_object
