"""Running counts along a row.

An op, because on CUDA inductor can fail to compile cummax, and may ignore cumsum's dtype.
"""

import torch
from torch import Tensor

from safeops._compat import define_mutating_op


def _new_counts(flags: Tensor, *_: object) -> Tensor:
    return flags.new_empty(flags.shape, dtype=torch.int32)


def _running_count(flags: Tensor, restarts: Tensor | None, before: Tensor) -> Tensor:
    """It begins at `before`, which is `[..., 1]`, and again from 0 at each restart."""
    counts = before + flags.cumsum(-1, dtype=torch.int32)
    if restarts is not None:
        counts -= torch.where(restarts, counts - flags.int(), 0).cummax(-1).values
    return counts.contiguous()


running_count = define_mutating_op("running_count", _running_count, _new_counts, [])
