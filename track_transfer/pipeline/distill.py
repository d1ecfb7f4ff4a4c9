"""The command that distills a run's detector into a small one."""

import logging
from dataclasses import dataclass
from pathlib import Path

from track_transfer.datasets.output_directory import replace_directory_contents
from track_transfer.datasets.videos import Video
from track_transfer.detectors.storage import METADATA_FILE, WEIGHTS_FILE
from track_transfer.detectors.student_network import COARSEST_STRIDE, load_student_backbone
from track_transfer.errors import TrackTransferError
from track_transfer.pipeline.detector_files import read_detector, read_metadata
from track_transfer.pipeline.distill_inputs import (
    Teacher,
    label_held_out_images,
    label_training_images,
    list_run_images,
    sample_video_frames,
    split_images,
)
from track_transfer.pipeline.ratings import warn_of_poor_ratings
from track_transfer.pipeline.results import RunResults, read_results
from track_transfer.pipeline.run_directory import DETECTOR_DIRECTORY, open_run
from track_transfer.pipeline.run_inputs import AnyPath, to_absolute_path
from track_transfer.pipeline.run_record import RunRecord
from track_transfer.training.distillation import (
    Agreement,
    fit_thresholds,
    measure_agreement,
    round_to_stride,
    select_long_side,
    select_step_count,
    train_student,
)
from track_transfer.utils.cache import Cache, get_default_cache_directory
from track_transfer.utils.devices import select_device
from track_transfer.utils.files import hash_values

logger = logging.getLogger(__name__)

LONG_SIDE_LIMITS = (2 * COARSEST_STRIDE, 4096)


@dataclass(frozen=True)
class DistillationSummary:
    """`agreement` compares the student with its teacher on the `held_out` images and frames, by class."""

    path: Path
    long_side: int
    steps: int
    weight_bytes: int
    training_image_count: int
    held_out: list[str]
    agreement: dict[str, Agreement]


def distill_detector(
    run: AnyPath,
    *,
    out: AnyPath,
    steps: int | None = None,
    long_side: int | None = None,
    device: str | None = None,
    cache: AnyPath | None = None,
) -> DistillationSummary:
    """Train a small, fast detector on a trained run's labels, corrections and videos, into the directory `out`.

    By default, `steps` follows from the number of images, and the input's `long_side` from the objects' size.
    """
    _validate_arguments(steps, long_side)
    torch_device, out = select_device(device), Path(out)
    with open_run(Path(run)) as directory:  # The run is locked only while it is read.
        if not directory.is_current("train"):
            raise TrackTransferError(f"{run} has no up-to-date detector to distill. Run `tt train {run}` first.")
        results, record = read_results(directory), directory.record
        run_images = list_run_images(directory, results)
        teacher_key = hash_values(read_metadata(directory / DETECTOR_DIRECTORY).model_dump(mode="json"))
        detector = read_detector(directory / DETECTOR_DIRECTORY, device)
    warn_of_poor_ratings(results.summary)
    teacher = Teacher(
        detector, teacher_key, Cache(to_absolute_path(cache) or record.cache or get_default_cache_directory())
    )
    with replace_directory_contents(out, last=[METADATA_FILE], command="distill") as staging:
        load_student_backbone(pretrained=True)  # A failed download should not wait for the teacher.
        frames = sample_video_frames(_select_videos(results, record), detector.image_side)
        sources, held_out = split_images([*run_images, *frames], record.config.seed)
        images = label_training_images(sources, teacher)
        if not any(len(image.labels.instances) for image in images):
            raise TrackTransferError(f"{run} has no boxes to learn from. `tt assess {run}` suggests the next step.")
        long_side = round_to_stride(long_side) if long_side else select_long_side(images, detector.image_side)
        steps = steps or select_step_count(len(images))
        logger.info("Training on %d images and frames, at a long side of %d px.", len(images), long_side)
        student = train_student(
            detector.classes, images, long_side, steps, record.config.seed, torch_device, teacher.cache
        )
        references = label_held_out_images(held_out, teacher)
        student = fit_thresholds(student, images, references)
        agreement = measure_agreement(student, references)
        student.save(staging)
    weight_bytes, names = (out / WEIGHTS_FILE).stat().st_size, [image.name for image in held_out]
    return DistillationSummary(out, long_side, steps, weight_bytes, len(images), names, agreement)


def _validate_arguments(steps: int | None, long_side: int | None) -> None:
    if steps is not None and steps < 1:
        raise TrackTransferError(f"steps must be at least 1; got {steps}.")
    if long_side is not None and not LONG_SIDE_LIMITS[0] <= long_side <= LONG_SIDE_LIMITS[1]:
        raise TrackTransferError("long_side must be from {} to {} pixels; got {}.".format(*LONG_SIDE_LIMITS, long_side))


def _select_videos(results: RunResults, record: RunRecord) -> list[Video]:
    """Without those that the user rejected, and those whose frames are the run's images already."""
    sampled = [
        path for source in record.sources if source.samples_frames for path in (source.images, source.videos) if path
    ]
    return [
        video
        for video in results.videos
        if not results.corrections.is_video_rejected(video) and not any(map(video.path.is_relative_to, sampled))
    ]
