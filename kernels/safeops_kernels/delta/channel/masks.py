"""Masks that keep a run of columns in each row of a [C, C] matrix.

The kernels make several for each level, and plain comparisons would take most of their time: the
compiler unpacks 16-bit pairs for them, and their pipe has half the rate of that for arithmetic. So
here a column's weight is `saturate(radius − |column − centre|)`, which takes two additions.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from safeops_kernels.common.primitives import INTERPRETED

_DISTANCE = "{ .reg .b32 d; sub.f16x2 d, $2, $3; abs.f16x2 d, d; "
_KEEP = tl.constexpr(_DISTANCE + "set.lt.u32.f16x2 d, d, $4; and.b32 $0, $1, d; }")
_FLOAT16_ONES = tl.constexpr(_DISTANCE + "sub.sat.f16x2 $0, $4, d; }")
_BFLOAT16_ONES = tl.constexpr(  # whose 1 has the bits of float16's 1.875
    _DISTANCE + "sub.sat.f16x2 d, $4, d; .reg .b32 one; mov.b32 one, 0x3F803F80; "
    "mul.f16x2 $0, d, one; }"
)
_CHOOSE = tl.constexpr("lop3.b32 $0, $1, $2, $3, 0xCA;")
_ADD = tl.constexpr(
    "{ .reg .f32 d; .reg .pred inside; sub.f32 d, $3, $4; abs.f32 d, d; setp.lt.f32 inside, d, $5; "
    "mov.f32 $0, $2; @inside add.f32 $0, $2, $1; }"
)


class Columns(NamedTuple):
    """For each row, the columns first..stop − 1."""

    first: Any
    stop: Any


@triton.jit
def _holds(columns: Columns) -> tl.tensor:
    c = tl.arange(0, columns.first.shape[0])[None, :]
    return (columns.first[:, None] <= c) & (c < columns.stop[:, None])


@triton.jit
def _circles(columns: Columns, dtype: tl.constexpr) -> tl.tuple:
    """The columns' numbers, and each row's centre and radius."""
    c = tl.arange(0, columns.first.shape[0]).to(dtype)[None, :]
    first, stop = columns.first.to(tl.float32)[:, None], columns.stop.to(tl.float32)[:, None]
    return c, ((first + stop - 1) * 0.5).to(dtype), ((stop - first + 1) * 0.5).to(dtype)


@triton.jit
def _in_pairs(ASM: tl.constexpr, x: tl.tensor, columns: Columns) -> tl.tensor:
    """It is marked impure, so that it stays inside loops. Hoisted, masks spill, and ptxas 12.8 has
    given one's registers to another.
    """
    c, centre, radius = _circles(columns, tl.float16)
    return tl.inline_asm_elementwise(ASM, "=r,r,r,r,r", [x, c, centre, radius], x.dtype, False, 2)


@triton.jit
def keep(x: tl.tensor, columns: Columns) -> tl.tensor:
    """x in those columns, and else zeros."""
    if x.dtype == tl.float32 or INTERPRETED:
        x = tl.where(_holds(columns), x, tl.zeros_like(x))
    else:
        x = _in_pairs(_KEEP, x, columns)
    return x


@triton.jit
def choose_rows(first: tl.tensor, x: tl.tensor, y: tl.tensor, like: tl.tensor) -> tl.tensor:
    """Each row from x if it is `first`, else from y. It takes the layout of `like`."""
    if x.dtype == tl.float32 or INTERPRETED:
        x = tl.where(first[:, None], x, y)
    else:
        operands = [tl.where(first, -1, 0).to(tl.int16)[:, None], x, y, like.to(x.dtype)]
        x = tl.inline_asm_elementwise(_CHOOSE, "=r,r,r,r,r", operands, x.dtype, True, 2)
    return x


@triton.jit
def add_kept(total: tl.tensor, x: tl.tensor, columns: Columns) -> tl.tensor:
    """`total + keep(x, columns)` in float32."""
    if INTERPRETED:
        total += tl.where(_holds(columns), x, 0.0)
    else:
        c, centre, radius = _circles(columns, tl.float32)
        operands = [x, total, c, centre, radius]
        total = tl.inline_asm_elementwise(_ADD, "=&f,f,f,f,f,f", operands, tl.float32, True, 1)
    return total


@triton.jit
def ones_in(columns: Columns, like: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """`like` is a product's result, and isn't read. With its layout, this stays in registers."""
    if dtype == tl.float32 or INTERPRETED:
        x = _holds(columns).to(tl.float32).to(dtype)
    elif dtype == tl.float16:
        x = _in_pairs(_FLOAT16_ONES, like.to(dtype), columns)
    else:
        x = _in_pairs(_BFLOAT16_ONES, like.to(dtype), columns)
    return x
