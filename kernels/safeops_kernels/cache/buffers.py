"""A buffer of keys or values. In fp8, each token's vector of each head has a scale of its own."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from safeops_kernels.cache import problem
from safeops_kernels.common.primitives import INTERPRETED, offsets

FP8_MAX = tl.constexpr(problem.FP8_MAX)
SMALLEST_SCALE = tl.constexpr(problem.SMALLEST_SCALE)


class Buffer(NamedTuple):
    """A kernel argument. It is flat, because Triton loses constants in nested tuples."""

    data: Any  # [R, slots, H, D]
    row_stride: int
    slot_stride: int
    head_stride: int
    dim_stride: int
    scales: Any = None  # [R, slots, H], in fp8
    scale_row_stride: Any = None
    scale_slot_stride: Any = None
    scale_head_stride: Any = None


def buffers(store: problem.Store) -> list[Buffer]:
    return [
        Buffer(data, *data.stride(), *(() if scales is None else (scales, *scales.stride())))
        for data, scales in ((store.keys, store.key_scales), (store.values, store.value_scales))
    ]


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
def quantise(x: tl.tensor) -> tl.tuple:
    """Vectors as (fp8, scales). The division is exact, so PyTorch's path stores the same bits."""
    x = x.to(tl.float32)
    scale = tl.maximum(tl.max(tl.abs(x), 1) * (1 / FP8_MAX), SMALLEST_SCALE)
    return _round_to_fp8(tl.div_rn(x, tl.broadcast_to(scale[:, None], x.shape))), scale


@triton.jit
def widen(x: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """fp8 in a wider dtype, which holds it exactly."""
    if INTERPRETED:
        code = x.to(tl.uint8, bitcast=True).to(tl.int32)
        bits = ((code & 0x80) << 24) | ((code & 0x7F) << 20)
        exact = bits.to(tl.float32, bitcast=True) * 2.0**120
        x = tl.where(code & 0x7F == 0x7F, float("nan"), exact)
    return x.to(dtype)
