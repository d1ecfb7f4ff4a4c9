"""The detector that `load_detector` returns: any kind, called on images in any of the usual forms."""

from collections.abc import Iterable
from itertools import batched
from os import PathLike
from pathlib import Path
from typing import Any, overload

import numpy as np
from PIL import Image, ImageOps

from track_transfer.datasets.images import DecodedImage, decode_rgb, read_image
from track_transfer.detectors.detector import MIN_SCORE, Detector
from track_transfer.errors import TrackTransferError
from track_transfer.structures.boxes import Detections, get_size

type ImageInput = str | PathLike[str] | Image.Image | np.ndarray
ACCEPTED_FORMS = "a path, a PIL image, or a uint8 height x width x 3 RGB array"


class LoadedDetector:
    """It has the attributes of `model`, such as `classes` and `score_thresholds`."""

    def __init__(self, model: Detector) -> None:
        self.model = model

    def __getattr__(self, name: str) -> Any:
        if name == "model" or name.startswith("_"):  # Copying and unpickling look these up before `model` is set.
            raise AttributeError(name)
        return getattr(self.model, name)

    @overload
    def __call__(self, images: ImageInput, min_score: float = MIN_SCORE) -> Detections: ...  # type: ignore[overload-overlap]

    @overload
    def __call__(self, images: Iterable[ImageInput], min_score: float = MIN_SCORE) -> list[Detections]: ...

    def __call__(self, images: Any, min_score: float = MIN_SCORE) -> Detections | list[Detections]:
        """The objects in one image, or a list with those in each of many. Boxes are in pixels of the upright image."""
        if _is_single_image(images):
            return self([images], min_score)[0]
        results = []
        for batch in batched(map(self._decode, images), self.model.batch_size, strict=False):
            detections = self.model([image.pixels for image in batch], min_score)
            results += [
                result.rescale(get_size(image.pixels), image.size)
                for image, result in zip(batch, detections, strict=True)
            ]
        return results

    def _decode(self, image: object) -> DecodedImage:
        if isinstance(image, str | PathLike):
            return read_image(Path(image), self.model.image_side)
        if isinstance(image, Image.Image):
            image = np.array(decode_rgb(ImageOps.exif_transpose(image), Path()))
        if not isinstance(image, np.ndarray):
            raise TrackTransferError(f"An image must be {ACCEPTED_FORMS}; got {type(image).__name__}.")
        if image.dtype != np.uint8 or image.ndim != 3 or image.shape[2] != 3 or not image.size:
            raise TrackTransferError(
                f"An image must be {ACCEPTED_FORMS}; got a {image.dtype} array of shape {image.shape}."
            )
        # torch refuses a view with negative strides, such as `bgr[..., ::-1]`.
        return DecodedImage(np.ascontiguousarray(image), get_size(image))


def _is_single_image(images: object) -> bool:
    """What is neither an image nor a collection counts as one image too, so that the error describes all of it."""
    if isinstance(images, np.ndarray):
        return images.ndim != 4
    return isinstance(images, str | bytes) or not isinstance(images, Iterable)
