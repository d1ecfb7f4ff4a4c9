"""Proposals from selective search, by OpenCV or by the `selectivesearch` package."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass

import cv2
import numpy as np
import torch
from torch import Tensor

from track_transfer.datasets.images import resize_image
from track_transfer.errors import TrackTransferError
from track_transfer.settings import ProposalSettings
from track_transfer.structures.boxes import box_area, box_sizes, full_image_box, get_size, rescale_boxes

# Of the long side: 20 pixels of a VOC image.
MIN_SIDE = 20 / 500
# The fast mode's two segmentations: each number is both k and the smallest segment.
SEGMENT_SCALES = (50, 100)


@dataclass(frozen=True)
class SelectiveSearch:
    settings: ProposalSettings
    uses_tokens = False

    @property
    def key(self) -> object:
        return self.settings.model_dump()

    def __call__(self, pixels: Callable[[], np.ndarray], tokens: Callable[[], Tensor]) -> Tensor:
        return run_selective_search(pixels(), self.settings)


def run_selective_search(pixels: np.ndarray, settings: ProposalSettings) -> Tensor:
    """Boxes as fractions of the uint8 H x W x 3 image, the largest first: at most `count` x 4."""
    min_side, scale = round(MIN_SIDE * settings.long_side), settings.long_side / max(pixels.shape[:2])
    width, height = (max(min_side, round(side * scale)) for side in get_size(pixels))
    search = _search_with_opencv if settings.method == "selective_search" else _search_with_package
    boxes = torch.tensor(search(resize_image(pixels, (width, height)))).float().reshape(-1, 4)
    boxes[:, 2:] += boxes[:, :2]
    # OpenCV ranks by C's unseeded rand(), so the boxes are sorted by area.
    boxes = torch.cat([full_image_box((width, height)), boxes[box_sizes(boxes).amin(1) >= min_side]]).unique(dim=0)
    return rescale_boxes(
        boxes[box_area(boxes).argsort(descending=True, stable=True)[: settings.count]], (width, height), (1, 1)
    )


def _search_with_opencv(pixels: np.ndarray) -> np.ndarray:
    """N x 4: left, top, width and height."""
    if not hasattr(cv2, "ximgproc"):
        raise TrackTransferError(
            "Selective search needs OpenCV's contrib build, which another OpenCV package is hiding. Run:\n"
            "  pip uninstall opencv-python opencv-python-headless\n"
            "  pip install --force-reinstall --no-deps opencv-contrib-python-headless"
        )
    search = cv2.ximgproc.segmentation.createSelectiveSearchSegmentation()
    search.setBaseImage(cv2.cvtColor(pixels, cv2.COLOR_RGB2BGR))
    search.switchToSelectiveSearchFast()
    return np.array(search.process())


def _search_with_package(pixels: np.ndarray) -> np.ndarray:
    """N x 4: left, top, width and height."""
    try:
        import selectivesearch
    except ImportError:
        raise TrackTransferError(
            "proposals.method=selectivesearch_package needs an extra: pip install selectivesearch"
        ) from None
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Applying `local_binary_pattern`")  # The package passes it floats.
        results = [selectivesearch.selective_search(pixels, scale, 0.8, scale)[1] for scale in SEGMENT_SCALES]
    # Its widths and heights run from the first pixel to the last, and so are one short.
    boxes_xywh = np.array([region["rect"] for regions in results for region in regions]).reshape(-1, 4)
    return boxes_xywh + np.array([0, 0, 1, 1])
