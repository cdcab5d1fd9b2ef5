"""Adds up the parts of a parameter's gradient that a kernel's programs leave, in a fixed order.

Unlike torch's sum and copy, this is one launch, which a launch plan can repeat.
"""

import triton
import triton.language as tl
from torch import Tensor

from safeops_kernels.common.hardware import cdiv
from safeops_kernels.common.launch import entry_point
from safeops_kernels.common.primitives import narrow, offsets

_TILE = 8192


# fmt: off
@entry_point
@triton.jit(do_not_specialize=["count"])
def sum_partials(
    parts: tl.tensor, part_stride: tl.tensor, count: tl.tensor,
    total: tl.tensor, row_stride: tl.tensor, column_stride: tl.tensor, columns: tl.tensor,
    PARTS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:
    # fmt: on
    row, column = tl.program_id(1), tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    sums = tl.zeros([PARTS, COLUMNS], tl.float32)
    for first in tl.range(0, count, PARTS, num_stages=3):
        part = first + tl.arange(0, PARTS)
        inside = (part < count)[:, None] & (column < columns)[None, :]
        sums += tl.load(parts + offsets(part, part_stride, row * columns + column, 1), inside, 0.0)
    at = total + row * row_stride + column * column_stride
    tl.store(at, narrow(tl.sum(sums, 0), total.dtype.element_ty), column < columns)


def add_up(parts: Tensor, total: Tensor) -> None:
    """`total` is a vector or a matrix. `parts` has one more axis, and each part is contiguous."""
    total = total[None] if total.ndim == 1 else total
    rows, columns = total.shape
    width = 8 if rows * columns <= 1024 else 64  # so that few columns still make many programs
    sum_partials[(cdiv(columns, width), rows)](
        parts, parts.stride(0), len(parts), total, *total.stride(), columns, _TILE // width, width
    )
