"""What the stages of one command share: the run, its checked inputs, and the backbone."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from pathlib import Path

from track_transfer.config import Config, Overrides
from track_transfer.datasets.input_summary import format_input_summary
from track_transfer.datasets.video_frames import read_video_tags
from track_transfer.features.extractor import FeatureExtractor
from track_transfer.features.image_collection import load_image_collection
from track_transfer.features.image_dataset import ImageDataset
from track_transfer.label_sources.scale_estimation import estimate_tile_count
from track_transfer.labeling.corrections import REJECTED_VIDEO, ReviewStatus, ReviewStatuses
from track_transfer.labeling.decisions import hash_videos
from track_transfer.labeling.scale_selection import select_tile_count
from track_transfer.mining.regions import RegionEncoder
from track_transfer.parallel.cluster import connect_cluster
from track_transfer.pipeline.custom_sources import CachedSource, CustomSource
from track_transfer.pipeline.given_boxes import update_given_boxes
from track_transfer.pipeline.given_proposals import (
    ExtendedModelGenerator,
    ExtendedRegionGenerator,
    GivenProposalEncoder,
    GivenProposals,
)
from track_transfer.pipeline.given_tracks import GivenTracks
from track_transfer.pipeline.image_catalog import update_catalog
from track_transfer.pipeline.input_sources import RunInputs, read_inputs
from track_transfer.pipeline.methods import Methods, resolve_methods
from track_transfer.pipeline.run_directory import RunDirectory, lock_run_directory, open_run
from track_transfer.pipeline.run_inputs import AnyPath as AnyPath
from track_transfer.pipeline.run_inputs import (
    CustomInputs,
    RunRequest,
    reject_dropped_boxes,
    reject_dropped_videos,
    require_inputs_present,
    resolve_record,
    resolve_request,
    to_absolute_path,
    update_boxes,
    update_custom_inputs,
    update_record,
)
from track_transfer.pipeline.run_record import RECORD_FILE, Stage, TileEstimate
from track_transfer.pipeline.run_status import record_activity
from track_transfer.pipeline.stored_settings import Recipe as Recipe
from track_transfer.pipeline.stored_settings import StoredSettings
from track_transfer.proposals.model_candidates import BoxModelRunner, ModelCandidateGenerator
from track_transfer.proposals.region_candidates import RegionCandidateGenerator
from track_transfer.tracking.analysis import AnalyzedVideo, extract_video_features
from track_transfer.tracking.trackers import Tracker
from track_transfer.utils.cache import CACHE_VERSIONS, Cache, get_default_cache_directory
from track_transfer.utils.devices import select_device
from track_transfer.utils.files import hash_values
from track_transfer.utils.skipped_inputs import skip_logger

logger = logging.getLogger(__name__)


class Workspace:
    """Stage keys need only the inputs' hashes. Models are loaded, and features computed, when a stage has work."""

    def __init__(
        self, run: RunDirectory, inputs: RunInputs, device: str | None, sources: Sequence[CustomSource] | None = None
    ) -> None:
        self.run, self.config, self.tags, self.video_files = run, run.record.config, inputs.tags, inputs.videos
        log_input_summary(inputs)
        by_name = {source.name: source for source in sources or ()}
        self.custom_sources = [
            CachedSource(name, key, by_name.get(name)) for name, key in run.record.source_keys.items()
        ]
        self.given_tracks = GivenTracks.read(path, inputs.videos) if (path := run.record.tracks) else None
        self.extractor = make_extractor(self.config, device, run.record.cache)
        self.video_digests = hash_videos(self.video_files)
        self.collection = load_image_collection(self.tags, self.extractor.cache, self.config.data.negatives)
        self.given_proposals = None
        if path := run.record.proposals:
            self.given_proposals = GivenProposals.read(path, self.collection.all_images, self.config.proposals.count)
        update_catalog(run, self.collection.all_images, self.tags)
        update_given_boxes(run, inputs.boxes, self.collection.all_images, self.collection.classes)
        self.corrections = run.corrections.match_videos(self.video_digests)
        if self.config.features.tiles is None and (tile_count := self._get_tile_count()) > 1:
            logger.info("The objects are small, so images are seen in tiles, at %d times the size.", tile_count)
            self.config = self.config.with_overrides({"features.tiles": tile_count})
            self.extractor = self.extractor.with_tiles(tile_count)
        self.dataset = ImageDataset.from_collection(self.collection, self.extractor)

    @cached_property
    def labeled_dataset(self) -> ImageDataset:
        """The images that get labels. `dataset` holds the tagged ones, which are all that mining and masks may see."""
        return self.dataset.with_untagged() if self.config.candidates.enabled else self.dataset

    @cached_property
    def videos_key(self) -> str:
        """Changes with any video's name, class, content, given tracks or rejection. It decodes no video."""
        rows = [
            (
                video.name,
                video.class_name,
                self.video_digests.get(video.name),
                self.corrections.is_video_rejected(video),
            )
            for video in self.video_files
        ]
        key = hash_values(rows, CACHE_VERSIONS["clips"])
        return hash_values(key, self.given_tracks.key) if self.given_tracks else key

    @cached_property
    def videos(self) -> list[AnalyzedVideo]:
        videos = extract_video_features(self.video_files, self.extractor, self.config.tracking)
        if self.given_tracks:
            videos = list(map(self.given_tracks.accept_static_video, videos))
        return [
            replace(analyzed, problem=REJECTED_VIDEO)
            if self.corrections.is_video_rejected(analyzed.video)
            else analyzed
            for analyzed in videos
        ]

    @cached_property
    def review_statuses(self) -> ReviewStatuses:
        return self.corrections.resolve_review_statuses(self.collection.all_images, self.collection.classes)

    @cached_property
    def methods(self) -> Methods:
        return resolve_methods(self.config)

    @cached_property
    def regions(self) -> RegionEncoder:
        encoder = self.methods.fit_region_encoder(self.dataset)
        return GivenProposalEncoder.wrap(encoder, self.given_proposals) if self.given_proposals else encoder

    @property
    def tracker(self) -> Tracker:
        return self.given_tracks.create_tracker(self.methods.tracker) if self.given_tracks else self.methods.tracker

    @property
    def candidate_generator(self) -> ModelCandidateGenerator | RegionCandidateGenerator:
        model, tiles, proposals = self._box_model, self.extractor.tiles, self.given_proposals
        if model is None:
            return ExtendedRegionGenerator(tiles, proposals) if proposals else RegionCandidateGenerator(tiles)
        return ExtendedModelGenerator(model, tiles, proposals) if proposals else ModelCandidateGenerator(model, tiles)

    @cached_property
    def _box_model(self) -> BoxModelRunner | None:
        name = self.config.candidates.model
        return None if name is None else BoxModelRunner(name, self.extractor.device, self.config.features.precision)

    def list_review_statuses(self, dataset: ImageDataset) -> list[ReviewStatus]:
        return [self.review_statuses.get(image.name, ReviewStatus()) for image in dataset.images]

    def begin_stage(self, stage: Stage) -> None:
        """The features come first, so that a model that fails to load leaves the run unchanged."""
        self.dataset.precompute_features()
        if stage == "transfer" and self.config.candidates.enabled:
            self.candidate_generator.precompute(self.labeled_dataset.precompute_features())
        self.run.begin_stage(stage)

    def _get_tile_count(self) -> int:
        settings, record = self.config.dump_sections("tracking", "candidates"), self.run.record
        inputs = self.collection.content_key, self.videos_key
        key = hash_values(CACHE_VERSIONS["tiles"], inputs, self.extractor.key, settings)
        key = hash_values(key, self.given_proposals.key) if self.given_proposals else key
        if any(decision.checked for decision in self.corrections.photos.values()):
            key = hash_values(key, "boxes")  # Only the first ones: a new tile count recomputes all features.
        if record.tile_estimate is None or record.tile_estimate.key != key:
            tile_count = estimate_tile_count(self.tags, lambda: self.videos, self.extractor)
            if tile_count == 1:
                dataset = ImageDataset.from_collection(self.collection, self.extractor)
                dataset = dataset if dataset.images else dataset.with_untagged()
                statuses = self.list_review_statuses(dataset)
                # Without tags, only the user's boxes can tell the objects' size.
                if self.collection.images or any(len(status.checked) for status in statuses):
                    tile_count = select_tile_count(dataset, self.candidate_generator, statuses, self.config)
            record.tile_estimate = TileEstimate(key=key, tile_count=tile_count)
        return record.tile_estimate.tile_count


@contextmanager
def start_run(
    out: AnyPath, request: RunRequest, device: str | None = None, cluster: str | None = None
) -> Iterator[Workspace]:
    """A new run in `out`, or the existing one with the requested inputs and settings."""
    directory = Path(out)
    # The inputs of a new run are checked before its directory is created; an existing run is read under its lock.
    inputs = None
    if not (directory / RECORD_FILE).exists():
        record, _ = resolve_record(directory, request)
        if record.samples_frames and record.videos:
            read_video_tags(record.videos, record.tags, record.tag_options)
        else:
            inputs = read_inputs(record)
    with connect_cluster(cluster, device), lock_run_directory(directory):
        with record_activity(directory):
            if inputs is None or (directory / RECORD_FILE).exists():
                inputs = resolve_request(directory, request)
            run = RunDirectory(directory, inputs.record)
            yield Workspace(run, inputs, device, request.custom.sources)
            run.save()
        run.add_output_dependencies()


@contextmanager
def resume_run(
    directory: AnyPath,
    videos: AnyPath | None = None,
    recipe: Recipe | None = None,
    settings: Overrides = (),
    device: str | None = None,
    cache: AnyPath | None = None,
    cluster: str | None = None,
    boxes: AnyPath | None = None,
    partial_boxes: bool | None = None,
    custom: CustomInputs | None = None,
) -> Iterator[Workspace]:
    """An existing run, with its stored inputs and settings but for those given."""
    custom = custom or CustomInputs()
    with connect_cluster(cluster, device), open_run(Path(directory)) as run:
        with record_activity(run.directory):
            inherited = [name for name, path in {"videos": videos, "boxes": boxes}.items() if path is None]
            images = [] if run.record.samples_frames else ["images"]
            require_inputs_present(run.directory, run.record, *images, "tags", *inherited)
            previous = run.record.model_copy()
            update_boxes(run.record, boxes, partial_boxes)
            update_custom_inputs(run.directory, run.record, custom)
            update_record(run.record, videos, recipe, settings, cache)
            if run.record.samples_frames:
                reject_dropped_videos(run.directory, previous, run.record)
            inputs = read_inputs(run.record)
            reject_dropped_boxes(run.directory, previous, inputs)
            yield Workspace(run, inputs, device, custom.sources)
            run.save()  # Not before, so that settings which a stage refuses are not stored.
        run.add_output_dependencies()


def log_input_summary(inputs: RunInputs) -> None:
    summary, skipped_lines = format_input_summary(inputs.tags, inputs.videos)
    logger.info("%s", summary)
    for line in skipped_lines:
        skip_logger.info("%s", line)
    for source in inputs.boxes:
        counts = [len(image.detections) for image in source.boxes.images]
        extent = "which may show more objects" if source.is_partial else f"{counts.count(0)} of them with no object"
        logger.info("Boxes: %d in %d images, %s", sum(counts), len(counts), extent)


def resolve_config(recipe: Recipe, settings: Overrides) -> Config:
    return StoredSettings.from_recipe(recipe).with_overrides(settings).config


def make_extractor(config: Config, device: str | None, cache_directory: AnyPath | None) -> FeatureExtractor:
    cache = Cache(to_absolute_path(cache_directory) or get_default_cache_directory())
    cache.restrict_permissions()
    cache.remove_stale_files()
    return FeatureExtractor(config.features, select_device(device), cache)
