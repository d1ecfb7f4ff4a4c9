"""Scaling the training schedule to the number of images."""

from track_transfer.settings import TrainingSettings

# A short schedule gets further in many small steps than in few large ones, down to this batch size.
MIN_STEPS, PREFERRED_STEPS, MIN_BATCH_SIZE = 100, 200, 8


def scale_schedule(settings: TrainingSettings, image_count: int) -> TrainingSettings:
    """At most `max_epochs` passes over `image_count` images in a round, but no fewer than `MIN_STEPS` steps."""
    sample_count = settings.max_epochs * image_count // settings.accumulation
    batch_size = min(settings.batch_size, max(MIN_BATCH_SIZE, sample_count // min(settings.steps, PREFERRED_STEPS)))
    steps = min(settings.steps, max(MIN_STEPS, sample_count // batch_size))
    return settings.model_copy(update={"steps": steps, "batch_size": batch_size})
