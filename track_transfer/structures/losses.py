"""The result of one training pass."""

from torch import Tensor

# Float32 scalars by name. The training loop minimizes their sum.
Losses = dict[str, Tensor]
