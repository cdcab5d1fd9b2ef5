"""The running softmax of a tile of queries, over a stretch of one sequence's slots."""

import triton
import triton.language as tl
from triton.language.extra import libdevice

from safeops_kernels.cache.buffers import Buffer, scales_at, vectors_at, widen
from safeops_kernels.cache.layout import Layout, place
from safeops_kernels.common.primitives import INTERPRETED, dot, narrow, offsets


@triton.jit
def unit_for(largest: tl.tensor) -> tl.tensor:
    """The power of two in which this much is from 2¹⁴ to 2¹⁵, near the top of float16's range."""
    exponent = tl.maximum((largest.to(tl.int32, bitcast=True) >> 23) - 14, 1)
    return (exponent << 23).to(tl.float32, bitcast=True)


@triton.jit
def _reciprocal(unit: tl.tensor) -> tl.tensor:
    return ((254 << 23) - unit.to(tl.int32, bitcast=True)).to(tl.float32, bitcast=True)


@triton.jit
def in_float16(q: tl.tensor, scale: tl.tensor) -> tl.tuple:
    """bfloat16 queries in float16, to which fp8 converts far faster, and a scale for each."""
    q = q.to(tl.float32)
    unit = unit_for(tl.max(tl.abs(q), 1))[:, None]
    return (q * _reciprocal(unit)).to(tl.float16), scale * unit


@triton.jit
def _tanh(x: tl.tensor) -> tl.tensor:
    if INTERPRETED:  # which has no libdevice
        shrunk = tl.exp(-2 * tl.abs(x).to(tl.float64))
        y = ((1 - shrunk) / (1 + shrunk)).to(tl.float32) * tl.where(x < 0, -1, 1)
    else:
        y = libdevice.tanh(x)
    return y


@triton.jit
def _tile(
    buffer: Buffer, layout: Layout, at: tl.tuple, first: tl.tensor, d: tl.tensor
) -> tl.tensor:
    """Pointers to one head's vectors at these rows and slots."""
    row, slot, h = at
    if layout.table is None and layout.held is None:
        # The slots are first, first + 1, ..., so only one number differs from tile to tile.
        start = buffer.data + (row * buffer.row_stride + h * buffer.head_stride)
        n = tl.arange(0, slot.shape[0])
        tile = start + offsets(n, buffer.slot_stride, d, buffer.dim_stride)
        tile += tl.cast(first, tl.int64) * buffer.slot_stride
    else:
        tile = vectors_at(buffer, row, slot, h, d)
    return tile


@triton.jit
def accumulate(
    softmax: tl.tuple,  # running (o, peak, maximum, total) of each row, with scores in base 2
    queries: tl.tuple,  # q, its positions, the scale and the cap
    slots: tl.tuple,  # keys, values, their layout, the sequence's home and the head
    begin: tl.tensor,
    end: tl.tensor,
    D: tl.constexpr,
    PAGE: tl.constexpr,
    BLOCK_N: tl.constexpr,
    MASKED: tl.constexpr,
) -> tl.tuple:
    """Take in positions begin..end − 1. Unless MASKED, they are whole tiles that every row sees.

    In fp8, a weight times its value's scale may be of any size, yet must fit in float16. So `peak`
    follows the largest such product, and o is counted in `unit_for(peak)`.
    """
    o, peak, maximum, total = softmax
    q, p, scale, cap = queries
    keys, values, layout, home, h = slots
    d = tl.arange(0, q.shape[1])
    in_head = (d < D)[None, :]
    # Counted from 0: with `begin` as its bound, Triton 3.9 neither vectorises nor prefetches here.
    for step in range(tl.cdiv(end - begin, BLOCK_N)):
        first = begin + step * BLOCK_N
        if layout.table is not None and layout.window is None:
            # It is aligned already. Knowing so, the compiler finds slots in pages only once.
            first &= -BLOCK_N
        n = first + tl.arange(0, BLOCK_N)
        row, slot = place(layout, home, n, n < end, PAGE)
        # Mask the loads too: a zero weight doesn't cancel a NaN in an unused slot.
        live = (n < end)[:, None] & in_head if MASKED else in_head
        k = tl.load(_tile(keys, layout, (row, slot, h), first, d), live, 0.0)
        v = tl.load(_tile(values, layout, (row, slot, h), first, d), live, 0.0)
        if keys.scales is None:
            scores = dot(q, tl.trans(k)) * scale
        else:
            key_scales = tl.load(scales_at(keys, row, slot, h), n < end, 0.0)
            value_scales = tl.load(scales_at(values, row, slot, h), n < end, 0.0)
            scores = dot(q, tl.trans(widen(k, q.dtype))) * (key_scales[None, :] * scale)
        if cap is not None:
            scores = cap * _tanh(scores)
        if MASKED:
            seen = n[None, :] <= p[:, None]
            if layout.window is not None:
                seen &= n[None, :] > (p - layout.window)[:, None]
            scores = tl.where(seen, scores, float("-inf"))
        new_maximum = tl.maximum(maximum, tl.max(scores, 1))
        weights = tl.exp2(scores - new_maximum[:, None])
        shrink = tl.exp2(maximum - new_maximum)
        if values.scales is None:
            o = dot(narrow(weights, v.dtype), v, o * shrink[:, None])
        else:
            scaled, old_unit = weights * value_scales[None, :], unit_for(peak) * shrink
            peak = tl.maximum(peak * shrink, tl.max(scaled, 1))
            per_unit = _reciprocal(unit_for(peak))
            o *= (old_unit * per_unit)[:, None]
            o = dot((scaled * per_unit[:, None]).to(q.dtype), widen(v, q.dtype), o)
        total = total * shrink + tl.sum(weights, 1)
        maximum = new_maximum
    return o, peak, maximum, total
