"""Per-video tracking and track selection, and validation of the tracks against the tagged images."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from track_transfer.config import Config
from track_transfer.features.extractor import PIXELS_PER_CELL
from track_transfer.features.image_dataset import ImageDataset
from track_transfer.features.ridge_classifier import RidgeClassifier, RidgeStatistics
from track_transfer.label_sources.mask_transfer.class_models import fit_class_models
from track_transfer.label_sources.window_transfer.matching import Templates, WindowMatcher
from track_transfer.mining.clusters import MinedRegions, score_discriminativeness
from track_transfer.mining.groups import sample_reference_images
from track_transfer.mining.regions import RegionEncoder
from track_transfer.parallel import parallel_map, parallel_stream
from track_transfer.search.window_matching import Matches
from track_transfer.structures.boxes import box_area, box_intersection, box_iou, scale_boxes
from track_transfer.tracking.analysis import AnalyzedVideo, Segment
from track_transfer.tracking.objectness import fit_objectness
from track_transfer.tracking.trackers import Tracker
from track_transfer.tracking.tracks import Tracks
from track_transfer.utils.sampling import sample_evenly

SELECTION_REGIONS = 100
# Two boxes are on one object if they share this fraction of the smaller one.
SAME_OBJECT_COVERAGE = 0.5
AGREEMENT_FRAMES = 16
AGREEMENT_OBJECTS = 16  # The best-scoring objects of a frame.
VALIDATION_IMAGES = 40
# The minimum number of images with the class, and of images without it.
MIN_VALIDATION_IMAGES = 20
OBJECT, BACKGROUND = 0.6, 0.45
BOX_CORE_SCALE = 0.6


@dataclass(frozen=True)
class VideoEvidence:
    """`rejection` says why a video is not used."""

    video: AnalyzedVideo
    tracks: Tracks | None = None
    rejection: str | None = None

    def is_usable_for(self, class_name: str) -> bool:
        return self.video.video.class_name == class_name and not self.rejection


def analyze_videos(
    videos: Sequence[AnalyzedVideo],
    mined: Sequence[MinedRegions],
    regions: RegionEncoder,
    matcher: WindowMatcher,
    tracker: Tracker,
) -> tuple[list[VideoEvidence], dict[int, RidgeStatistics]]:
    """Track every video. Also returns each class's token statistics from accepted tracks, weighted by agreement."""
    dataset, config = regions.dataset, regions.config
    objectness = fit_objectness([video for video in videos if not video.problem])
    regions.precompute(sample := sample_reference_images(dataset, config.mining))
    bank, validation_models = regions.load_bank(sample), _fit_validation_models(dataset, config)
    top_regions = [class_regions[:SELECTION_REGIONS] for class_regions in mined]
    templates = parallel_map(partial(matcher.build_templates, dataset), top_regions, "Templates")

    def analyze_video(video: AnalyzedVideo) -> tuple[VideoEvidence, RidgeStatistics | None]:
        if video.problem:
            return VideoEvidence(video, rejection=video.problem), None
        class_index = dataset.classes.index(video.video.class_name)
        tracks, statistics, descriptors = _track_video(
            video, objectness, templates[class_index], regions, matcher, tracker
        )
        if not descriptors:
            return VideoEvidence(video, rejection="no object found"), None
        agreement = score_discriminativeness(
            bank, torch.cat(descriptors), dataset.get_positives(class_index), config.mining
        )
        if agreement < config.tracking.min_agreement:
            rejection = f"its track does not look like the tagged images (agreement {agreement:.2f})"
            return VideoEvidence(video, tracks, rejection), None
        # A track of the sky or the water is as typical of the class as one of the object.
        if (
            class_index in validation_models
            and (contrast := validation_models[class_index].compute_contrast(statistics)) < config.tracking.min_contrast
        ):
            rejection = f"its track does not pick out the object in the tagged images (contrast {contrast:.2f})"
            return VideoEvidence(video, tracks, rejection), None
        return VideoEvidence(video, tracks), statistics.normalize() * agreement

    results, class_statistics = [], dict[int, RidgeStatistics]()
    for evidence, statistics in parallel_stream(analyze_video, videos, "Tracks"):
        results.append(evidence)
        if statistics:
            class_index = dataset.classes.index(evidence.video.video.class_name)
            class_statistics[class_index] = (
                class_statistics[class_index] + statistics if class_index in class_statistics else statistics
            )
    return results, class_statistics


def _fit_validation_models(dataset: ImageDataset, config: Config) -> dict[int, RidgeClassifier]:
    """Token classifiers fitted on the images alone, for the classes with enough positives and negatives.

    They start from the center prior, which fails on small objects, and only negatives can correct that.
    """
    counts = [len(dataset.get_positives(class_index)) for class_index in range(len(dataset.classes))]
    eligible_classes = [
        class_index
        for class_index, count in enumerate(counts)
        if min(count, len(dataset.images) - count) >= MIN_VALIDATION_IMAGES
    ]
    # Without masks, a video only counts as far as it agrees with the other label sources, which is the better check.
    if config.candidates.enabled and not config.masks.enabled:
        return {}
    if not eligible_classes or dataset.extractor.tiles > 1 or not config.tracking.min_contrast:
        return {}
    return {
        class_index: model
        for class_index, model in fit_class_models(dataset, {}, config, VALIDATION_IMAGES).items()
        if class_index in eligible_classes
    }


def _track_video(
    video: AnalyzedVideo,
    objectness: RidgeClassifier,
    templates: Templates,
    regions: RegionEncoder,
    matcher: WindowMatcher,
    tracker: Tracker,
) -> tuple[Tracks, RidgeStatistics, list[Tensor]]:
    """The video's tracks, the tokens in and around their objects, and the objects' descriptors in a few frames."""
    parts, descriptors, statistics = [], [], None
    for index in range(len(video.shots)):
        segment = video.load_segment(index)
        tracks, scores = tracker(video, index, objectness)
        rows = range(len(segment.frames))
        is_multi_object = bool(tracks.is_multi_object.any())
        if regions.config.tracking.choose_by_regions and templates.rows and not is_multi_object:
            matches = matcher.match(templates, matcher.pyramids.build_for_frames(video, segment, rows), len(rows))
            support = compute_track_support(tracks.boxes, matches)
            if regions.config.tracking.method == "masks":
                support = pool_support_by_object(tracks, support)
            tracks = replace(tracks, chosen=(support * tracks.quality).argmax(1))
        parts.append(tracks)
        if is_multi_object:
            segment_statistics = compute_box_statistics(segment.features.tokens, tracks)
        else:
            segment_statistics = _compute_mask_statistics(segment, tracks, scores)
        statistics = segment_statistics if statistics is None else statistics + segment_statistics
        for row in sample_evenly(tracks.has_box.nonzero()[:, 0].tolist(), max(1, AGREEMENT_FRAMES // len(video.shots))):
            boxes = tracks.boxes[row, tracks.is_object[row]][:AGREEMENT_OBJECTS]
            descriptors.append(regions.extract_features(segment.features.tokens[row], boxes))
    assert statistics is not None
    return Tracks.join(parts), statistics, descriptors


def compute_track_support(boxes: Tensor, matches: Matches) -> Tensor:
    """Section 3.4: the sum over regions of IoU times similarity, for T x K x 4 boxes and matches in all T frames."""
    votes = box_iou(boxes[matches.frames], matches.boxes[:, :, None]) * matches.similarities.clamp(min=0)[..., None]
    return torch.full(boxes.shape[:2], 1e-6).index_add(0, matches.frames.flatten(), votes.flatten(0, 1))


def pool_support_by_object(tracks: Tracks, support: Tensor) -> Tensor:
    """T x K: each box takes the most support of any box on its object, so the regions do not decide the extent.

    Mined regions are often parts, and would choose the track that covers only that part.
    """
    boxes, areas = tracks.boxes, box_area(tracks.boxes)
    smaller_areas = torch.minimum(areas[:, :, None], areas[:, None])
    is_same_object = box_intersection(boxes[:, :, None], boxes[:, None]) >= SAME_OBJECT_COVERAGE * smaller_areas
    return ((support * (tracks.quality > 0))[:, None] * is_same_object).amax(2)


def compute_box_statistics(tokens: Tensor, tracks: Tracks) -> RidgeStatistics:
    """From T x h x w x C tokens: the middle of each tracked box is object, and tokens outside every box background.

    Each box counts by its score, whatever its area, so a box smaller than a token still gives an example.
    """
    _, height, width, _ = tokens.shape

    def compute_coverage(boxes: Tensor) -> Tensor:
        """T x K x 4 -> T x h x w: the sum over boxes of the score times the fraction of the box in each token."""
        rows, columns = (
            (torch.linspace(0, 1, side + 1).clamp(boxes[..., axis, None], boxes[..., axis + 2, None])).diff()
            for side, axis in ((height, 1), (width, 0))
        )
        return torch.einsum("tk,tkh,tkw->thw", tracks.quality / box_area(boxes).clamp(min=1e-9), rows, columns)

    objects, background = (
        compute_coverage(scale_boxes(tracks.boxes, BOX_CORE_SCALE)),
        compute_coverage(tracks.boxes) == 0,
    )
    return RidgeStatistics.from_masks(tokens, objects, background, tracks.has_box.float())


def _compute_mask_statistics(segment: Segment, tracks: Tracks, scores: Tensor) -> RidgeStatistics:
    """Object tokens score high inside the chosen box. High ones outside may be further instances, and are left out."""
    tokens = segment.features.tokens
    cells = F.avg_pool2d(scores, PIXELS_PER_CELL)
    ys, xs = ((torch.arange(side) + 0.5) / side for side in tokens.shape[1:3])
    x1, y1, x2, y2 = tracks.chosen_boxes.T[..., None, None]
    inside = (xs > x1) & (xs < x2) & (ys[:, None] > y1) & (ys[:, None] < y2)
    return RidgeStatistics.from_masks(tokens, inside & (cells > OBJECT), cells < BACKGROUND, tracks.has_box.float())
