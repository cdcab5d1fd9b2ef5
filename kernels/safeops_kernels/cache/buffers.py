"""A buffer of keys or values: addressing it, and converting to and from fp8."""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from safeops_kernels.cache import formats
from safeops_kernels.common.primitives import INTERPRETED, offsets

FP8_MAX = tl.constexpr(formats.FP8_MAX)
SMALLEST_SCALE = tl.constexpr(formats.SMALLEST_SCALE)


class Buffer(NamedTuple):
    """A kernel argument. It is flat, because Triton loses constants in nested tuples."""

    data: Any  # [rows or pages, slots, H, D], or None for a latent cache's values
    row_stride: int
    slot_stride: int
    head_stride: int
    dim_stride: int
    scales: Any = None  # [rows or pages, slots, H], in fp8
    scale_row_stride: Any = None
    scale_slot_stride: Any = None
    scale_head_stride: Any = None


def as_buffer(data: Tensor | None, scales: Tensor | None) -> Buffer:
    if data is None:
        return Buffer(None, 0, 0, 0, 0)
    row, slot, head, dim = data.stride()
    if scales is None:
        return Buffer(data, row, slot, head, dim)
    return Buffer(data, row, slot, head, dim, scales, *scales.stride())


@triton.jit
def vectors_at(
    buffer: Buffer, row: tl.tensor, slot: tl.tensor, h: tl.tensor, d: tl.tensor
) -> tl.tensor:
    starts = slot * buffer.slot_stride + h * buffer.head_stride
    in_row = buffer.data + offsets(starts, 1, d, buffer.dim_stride)
    return in_row + (tl.broadcast_to(row, slot.shape) * buffer.row_stride)[:, None]


@triton.jit
def scales_at(buffer: Buffer, row: tl.tensor, slot: tl.tensor, h: tl.tensor) -> tl.tensor:
    start = buffer.scales + row * buffer.scale_row_stride + h * buffer.scale_head_stride
    return start + slot * buffer.scale_slot_stride


@triton.jit
def _round_to_fp8(x: tl.tensor) -> tl.tensor:
    # For sm_89, Triton 3.6 first truncates to float16. Keep a trace of the bits that it drops.
    bits = x.to(tl.int32, bitcast=True)
    bits = (bits >> 13 | (bits & 0x1FFF != 0).to(tl.int32)) << 13
    x = bits.to(tl.float32, bitcast=True)
    if INTERPRETED:
        # The interpreter's conversion drops carries, subnormals and NaN, so build the bits here.
        size = tl.abs(x)
        bits = size.to(tl.int32, bitcast=True)
        normal = ((bits + 0x7FFFF + (bits >> 20 & 1)) >> 20) - (120 << 3)
        subnormal = (size + 16384.0).to(tl.int32, bitcast=True) & 15
        code = tl.where(x == x, tl.where(size < 0.015625, subnormal, normal), 0x7F)
        code |= x.to(tl.int32, bitcast=True) >> 24 & 0x80
        y = code.to(tl.uint8).to(tl.float8e4nv, bitcast=True)
    else:
        y = x.to(tl.float8e4nv)
    return y


@triton.jit
def _quantise(x: tl.tensor) -> tl.tuple:
    """Vectors as (fp8, scales). The division is exact, so PyTorch's path stores the same bits."""
    x = x.to(tl.float32)
    scale = tl.maximum(largest_entry(x) * (1 / FP8_MAX), SMALLEST_SCALE)
    return _round_to_fp8(tl.div_rn(x, tl.broadcast_to(scale[:, None], x.shape))), scale


# fmt: off
@triton.jit
def store_vectors(
    buffer: Buffer, x: tl.tensor, row: tl.tensor, slot: tl.tensor, h: tl.tensor,
    live: tl.tensor, mask: tl.tensor,  # of the vectors, and of their entries
) -> None:
    # fmt: on
    if buffer.scales is not None:
        x, scale = _quantise(x)
        tl.store(scales_at(buffer, row, slot, h), scale, live)
    tl.store(vectors_at(buffer, row, slot, h, tl.arange(0, x.shape[1])), x, mask)


@triton.jit
def widen(x: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """fp8 in a wider dtype, which holds it exactly. Anything else has that dtype already."""
    if INTERPRETED and x.dtype != dtype:
        code = x.to(tl.uint8, bitcast=True).to(tl.int32)
        bits = ((code & 0x80) << 24) | ((code & 0x7F) << 20)
        exact = bits.to(tl.float32, bitcast=True) * 2.0**120
        x = tl.where(code & 0x7F == 0x7F, float("nan"), exact)
    return x.to(dtype)


@triton.jit
def widen_once(x: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """For a tile that two small matrix products use.

    Triton would convert it for each, reading it byte by byte, and not prefetch it. It moves
    nothing across this impure copy, which ptxas then drops. Blackwell's large products
    can't be pipelined around it.
    """
    x = widen(x, dtype)
    if not INTERPRETED and dtype == tl.float16:
        x = tl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [x], x.dtype, False, pack=2)
    return x


@triton.jit
def unit_for(largest: tl.tensor) -> tl.tensor:
    """The power of two in which `largest` is from 2¹⁴ to 2¹⁵, near the top of float16's range."""
    exponent = tl.maximum((largest.to(tl.int32, bitcast=True) >> 23) - 14, 1)
    return (exponent << 23).to(tl.float32, bitcast=True)


@triton.jit
def reciprocal(unit: tl.tensor) -> tl.tensor:
    """Of a power of two."""
    return ((254 << 23) - unit.to(tl.int32, bitcast=True)).to(tl.float32, bitcast=True)


@triton.jit
def largest_entry(x: tl.tensor) -> tl.tensor:
    return tl.max(tl.abs(x.to(tl.float32)), 1)


@triton.jit
def in_float16(x: tl.tensor, unit: tl.tensor) -> tl.tensor:
    return (x.to(tl.float32) * reciprocal(unit)).to(tl.float16)
