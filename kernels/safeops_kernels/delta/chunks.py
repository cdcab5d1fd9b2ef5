"""Numbers the chunks of all sequences, and finds what has been worked out for each.

Packed sequence n's chunks start at offset // C + n, which leaves each enough, and needs no running
sum. Some numbers then have no tokens.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from safeops_kernels.common.primitives import LOG2_E, given
from safeops_kernels.common.varlen import uncut_bounds
from safeops_kernels.delta import systems
from safeops_kernels.linear.decay import split_decay
from safeops_kernels.linear.tokens import window

GATES = tl.constexpr(systems.GATES)
# For each token of a chunk: the log₂ decay since the chunk's start; that decay, or lead; beta times
# tail, which is the decay from the token to the chunk's end; and beta.
LOG_LEAD, LEAD, WRITE, BETA = map(tl.constexpr, range(4))


class Numbering(NamedTuple):
    """The first arguments of every kernel."""

    plan: Any  # from `segments.cut`, with no cuts
    length: int
    sequences: int
    heads: int
    chunks: int  # of one head, in all sequences
    group: int  # value heads for each head of q and k


NUMBERING_SIZES = ["T", "N", "H", "chunks", "group"]  # for do_not_specialize


class Span(NamedTuple):
    """A sequence's tokens, as `tokens.window` takes them."""

    b: tl.tensor
    start: tl.tensor
    length: tl.tensor
    first_chunk: tl.tensor


@triton.jit
def span_of(plan: tl.tensor, T: tl.tensor, n: tl.tensor, C: tl.constexpr) -> Span:
    b, start, end, first_chunk = n, tl.zeros_like(n), T, n * tl.cdiv(T, C)
    if given(plan):
        start, end = uncut_bounds(plan, n)
        b, first_chunk = tl.zeros_like(n), start // C + n
    return Span(b, start, end - start, first_chunk)


@triton.jit
def find_chunk(
    plan: tl.tensor, T: tl.tensor, N: tl.tensor, number: tl.tensor, C: tl.constexpr
) -> tl.tuple:
    """A chunk's sequence, and its first token within that, which may be past the end."""
    n = number // tl.cdiv(T, C)
    if given(plan):
        n, above = tl.zeros_like(number), N
        while above - n > 1:
            middle = n + (above - n) // 2
            begun = span_of(plan, T, middle, C).first_chunk <= number
            n, above = tl.where(begun, middle, n), tl.where(begun, above, middle)
    span = span_of(plan, T, n, C)
    return span, tl.minimum(number - span.first_chunk, tl.cdiv(T, C)) * C


@triton.jit
def matrix_at(matrices: tl.tensor, slot: tl.tensor, M: tl.constexpr, N: tl.constexpr) -> tl.tensor:
    """Pointers to matrix `slot` of a contiguous [slots, M, N] tensor."""
    return matrices + slot * (M * N) + (tl.arange(0, M)[:, None] * N + tl.arange(0, N)[None, :])


@triton.jit
def gate_at(gates: tl.tensor, slot: tl.tensor, GATE: tl.constexpr, C: tl.constexpr) -> tl.tensor:
    return gates + (slot * GATES + GATE) * C + tl.arange(0, C)


@triton.jit
def load_gate(gates: tl.tensor, slot: tl.tensor, GATE: tl.constexpr, C: tl.constexpr) -> tl.tensor:
    return tl.load(gate_at(gates, slot, GATE, C)).to(tl.float32)


@triton.jit
def decay_from(earlier: tl.tensor, later: tl.tensor, ordered: tl.tensor) -> tl.tensor:
    """Between tokens, given their LOG_LEAD. Pairs out of order would overflow, and get 0."""
    return tl.exp2(tl.where(ordered, (later - earlier).to(tl.float32), float("-inf")))


@triton.jit
def unit_of(beta: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """What a chunk's A M is stored in multiples of. In float16, small betas would underflow it."""
    return tl.maximum(tl.max(tl.abs(beta)), 2.0**-40) if dtype == tl.float16 else 1.0


@triton.jit
def load_log_total(gates: tl.tensor, slot: tl.tensor, C: tl.constexpr) -> tl.tensor:
    return tl.load(gates + (slot * GATES + LOG_LEAD) * C + C - 1)


@triton.jit
def rows_of(
    x: tl.tensor,
    first_slot: tl.tensor,
    slots: tl.tensor,
    ROWS: tl.constexpr,
    TILE: tl.constexpr,
    C: tl.constexpr,
    TMA: tl.constexpr,
) -> tl.core.base_value:
    """A window on some slots of a contiguous [slots, ROWS, C] tensor, for tiles of TILE rows."""
    rows = Span(0, first_slot * ROWS, slots * ROWS, 0)
    return window((x, tl.cast(C, tl.int64), tl.cast(C, tl.int32)), rows, TILE, C, TMA)


@triton.jit
def split_total(gates: tl.tensor, slot: tl.tensor, C: tl.constexpr) -> tl.tuple:
    """A chunk's whole decay, as `split_decay` gives it."""
    return split_decay(load_log_total(gates, slot, C).to(tl.float32) / LOG2_E)
