"""The command that turns videos into tagged images with their flow."""

from pathlib import Path

import numpy as np
from PIL import Image

from track_transfer.config import Overrides
from track_transfer.datasets.output_directory import replace_directory_contents
from track_transfer.datasets.tags import NAMED_SUBSETS, TaggedImage, write_tags
from track_transfer.datasets.video_discovery import find_videos
from track_transfer.datasets.videos import Video
from track_transfer.errors import UnreadableFileError
from track_transfer.motion.video_flow import get_flow_path, sample_flow_frames
from track_transfer.parallel import parallel_map
from track_transfer.pipeline.run_inputs import reject_inputs_in_output
from track_transfer.pipeline.workspace import AnyPath, Recipe, resolve_config
from track_transfer.utils.devices import select_device
from track_transfer.utils.skipped_inputs import skip_logger


def frames(
    videos: AnyPath, *, out: AnyPath, config: Recipe = "default", settings: Overrides = (), device: str | None = None
) -> Path:
    """Write frames of the videos to `out`, each with its real flow. Returns the path of their tags."""
    recipe, root, device_name = resolve_config(config, settings), Path(videos), str(select_device(device))
    directories = sorted(path.name for path in root.glob("[!.]*") if path.is_dir())
    requested = [name for request in recipe.data.classes for name in NAMED_SUBSETS.get(request, (request,))]
    video_records = find_videos(root, requested or directories, directories)

    reject_inputs_in_output(Path(out), [root, *(video.path for video in video_records)])

    def write(video: Video) -> list[TaggedImage]:
        written = []
        try:
            for moving in sample_flow_frames(video, recipe.motion.frames_per_clip, recipe.tracking.flow, device_name):
                path = staging / video.name / f"{moving.frame.index:06}.jpg"
                path.parent.mkdir(parents=True, exist_ok=True)
                Image.fromarray(moving.frame.read_pixels()).save(path, quality=95)
                np.save(get_flow_path(path), moving.flow.astype(np.float16))
                written.append(TaggedImage(path.relative_to(staging).as_posix(), frozenset([str(video.class_name)])))
        except UnreadableFileError as error:
            skip_logger.warning("Skipping %s", error)
        return written

    with replace_directory_contents(Path(out), last=["tags.csv"], command="frames") as staging:
        write_tags(
            staging / "tags.csv",
            [image for video_images in parallel_map(write, video_records, "Frames") for image in video_images],
        )
    return Path(out) / "tags.csv"
