"""Estimating the tile count, by comparing a video-trained classifier's response on whole and on tiled images."""

import logging
from collections.abc import Callable, Sequence
from contextlib import suppress
from statistics import median

import torch
import torch.nn.functional as F

from track_transfer.datasets.images import read_image, read_image_size
from track_transfer.datasets.tags import TaggedImage, TagTable
from track_transfer.errors import UnreadableFileError
from track_transfer.features.extractor import PIXELS_PER_CELL, FeatureExtractor
from track_transfer.features.ridge_classifier import RidgeClassifier, RidgeStatistics, compute_score_range
from track_transfer.features.score_maps import upsample_scores
from track_transfer.parallel import parallel_map
from track_transfer.tracking.analysis import AnalyzedVideo
from track_transfer.tracking.objectness import BACKGROUND, OBJECT, compute_object_scores, fit_objectness
from track_transfer.utils.cache import Tensors
from track_transfer.utils.files import hash_file
from track_transfer.utils.sampling import sample_evenly

logger = logging.getLogger(__name__)

MAX_TILES = 4
PROBE_IMAGES, PROBE_VIDEOS = 8, 3
# Tiles are used if the object's contrast in the whole image is below this fraction of its contrast in the tiles.
SUFFICIENT_CONTRAST = 0.75


def estimate_tile_count(
    tags: TagTable, videos: Callable[[], Sequence[AnalyzedVideo]], extractor: FeatureExtractor
) -> int:
    """1, unless tiling raises the objects' contrast in a sample of the images. `videos` is called only if needed."""
    sides = []
    for image in sample_evenly([image for image in tags.images if image.labels], PROBE_IMAGES):
        with suppress(UnreadableFileError):  # It is reported when the images are loaded.
            sides.append(max(read_image_size(tags.get_path(image.name))))
    tiles = min(MAX_TILES, int(median(sides or [0])) // extractor.long_side)
    usable_videos = [video for video in videos() if not video.problem] if tiles > 1 else []
    video_classes = {name for video in usable_videos if (name := video.video.class_name)}
    probe_images = sample_evenly(
        [image for image in tags.images if video_classes & (image.labels or set())], PROBE_IMAGES
    )
    if not (image_classes := {image: min(video_classes & image.labels) for image in probe_images if image.labels}):
        return 1
    videos_by_class = {
        name: sample_evenly([video for video in usable_videos if video.video.class_name == name], PROBE_VIDEOS)
        for name in sorted(set(image_classes.values()))
    }

    def compute() -> Tensors:
        objectness = fit_objectness([video for class_videos in videos_by_class.values() for video in class_videos])
        models = {name: _fit_class_model(class_videos, objectness) for name, class_videos in videos_by_class.items()}

        def compute_contrast_ratio(image: TaggedImage) -> float:
            try:
                pixels = read_image(tags.get_path(image.name), tiles * extractor.long_side).pixels
            except UnreadableFileError:
                return torch.nan
            views = (
                variant.extract_image_features([pixels])[0] for variant in (extractor, extractor.with_tiles(tiles))
            )
            whole, tiled = (models[image_classes[image]](view.tokens) for view in views)
            # Compared at the peak of the tiled map, since the whole image's peak may lie on large clutter.
            score_at_peak = upsample_scores(whole, tiled).flatten()[tiled.argmax()]
            background, peak = compute_score_range(tiled)
            return float((score_at_peak - compute_score_range(whole)[0]) / (peak - background))

        return {
            "clearness": torch.tensor(parallel_map(compute_contrast_ratio, probe_images, "Trying tiles")).nanmedian()
        }

    images = [(hash_file(tags.get_path(image.name)), name) for image, name in image_classes.items()]
    video_keys = {
        name: [video.entry and video.entry.key for video in class_videos]
        for name, class_videos in videos_by_class.items()
    }
    contrast_ratio = float(
        extractor.cache.get_entry("tiles", images, video_keys, tiles).get_or_compute(compute)["clearness"]
    )
    logger.debug("The objects' contrast in whole images is %.2f times that in tiles.", contrast_ratio)
    return tiles if contrast_ratio < SUFFICIENT_CONTRAST else 1


def _fit_class_model(videos: Sequence[AnalyzedVideo], objectness: RidgeClassifier) -> RidgeClassifier:
    def compute_statistics(video: AnalyzedVideo) -> RidgeStatistics:
        segment = video.load_segment(0)
        cells = F.avg_pool2d(compute_object_scores(segment, objectness), PIXELS_PER_CELL)
        return RidgeStatistics.from_masks(segment.features.tokens, cells > OBJECT, cells < BACKGROUND).normalize()

    return RidgeStatistics.sum(map(compute_statistics, videos)).fit()
