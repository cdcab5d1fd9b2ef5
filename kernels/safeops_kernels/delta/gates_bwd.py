"""The gradients of log_decay and beta, from the partial sums that `delta_chunk_bwd` leaves.

A *term* is what one token reads of another's write. Beta scales every term that its token writes,
and a token's decay every term that was written before it and is read at or after it. Their
gradients are sums of those terms, so nothing cancels across chunks.

Where keys repeat, a write's terms do cancel within a chunk. But they also add up to e · dv / beta,
so beta's gradient is taken from that, unless beta is small. Not in float16, where a small dv
loses its digits, and which has enough of them for the terms.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from safeops_kernels.common.launch import entry_point
from safeops_kernels.common.primitives import narrow
from safeops_kernels.common.tile_io import stride_names
from safeops_kernels.common.varlen import find_chunk
from safeops_kernels.delta import layout

# A slot's partial sums are [PARTIALS, parts, C]. Each token has the sum of what it reads
PARTIALS = tl.constexpr(7)
READ_BEFORE = tl.constexpr(0)  # of earlier chunks,
READ_WITHIN = tl.constexpr(1)  # and of earlier tokens in its own.
# It also has what is read of its write, without the factors of its beta and its key's norm,
OWN = tl.constexpr(2)  # by itself,
WITHIN = tl.constexpr(3)  # by later tokens in its chunk,
BEYOND = tl.constexpr(4)  # and by later chunks, without its tail.
SPANNING = tl.constexpr(5)  # Its first entries add up to ⟨S, G⟩, of terms that pass the chunk.
ALONG_ERROR = tl.constexpr(6)  # e · dv

SMALL_BETA = tl.constexpr(1 / 16)


class Parts(NamedTuple):
    """How many parts each sum comes in. A kernel can spare its warps adding up theirs."""

    room: int = 1  # for each sum. WITHIN fills it
    others: int = 1
    spanning: int = 1  # entries


@triton.jit
def _load(x: tl.tensor, ROW: tl.constexpr, c: tl.tensor) -> tl.tensor:
    return tl.load(x + ROW * c.shape[0] + c, c >= 0, 0.0)


@triton.jit
def _total(sums: tl.tensor, KIND: tl.constexpr, c: tl.tensor, PARTS: tl.constexpr) -> tl.tensor:
    COUNT: tl.constexpr = PARTS.room if KIND == WITHIN else PARTS.others
    total = 0.0
    for part in tl.static_range(COUNT):
        total += _load(sums, KIND * PARTS.room + part, c)
    return total


@triton.jit
def _written(
    gates: tl.tensor, sums: tl.tensor, c: tl.tensor, PARTS: tl.constexpr, FOLDS: tl.constexpr
) -> tl.tuple:
    """Beta, and the sums of what is read of each write, with all their other factors."""
    g, beta = _load(gates, layout.LOG_LEAD, c), _load(gates, layout.BETA, c).to(tl.float32)
    tail = tl.exp2((layout.load_log_total(gates, 0, c.shape[0]) - g).to(tl.float32))
    norm = _load(gates, layout.K_NORM, c).to(tl.float32) if FOLDS else 1.0
    own, within = _total(sums, OWN, c, PARTS), _total(sums, WITHIN, c, PARTS)
    return beta, own * norm, within * norm, _total(sums, BEYOND, c, PARTS) * norm * tail


# fmt: off
@entry_point
@triton.jit(do_not_specialize=[*layout.CHUNK_SIZES, *stride_names(d_log_decay="bth", d_beta="bth")])
def delta_gates_bwd(
    plan: tl.tensor, T: tl.tensor, N: tl.tensor, H: tl.tensor, chunks: tl.tensor, group: tl.tensor,
    gates: tl.tensor, partials: tl.tensor,
    d_log_decay: tl.tensor,
    d_log_decay_b: tl.tensor, d_log_decay_t: tl.tensor, d_log_decay_h: tl.tensor,
    d_beta: tl.tensor, d_beta_b: tl.tensor, d_beta_t: tl.tensor, d_beta_h: tl.tensor,
    C: tl.constexpr, PARTS: tl.constexpr,
    FOLDS: tl.constexpr,  # false if the sums are of normalised keys already
    FLOAT16: tl.constexpr,
) -> None:
    # fmt: on
    number, h = tl.program_id(0) // H, tl.program_id(0) % H
    sequence, t = find_chunk(plan, T, N, number, C)
    if t >= sequence.length:
        return
    slot, c = h.to(tl.int64) * chunks + number, tl.arange(0, C)
    gates, sums = layout.gate_at(gates, slot, 0, C), partials + slot * (PARTIALS * PARTS.room * C)
    beta, own, within, beyond = _written(gates, sums, c, PARTS, FOLDS)
    read = _total(sums, READ_WITHIN, c, PARTS) - beta * within + _total(sums, READ_BEFORE, c, PARTS)
    earlier = _written(gates, sums, c - 1, PARTS, FOLDS)
    spanning = tl.sum(tl.load(sums + SPANNING * PARTS.room * C + c, c < PARTS.spanning, 0.0))
    spanning *= tl.exp2(layout.load_log_total(gates, 0, C).to(tl.float32))
    spanned = tl.flip(tl.cumsum(tl.flip(read, 0), 0), 0) + tl.cumsum(earlier[0] * earlier[3], 0)
    by_terms = tl.abs(beta) < (float("inf") if FLOAT16 else SMALL_BETA)
    direct = _total(sums, ALONG_ERROR, c, PARTS) / tl.where(by_terms, 1.0, beta)

    b, h, time = sequence.b.to(tl.int64), h.to(tl.int64), (sequence.start + t + c).to(tl.int64)
    d_log_decay += b * d_log_decay_b + time * d_log_decay_t + h * d_log_decay_h
    d_beta += b * d_beta_b + time * d_beta_t + h * d_beta_h
    live = c < sequence.length - t
    tl.store(d_log_decay, narrow(spanned + spanning, d_log_decay.dtype.element_ty), live)
    found = tl.where(by_terms, own + within + beyond, direct)
    tl.store(d_beta, narrow(found, d_beta.dtype.element_ty), live)
