"""The review page's images: upright JPEGs that any browser shows, named by content so that they are made once."""

import re
from collections.abc import Collection
from pathlib import Path

import numpy as np
from PIL import Image

from track_transfer.datasets.images import read_image, resize_image
from track_transfer.datasets.names import OUTPUT_MARKERS, is_output_directory
from track_transfer.datasets.videos import Video, read_frames
from track_transfer.errors import TrackTransferError, UnreadableFileError
from track_transfer.features.image_collection import ImageRecord
from track_transfer.structures.boxes import get_size
from track_transfer.structures.sizes import limit_long_side
from track_transfer.utils.files import atomic_path, hash_file
from track_transfer.utils.skipped_inputs import skip_logger

PREVIEW_SIDE, MAX_JPEG_SIDE = 1600, 65_500
# By directory. An image has a copy in `full` only if it is larger than its preview in `photos`.
LONG_SIDES = {"full": MAX_JPEG_SIDE, "photos": PREVIEW_SIDE, "thumbs": 192, "frames": 320}
GENERATED_NAME_PATTERN = re.compile(r"[0-9a-f]{32}(-\d+)?\.jpg")


class ReviewImageStore:
    """Holds `<kind>/<digest>.jpg` for images, and `frames/<digest>-<frame index>.jpg` for videos."""

    def __init__(self, directory: Path, is_lazy: bool = False) -> None:
        """With `is_lazy`, an image's files are written when `get_file` first asks for them."""
        if not is_output_directory(directory) and any(directory.glob("*")):
            raise TrackTransferError(f"{directory} holds files that track_transfer did not write. Move it away.")
        directory.mkdir(exist_ok=True)
        (directory / OUTPUT_MARKERS).touch()
        self.directory, self._is_lazy = directory, is_lazy
        # By path within the directory. A video's frame has no image record.
        self._sources: dict[str, ImageRecord | None] = {}

    def add_image(self, image: ImageRecord) -> bool:
        """Returns whether the image can be shown."""
        kinds = ["full", "photos", "thumbs"] if max(image.size) > PREVIEW_SIDE else ["photos", "thumbs"]
        paths = [self._register(kind, image.digest, image) for kind in kinds]
        try:
            if not self._is_lazy and (missing := [path for path in paths if not path.exists()]):
                _write_image(image, missing)
        except UnreadableFileError as error:
            skip_logger.warning("Skipping %s", error)
            return False
        return True

    def add_frames(self, video: Video, digest: str, frame_indices: Collection[int]) -> set[int]:
        """Returns those of `frame_indices` that the video has."""
        paths = {index: self._register("frames", f"{digest}-{index}", None) for index in frame_indices}
        if missing := {index for index, path in paths.items() if not path.exists()}:
            for frame in read_frames(video):
                if frame.index in missing:
                    _write_jpeg(
                        paths[frame.index], frame.read_pixels(limit_long_side(frame.size, LONG_SIDES["frames"]))
                    )
                if frame.index >= max(missing):
                    break
        return {index for index, path in paths.items() if path.exists()}

    def get_file(self, relative_path: str) -> Path | None:
        """None for any path but that of an added image or frame, and for an image whose file has changed since."""
        if relative_path not in self._sources:
            return None
        path, image = self.directory / relative_path, self._sources[relative_path]
        if image and not path.exists() and image.path.is_file() and hash_file(image.path) == image.digest:
            _write_image(image, [path])
        return path if path.exists() else None

    def remove_unused(self) -> None:
        for kind in LONG_SIDES:
            for path in (self.directory / kind).glob("*"):
                if GENERATED_NAME_PATTERN.fullmatch(path.name) and f"{kind}/{path.name}" not in self._sources:
                    path.unlink()

    def _register(self, kind: str, stem: str, image: ImageRecord | None) -> Path:
        self._sources[f"{kind}/{stem}.jpg"] = image
        return self.directory / kind / f"{stem}.jpg"


def _write_image(image: ImageRecord, paths: Collection[Path]) -> None:
    pixels = read_image(image.path, max(LONG_SIDES[path.parent.name] for path in paths)).pixels
    for path in paths:
        _write_jpeg(path, pixels)


def _write_jpeg(path: Path, pixels: np.ndarray) -> None:
    size = limit_long_side(get_size(pixels), LONG_SIDES[path.parent.name])
    with atomic_path(path) as partial:
        Image.fromarray(resize_image(pixels, size)).save(partial, quality=85)
