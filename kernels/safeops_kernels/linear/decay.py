"""How the decay gate enters a chunk. The scans hand a `Decay` to these functions, or None.

`linear_decay_cumsum` first takes the running sums g that `common.gate` describes.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from safeops_kernels.args import LinearInputs
from safeops_kernels.common import varlen
from safeops_kernels.common.gate import cumsum_dtype, decay_between, split_decay, to_log2
from safeops_kernels.common.launch import entry_point
from safeops_kernels.common.primitives import LOG2_E, dot, times
from safeops_kernels.common.tile_io import stride_names, strided
from safeops_kernels.common.varlen import BLOCK, SEGMENT_SIZES, Segments, Span


class Decay(NamedTuple):
    """A chunk's decays, in a scan's own direction, so that the same step serves both."""

    g: tl.tensor  # [C]: the sums, negated when going backward
    read: tl.tensor  # [C]: from the incoming state to each token
    write: tl.tensor  # [C]: log₂, from each token to the outgoing state
    total: tl.tensor  # log₂, over the whole chunk
    largest_write: tl.tensor


@triton.jit
def load_decay(
    sums: tl.tensor, span: Span, t: tl.tensor, reverse: tl.tensor, C: tl.constexpr
) -> Decay:
    """For a span's chunk at t. Whole blocks need no masks, which would cost a tenth of a step."""
    sums += span.padded_offset + t
    g, first, total = tl.load(sums + tl.arange(0, C)), tl.load(sums), tl.load(sums + C - 1)
    if C < BLOCK:
        before = tl.load(sums - 1, t % BLOCK != 0, 0.0)
        g, first, total = g - before, first - before, total - before
    g *= tl.where(reverse, -1.0, 1.0)
    read = tl.exp2((g + tl.where(reverse, total, 0.0)).to(tl.float32))
    write = (tl.where(reverse, 0.0, total) - g).to(tl.float32)
    largest_write = tl.where(reverse, first, 0.0).to(tl.float32)
    return Decay(g, read, write, total.to(tl.float32), largest_write)


@triton.jit
def mask_scores(A: tl.tensor, decay: Decay | None, visible: tl.tensor) -> tl.tensor:
    """Q Kᵀ under the causal mask, with each term decayed from its key to its query."""
    if decay is None:
        A = tl.where(visible, A, 0.0)
    else:
        A *= decay_between(later=decay.g[:, None], earlier=decay.g[None, :], ordered=visible)
    return A


@triton.jit
def decay_from_start(o: tl.tensor, decay: Decay | None) -> tl.tensor:
    """Q S, with S decayed from the chunk's start to each token."""
    if decay is not None:
        o *= decay.read[:, None]
    return o


@triton.jit
def decay_to_end(v: tl.tensor, decay: Decay | None) -> tl.tensor:
    """v decayed to the chunk's end, for `update_state`."""
    if decay is not None:
        # Going backward all the factors can be tiny, so in float16 their common part is left out.
        exponents = decay.write - (decay.largest_write if v.dtype == tl.float16 else 0.0)
        v = times(v, tl.exp2(exponents)[:, None])
    return v


@triton.jit
def update_state(S: tl.tensor, kT: tl.tensor, v: tl.tensor, decay: Decay | None) -> tl.tensor:
    """S decayed to the chunk's end, plus Kᵀ V."""
    if decay is None:
        S = dot(kT, v, S)
    elif v.dtype == tl.float32:
        kept, lost = split_decay(decay.total / LOG2_E)
        S = S * kept + dot(kT, v, S * lost)
    elif v.dtype == tl.float16:
        S *= tl.exp2(decay.total - decay.largest_write)
        S = dot(kT, v, S) * tl.exp2(decay.largest_write)
    else:
        S = dot(kT, v, S * tl.exp2(decay.total))
    return S


@triton.jit
def as_written(v: tl.tensor, decay: Decay) -> tl.tensor:
    """In float32, exactly what `decay_to_end` and `update_state` put in the state for v."""
    written = decay_to_end(v, decay).to(tl.float32)
    if v.dtype == tl.float16:
        # Small factors underflow there. Their rounding is negligible, but their terms may not be.
        exact = v.to(tl.float32) * tl.exp2(decay.write)[:, None]
        small = (decay.write - decay.largest_write < -10)[:, None]
        written = tl.where(small, exact, written * tl.exp2(decay.largest_write))
    return written


@entry_point
@triton.jit(do_not_specialize=SEGMENT_SIZES + stride_names(log_decay="bth"))
def linear_decay_cumsum(
    plan: tl.tensor,
    T: tl.tensor,
    L: tl.tensor,
    H: tl.tensor,
    log_decay: tl.tensor,
    log_decay_b: tl.int64,
    log_decay_t: tl.int64,
    log_decay_h: tl.int64,
    sums: tl.tensor,
    ROWS: tl.constexpr,
) -> None:
    segment = varlen.find_segment(plan, T, L, H, tl.program_id(0))
    log_decay += segment.b.to(tl.int64) * log_decay_b + segment.h.to(tl.int64) * log_decay_h
    tile = tl.arange(0, ROWS)[:, None] * BLOCK + tl.arange(0, BLOCK)[None, :]
    for sequence in range(segment.first, segment.last + 1):
        span = varlen.span_of(segment, sequence)
        for start in range(0, span.length, ROWS * BLOCK):
            t = start + tile
            inside = t < span.length
            x = tl.load(log_decay + (span.start + t).to(tl.int64) * log_decay_t, inside, 0.0)
            x = to_log2(x.to(sums.dtype.element_ty))
            at = sums + span.padded_offset + t
            tl.store(at, tl.cumsum(x, 1), t // BLOCK * BLOCK < span.length)


def cumsum(inputs: LinearInputs, segments: Segments) -> Tensor | None:
    """g, in blocks, for `load_decay`."""
    if (log_decay := inputs.log_decay) is None:
        return None
    shape = segments.batch, segments.heads, segments.blocks, BLOCK.value
    sums = log_decay.new_empty(shape, dtype=cumsum_dtype(inputs.v.dtype))
    linear_decay_cumsum[(segments.tasks,)](
        **segments.arguments,
        **strided("bth", log_decay=log_decay),
        sums=sums,
        ROWS=64,
        num_warps=8,
    )
    return sums
