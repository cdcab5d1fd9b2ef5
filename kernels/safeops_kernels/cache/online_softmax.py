"""The loop of `kv_attention`: one tile of queries takes in a span of keys, a block at a time.

A tile's sides are powers of two. So that a key of 192 or 576 isn't padded to the next one, it is
taken in two parts: 128 or 512 entries, and the rest. In a latent cache the first part serves as
the value too, and is loaded once.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from triton.language.extra import libdevice

from safeops_kernels.cache.buffers import (
    Buffer,
    reciprocal,
    scales_at,
    unit_for,
    vectors_at,
    widen,
    widen_once,
)
from safeops_kernels.cache.paging import IndexArgs, Sequence, Sizes, slot_of
from safeops_kernels.common.primitives import INTERPRETED, dot, narrow, offsets

LARGE_TILE = tl.constexpr(64)  # From so many rows on, a tile is bound by arithmetic.


class Softmax(NamedTuple):
    """The online softmax's running values, for each row of a tile."""

    o: Any
    # In fp8, a weight times its value's scale may be of any size, yet must fit in float16. So this
    # follows the largest such product, and o is counted in `unit_for(peak)`.
    peak: Any
    maximum: Any
    total: Any


class Tile(NamedTuple):
    """A tile of queries, and what it attends to."""

    q: Any
    q_rest: Any  # its entries past the first part, or None
    positions: Any
    scale: Any
    cap: Any
    k_cache: Buffer
    v_cache: Buffer
    head: Any
    sizes: Sizes
    seq: Sequence
    shared: Any  # (from, to): the positions that every row sees
    k_view: Any  # a TMA descriptor of the live keys, like the next two, or None
    rest_view: Any
    v_view: Any


@triton.jit
def _tanh(x: tl.tensor) -> tl.tensor:
    if INTERPRETED:  # which has no libdevice
        shrunk = tl.exp(-2 * tl.abs(x).to(tl.float64))
        y = ((1 - shrunk) / (1 + shrunk)).to(tl.float32) * tl.where(x < 0, -1, 1)
    else:
        y = libdevice.tanh(x)
    return y


# fmt: off
@triton.jit
def _load(
    buffer: Buffer, tile: Tile, index: IndexArgs, slots: tl.tuple, d: tl.tensor, SIZE: tl.constexpr
) -> tl.tensor:
    # fmt: on
    """Entries d of one head's keys or values, at slots that hold the positions from `first` on."""
    page, slot, first, live = slots
    if index.table is None and index.held is None:
        # The slots are consecutive, so only one number differs from step to step.
        start = buffer.data + (page * buffer.row_stride + tile.head * buffer.head_stride)
        n = tl.arange(0, slot.shape[0])
        pointers = start + offsets(n, buffer.slot_stride, d, buffer.dim_stride)
        pointers += tl.cast(first, tl.int64) * buffer.slot_stride
    else:
        pointers = vectors_at(buffer, page, slot, tile.head, d)
    # Mask the loads too: a zero weight doesn't cancel a NaN in an unused slot.
    return tl.load(pointers, live[:, None] & (d < SIZE)[None, :], 0.0)


# fmt: off
@triton.jit
def describe(
    buffer: Buffer, row: tl.tensor, head: tl.tensor, end: tl.tensor,
    D: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_D: tl.constexpr,
) -> tl.tensor_descriptor:
    # fmt: on
    """One head of a row, for TMA to copy. It gives zeros from slot `end` on."""
    start = buffer.data + (row * buffer.row_stride + head * buffer.head_stride)
    shape = [tl.maximum(end, 1), D]
    return tl.make_tensor_descriptor(start, shape, [buffer.slot_stride, 1], [BLOCK_N, BLOCK_D])


# fmt: off
@triton.jit
def accumulate(
    tile: Tile, index: IndexArgs, softmax: Softmax, begin: tl.tensor, end: tl.tensor,
    D: tl.constexpr, V: tl.constexpr, BLOCK_N: tl.constexpr,
) -> Softmax:
    # fmt: on
    """Take in positions begin..end − 1."""
    o, peak, maximum, total = softmax.o, softmax.peak, softmax.maximum, softmax.total
    q, d, e = tile.q, tl.arange(0, tile.q.shape[1]), tl.arange(0, o.shape[1])
    LATENT: tl.constexpr = tile.v_cache.data is None
    # Counted from 0: with `begin` as its bound, Triton 3.9 neither vectorises nor prefetches here.
    for step in range(tl.cdiv(end - begin, BLOCK_N)):
        first = begin + step * BLOCK_N
        if index.table is not None and index.window is None:
            # It is aligned already. Knowing so, the compiler finds slots in pages only once.
            first &= -BLOCK_N
        n = first + tl.arange(0, BLOCK_N)
        if tile.k_view is not None:
            k = tile.k_view.load([first, 0])
            v = k if LATENT else tile.v_view.load([first, 0])
            if tile.q_rest is not None:
                k_rest = tile.rest_view.load([first, q.shape[1]])
        else:
            page, slot = slot_of(index, tile.sizes, tile.seq, n, n < end)
            slots = page, slot, first, n < end
            k = _load(tile.k_cache, tile, index, slots, d, D)
            if LATENT and tile.k_cache.scales is not None and q.shape[0] < LARGE_TILE:
                k = widen_once(k, q.dtype)
            v = k if LATENT else _load(tile.v_cache, tile, index, slots, e, V)
            if tile.q_rest is not None:
                rest = q.shape[1] + tl.arange(0, tile.q_rest.shape[1])
                k_rest = _load(tile.k_cache, tile, index, slots, rest, D)
        if tile.k_cache.scales is not None:
            key_scales = tl.load(scales_at(tile.k_cache, page, slot, tile.head), n < end, 0.0)
            value_scales = key_scales
            if not LATENT:
                value_scales = tl.load(scales_at(tile.v_cache, page, slot, tile.head), n < end, 0.0)
        scores = dot(q, tl.trans(widen(k, q.dtype)))
        if tile.q_rest is not None:
            scores = dot(tile.q_rest, tl.trans(widen(k_rest, q.dtype)), scores)
        scores *= tile.scale if tile.k_cache.scales is None else key_scales[None, :] * tile.scale
        if tile.cap is not None:
            scores = tile.cap * _tanh(scores)
        if q.shape[0] < LARGE_TILE or (first < tile.shared[0]) | (first + BLOCK_N > tile.shared[1]):
            seen = n[None, :] <= tile.positions[:, None]
            if index.window is not None:
                seen &= n[None, :] > (tile.positions - index.window)[:, None]
            scores = tl.where(seen, scores, float("-inf"))
        # The branch above also keeps the scale out of this subtraction. In a fused multiply-add,
        # the largest score would differ from its rounded self, which overflows for scores of 2³¹.
        new_maximum = tl.maximum(maximum, tl.max(scores, 1))
        weights = tl.exp2(scores - new_maximum[:, None])
        shrink = tl.exp2(maximum - new_maximum)
        if tile.k_cache.scales is None:
            o = dot(narrow(weights, v.dtype), v, o * shrink[:, None])
        else:
            scaled, old_unit = weights * value_scales[None, :], unit_for(peak) * shrink
            peak = tl.maximum(peak * shrink, tl.max(scaled, 1))
            per_unit = reciprocal(unit_for(peak))
            o *= (old_unit * per_unit)[:, None]
            o = dot((scaled * per_unit[:, None]).to(q.dtype), widen(v, q.dtype), o)
        total = total * shrink + tl.sum(weights, 1)
        maximum = new_maximum
    return Softmax(o, peak, maximum, total)
