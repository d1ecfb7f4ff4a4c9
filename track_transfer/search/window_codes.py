"""Low-dimensional codes of windows and templates, which select the candidates for exact scoring."""

from dataclasses import dataclass
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor

from track_transfer.search.windows import Windows
from track_transfer.utils.devices import get_block_size

DIMENSIONS = 80
# Ranking few frames needs less precision, so their codes are shorter, and are built from fewer channels.
SMALL_JOB_FRAMES, SMALL_JOB_DIMENSIONS, SMALL_JOB_CHANNELS = 100, 40, 20
SAMPLE_SIZE = 512
# Adjacent windows have similar scores, so a stride of 2 suffices to rank the frames.
WINDOW_STEP = 2
# Sized to fit a core's L2 cache.
BLOCK_VALUES = 2**19
CPU_TEMPLATE_BLOCK, GPU_TEMPLATE_BLOCK = 512, 8192


@dataclass(frozen=True)
class WindowCodes:
    """`templates` is Q x d and `windows` is N x d. Their dot products are close to the cosine similarities."""

    templates: Tensor
    windows: Tensor

    @classmethod
    def build(cls, templates: Tensor, windows: Windows, dtype: torch.dtype) -> Self:
        ids, channel_count = torch.arange(len(windows), device=templates.device), windows.cells.shape[1]
        # Windows and templates have different distributions, so they get equal weight.
        samples = [windows.get_vectors(_sample_vectors(ids)), _sample_vectors(templates)]
        rows, cells = torch.cat([vectors / len(vectors) ** 0.5 for vectors in samples]), windows.cells
        is_small_job = len(windows.counts) <= SMALL_JOB_FRAMES
        if is_small_job and channel_count > SMALL_JOB_CHANNELS:
            axes = _compute_principal_axes(rows.view(-1, channel_count), SMALL_JOB_CHANNELS)
            rows, templates = (
                (vectors.unflatten(1, (-1, channel_count)) @ axes).flatten(1) for vectors in (rows, templates)
            )
            cells = cells.float() @ axes
        basis = _compute_principal_axes(rows, SMALL_JOB_DIMENSIONS if is_small_job else DIMENSIONS).to(dtype)
        cells = cells.to(dtype)
        codes = cells.new_empty(len(ids), basis.shape[1])
        step = max(1, get_block_size(ids.device, BLOCK_VALUES) // len(basis))
        for block, out in zip(ids.split(step), codes.split(step), strict=True):
            torch.mm(F.embedding(windows.get_cell_indices(block), cells).flatten(1), basis, out=out)
        return cls(templates.to(dtype) @ basis, codes.div_(windows.norms[:, None]))

    def search_top_frames(self, windows: Windows, count: int, rows: Tensor | slice = slice(None)) -> Tensor:
        """The `count` frames whose best code is nearest, for the templates in `rows`: Q x count."""
        device = windows.frames.device
        blocks = self.templates[rows].split(CPU_TEMPLATE_BLOCK if device.type == "cpu" else GPU_TEMPLATE_BLOCK)
        step = max(
            1, get_block_size(device, BLOCK_VALUES) // (len(blocks[0]) * int(windows.counts.max())) * WINDOW_STEP
        )
        best = self.templates.new_empty(len(windows.counts), sum(map(len, blocks)))
        for frames in torch.arange(len(windows.counts), device=device).split(step):
            codes = F.embedding(windows.get_frame_windows(frames)[:, ::WINDOW_STEP], self.windows)
            # amax vectorizes better than argmax, which runs later and only on the top frames.
            best[frames] = torch.cat([positive_amax(F.linear(codes, block), 1) for block in blocks], 1)
        return best.T.float().contiguous().topk(count, sorted=False).indices


def positive_amax(scores: Tensor, dim: int) -> Tensor:
    """`amax`, wherever it is positive. Such bfloat16 numbers sort as their bits do, and integers compare faster."""
    return scores.view(torch.int16).amax(dim).view(scores.dtype) if scores.dtype == torch.bfloat16 else scores.amax(dim)


def _sample_vectors(rows: Tensor) -> Tensor:
    return rows[:: max(1, len(rows) // SAMPLE_SIZE)]


def _compute_principal_axes(rows: Tensor, count: int) -> Tensor:
    """D x `count` principal axes of N x D `rows`. QR runs on the CPU, as CUDA's first call is not thread-safe."""
    sketch = torch.randn(rows.shape[1], min(count, *rows.shape), generator=torch.Generator().manual_seed(0))
    basis = sketch.to(rows)
    for _ in range(3):  # Subspace iteration: only the span matters, and the global random state stays untouched.
        basis = torch.linalg.qr((rows.T @ (rows @ basis)).cpu()).Q.to(rows)
    return basis
