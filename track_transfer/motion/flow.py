"""Optical flow. A flow field is a float32 H x W x 2 array of (dx, dy) in its own pixels."""

from functools import cache
from threading import Lock
from typing import Literal

import cv2
import numpy as np
import torch
from torchvision.models.optical_flow import Raft_Small_Weights, raft_small

from track_transfer.structures.boxes import Size

FlowMethod = Literal["dis", "raft"]

# DIS needs a few patches a side, and RAFT's correlation pyramid needs 16 cells of 8 pixels.
MIN_SIDE = {"dis": 32, "raft": 128}
RAFT_STRIDE = 8
# RAFT stores its correlation pyramid on the module during a forward pass, and threads share the cached module.
_RAFT_LOCK = Lock()


def compute_optical_flow(
    first: np.ndarray, second: np.ndarray, method: FlowMethod = "dis", device: str = "cpu"
) -> np.ndarray:
    """The displacement of each pixel from `first` to `second`; both are uint8 H x W x 3."""
    height, width = first.shape[:2]
    bottom, right = (max(MIN_SIDE[method] - side, -side % RAFT_STRIDE) for side in (height, width))
    first, second = (cv2.copyMakeBorder(frame, 0, bottom, 0, right, cv2.BORDER_REPLICATE) for frame in (first, second))
    flow = _compute_dis_flow(first, second) if method == "dis" else _compute_raft_flow(first, second, device)
    return flow[:height, :width]


def resize_flow(flow: np.ndarray, size: Size) -> np.ndarray:
    """The flow of the resized images: its vectors scale too."""
    scale = np.array([size[0] / flow.shape[1], size[1] / flow.shape[0]], np.float32)
    return (
        cv2.resize(flow.astype(np.float32), size, interpolation=cv2.INTER_AREA if scale[0] < 1 else cv2.INTER_LINEAR)
        * scale
    )


def _compute_dis_flow(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    solver = cv2.DISOpticalFlow.create(cv2.DISOPTICAL_FLOW_PRESET_FAST)
    solver.setFinestScale(1)  # The preset stops at quarter size, which blurs outlines over a whole token.
    return solver.calc(cv2.cvtColor(first, cv2.COLOR_RGB2GRAY), cv2.cvtColor(second, cv2.COLOR_RGB2GRAY), None)  # type: ignore[call-overload]


@cache
def _load_raft(device: str) -> torch.nn.Module:
    return raft_small(weights=Raft_Small_Weights.DEFAULT).eval().to(device)


@torch.no_grad()
def _compute_raft_flow(first: np.ndarray, second: np.ndarray, device: str) -> np.ndarray:
    pair = torch.from_numpy(np.stack([first, second])).to(device).permute(0, 3, 1, 2) / 127.5 - 1
    with _RAFT_LOCK:
        flow = _load_raft(device)(pair[:1], pair[1:])[-1][0]
    return flow.permute(1, 2, 0).cpu().numpy()
