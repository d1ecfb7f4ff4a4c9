"""One pass over each video, which leaves the features and motion of its sampled frames in the cache."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import groupby, islice

import cv2
import numpy as np
import torch
from torch import Tensor

from track_transfer.datasets.videos import Video, read_frame_rate, read_frames
from track_transfer.errors import UnreadableFileError
from track_transfer.features.extractor import FeatureExtractor, FeatureMap
from track_transfer.motion.camera import remove_camera_motion
from track_transfer.motion.flow import compute_optical_flow
from track_transfer.motion.shots import FrameSample, limit_frame_stride, sample_frames
from track_transfer.motion.video_flow import get_flow_size
from track_transfer.parallel import parallel_map
from track_transfer.settings import TrackingSettings
from track_transfer.structures.boxes import Size
from track_transfer.tracking.multi_object import ObjectTracks, TrackingFrame, track_objects
from track_transfer.utils.cache import CacheEntry, Tensors
from track_transfer.utils.skipped_inputs import skip_logger

logger = logging.getLogger(__name__)

# Longer shots are split into segments, so that memory does not grow with the length of a video.
SEGMENT_FRAMES = 48
KEY_SUFFIX = 3  # Never changes. To invalidate the entries, increment CACHE_VERSIONS["clips"].
# The cache keys of the fields of `ObjectTracks`, in field order.
OBJECT_KEYS = ("objects.rows", "objects.track_ids", "objects.boxes", "objects.scores")


@dataclass(frozen=True)
class Segment:
    """T sampled frames of one shot: their indices, stacked features, and T x h x w camera-compensated speeds.

    `objects` holds the multi-object tracks, whether or not they become the shot's tracks.
    """

    frames: Tensor
    features: FeatureMap
    speeds: Tensor
    objects: ObjectTracks = field(default_factory=ObjectTracks)


@dataclass(frozen=True)
class AnalyzedVideo:
    """`shots` gives the shot of each segment. `problem` says why a video has nothing to track."""

    video: Video
    entry: CacheEntry | None
    size: Size
    shots: tuple[int, ...]
    problem: str | None
    extractor: FeatureExtractor
    settings: TrackingSettings

    def load_segment(self, index: int) -> Segment:
        assert self.entry is not None
        entry = _get_segment_entry(self.extractor, self.entry, index)

        def compute() -> Tensors:
            _, samples = next(islice(_split_segments(self.video, self.extractor, self.settings), index, None))
            return _extract_segment_features(samples, self.extractor)

        stored = entry.get_or_compute(compute)
        objects = ObjectTracks(*(stored[key] for key in OBJECT_KEYS))
        return Segment(stored["frames"], FeatureMap.from_tensors(stored), stored["speeds"], objects)


@dataclass(frozen=True)
class _SampleMotion:
    """The data retained from a sample, so that its full-size frames can be released."""

    index: int
    size: Size
    pixels: np.ndarray
    speeds: np.ndarray
    tracking_frame: TrackingFrame


def extract_video_features(
    videos: Sequence[Video], extractor: FeatureExtractor, settings: TrackingSettings
) -> list[AnalyzedVideo]:
    return parallel_map(lambda video: _analyze_video(video, extractor, settings), videos, "Video features and flow")


def _analyze_video(video: Video, extractor: FeatureExtractor, settings: TrackingSettings) -> AnalyzedVideo:
    def compute() -> Tensors:
        shots, has_motion = list[int](), False
        for shot, samples in _split_segments(video, extractor, settings):
            segment_entry = _get_segment_entry(extractor, entry, len(shots))
            stored = segment_entry.get_or_compute(partial(_extract_segment_features, samples, extractor))
            shots.append(shot)
            has_motion |= bool(stored["has_motion"])
        summary = {"shots": shots, "size": samples[-1].size, "last_frame": samples[-1].index, "has_motion": has_motion}
        return {name: torch.tensor(value) for name, value in summary.items()}

    try:
        entry = extractor.cache.get_entry(
            "clips", video.digest(), extractor.key, settings.frame_stride, settings.flow, KEY_SUFFIX
        )
        stored = entry.get_or_compute(compute)
    except UnreadableFileError as error:
        skip_logger.warning("Skipping %s", error)
        return AnalyzedVideo(video, None, (0, 0), (), "cannot be read", extractor, settings)
    problem = None
    if not stored["has_motion"]:
        problem = "nothing moves" if stored["last_frame"] else "one frame, so no motion to measure"
        logger.warning("No track in %s: %s", video.path, problem)
    width, height = stored["size"].tolist()
    shots = () if problem else tuple(stored["shots"].tolist())
    return AnalyzedVideo(video, entry, (width, height), shots, problem, extractor, settings)


def _get_segment_entry(extractor: FeatureExtractor, video_entry: CacheEntry, index: int) -> CacheEntry:
    return extractor.cache.get_entry("segments", video_entry.key, index)


def _split_segments(
    video: Video, extractor: FeatureExtractor, settings: TrackingSettings
) -> Iterator[tuple[int, list[_SampleMotion]]]:
    stride = limit_frame_stride(settings.frame_stride, read_frame_rate(video))
    for shot, samples in groupby(sample_frames(read_frames(video), stride), lambda sample: sample.shot):
        measured = (_measure_motion(sample, extractor, settings) for sample in samples)
        while segment := list(islice(measured, SEGMENT_FRAMES)):
            yield shot, segment


def _measure_motion(sample: FrameSample, extractor: FeatureExtractor, settings: TrackingSettings) -> _SampleMotion:
    frame = sample.frame
    size, flow_size = extractor.get_input_size(frame.size), get_flow_size(frame.size)
    pixels = frame.read_pixels(flow_size)
    neighbor_pixels = [neighbor.read_pixels(flow_size) for neighbor in sample.neighbors] or [pixels]
    flows = [
        compute_optical_flow(pixels, neighbor, settings.flow, str(extractor.device)) for neighbor in neighbor_pixels
    ]
    # Flow smears into the background that the object is about to cover; the two directions smear opposite sides.
    speeds = np.min([np.linalg.norm(remove_camera_motion(flow, "homography"), axis=-1) for flow in flows], axis=0)
    grid = size[0] // extractor.backbone.stride, size[1] // extractor.backbone.stride
    speeds = cv2.resize(speeds, grid, interpolation=cv2.INTER_AREA)
    return _SampleMotion(frame.index, frame.size, frame.read_pixels(size), speeds, TrackingFrame.from_sample(sample))


def _extract_segment_features(samples: Sequence[_SampleMotion], extractor: FeatureExtractor) -> Tensors:
    maps = extractor.extract_features([sample.pixels for sample in samples])
    objects, has_motion = track_objects([sample.tracking_frame for sample in samples])
    return {
        **dict(zip(OBJECT_KEYS, vars(objects).values(), strict=True)),
        "has_motion": torch.tensor(has_motion),
        "frames": torch.tensor([sample.index for sample in samples]),
        "tokens": torch.stack([features.tokens for features in maps]),
        "colours": torch.stack([features.colors for features in maps]),
        "speeds": torch.from_numpy(np.stack([sample.speeds for sample in samples])).float(),
    }
