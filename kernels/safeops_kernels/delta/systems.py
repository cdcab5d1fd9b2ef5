"""The bytes that hold every chunk's solved system. A graph sizes them without knowing the GPU."""

import torch
from torch import Tensor

from safeops_kernels.common.hardware import cdiv

GATES = 4  # numbers for each token


def count_chunks(batch: int, length: int, packed: int, chunk: int) -> int:
    """Of one head. See `chunks` for how packed sequences are numbered."""
    return length // chunk + packed if packed else batch * cdiv(length, chunk)


def count_bytes(slots: int, chunk: int, dtype: torch.dtype) -> int:
    """Gates are twice as wide as the inputs, as in `sum_decays`."""
    return slots * chunk * (2 * chunk + 2 * GATES) * dtype.itemsize


def most_bytes(v: Tensor, packed: int) -> int:
    """What the longest chunks of any tile table need, which is enough for shorter ones."""
    (batch, length, heads, _), chunk = v.shape, 128 // v.dtype.itemsize
    return count_bytes(heads * count_chunks(batch, length, packed, chunk), chunk, v.dtype)


def unpack(systems: Tensor, slots: int, chunk: int, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """The gates [slots, GATES, C] and the matrices [slots, 2, C, C]."""
    middle = slots * 2 * chunk * chunk * dtype.itemsize
    gates = systems[middle : count_bytes(slots, chunk, dtype)]
    wide = torch.float64 if dtype == torch.float32 else torch.float32
    matrices = systems[:middle].view(dtype).view(slots, 2, chunk, chunk)
    return gates.view(wide).view(slots, GATES, chunk), matrices
