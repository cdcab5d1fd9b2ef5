"""Splits the decay between any two tokens of a chunk into a factor for each, without overflow.

Halve the chunk, then each half, and so on. At exactly one *level*, tokens j < i are in the two
halves of one block. Their decay is then that from j to the block's middle, times that from the
middle to i, and neither is above 1:

    level 2     a a a a | b b b b
    level 1     a a | b b . a a | b b           Each b reads the a's of its block.
    level 0     a | b . a | b . a | b . a | b

So each level has one factor for each token, and its scores are one masked matrix product. A factor
is the exponential of the sum of the gates in the token's *span*, which is a matrix product too, and
the gates' gradient is that product transposed. That is exact for any gates, with no floor.

Two tokens in the same half can also go by way of the middle, if one takes its factor's inverse. So
where a level's factors are known to be within 2^±64, which bfloat16 holds with ease, that level
serves all pairs in its blocks, and those below it are *merged* into it. With a model's usual gates,
it is the top level or the next.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from safeops_kernels.common.primitives import dot, narrow
from safeops_kernels.delta.channel.masks import Columns, ones_in

MOST_MERGED = tl.constexpr(64.0)  # log₂ of a factor. It leaves q and k half of the exponents.


class Gates(NamedTuple):
    """A tile of log₂ decays."""

    pieces: Any  # float16 tiles that add up to it, the largest first
    like: Any  # for `ones_in`


class Spans(NamedTuple):
    gates: Columns  # in each token's span
    tokens: Columns  # whose spans hold each gate


class Level(NamedTuple):
    """Each field is by token."""

    spans: Spans
    reads: Any  # it is in its block's second half
    others: Columns  # the other half
    earlier: Columns  # in its block, like later
    later: Columns


@triton.jit
def split_gates(g: tl.tensor, like: tl.tensor, dtype: tl.constexpr) -> Gates:
    """As exactly as inputs of this dtype need."""
    high = g.to(tl.float16)
    g -= high.to(tl.float32)
    low = g.to(tl.float16)
    rest = (g - low.to(tl.float32)).to(tl.float16)
    return Gates((high, low, rest) if dtype == tl.float32 else (high, low), like)


@triton.jit
def roughly(gates: Gates) -> Gates:
    """One piece less, which errs only in factors far below 1: beside a token's own, those are lost.

    The lead and the gates' gradient have no such term beside them.
    """
    return Gates(gates.pieces[: len(gates.pieces) - 1], gates.like)


@triton.jit
def sum_over(spans: Spans, gates: Gates) -> tl.tensor:
    """log₂ of each token's factor."""
    ones, total = ones_in(spans.gates, gates.like, tl.float16), None
    for n in tl.static_range(len(gates.pieces) - 1, -1, -1):
        total = dot(ones, gates.pieces[n], total)
    return total


# fmt: off
@triton.jit
def spread(
    terms: tl.tensor, spans: Spans, gates: Gates, d_g: tl.tensor, CANCEL: tl.constexpr = False
) -> tl.tensor:
    # fmt: on
    """Add each token's terms to the gradient of every gate in its span."""
    dtype: tl.constexpr = gates.like.dtype
    ones, high = ones_in(spans.tokens, gates.like, dtype), narrow(terms, dtype)
    if CANCEL:
        d_g = dot(ones, narrow(terms - high.to(tl.float32), dtype), d_g)
    return dot(ones, high, d_g)


@triton.jit
def find_lead(C: tl.constexpr) -> Spans:
    """For the decay from the chunk's start."""
    c = tl.arange(0, C)
    return Spans(Columns(0 * c, c + 1), Columns(c, 0 * c + C))


@triton.jit
def find_tail(C: tl.constexpr) -> Spans:
    """For the decay to its end."""
    c = tl.arange(0, C)
    return Spans(Columns(c + 1, 0 * c + C), Columns(0 * c, c))


@triton.jit
def find_level(n: tl.tensor, C: tl.constexpr) -> Level:
    c, size = tl.arange(0, C), 1 << n
    reads, half, block = c & size != 0, c & -size, c & (-2 * size)
    middle, end = block + size, block + 2 * size
    gates = Columns(tl.minimum(middle, c + 1), tl.maximum(middle, c + 1))
    tokens = Columns(tl.where(reads, c, block), tl.where(reads, end, c))
    others = Columns(half ^ size, (half ^ size) + size)
    return Level(Spans(gates, tokens), reads, others, Columns(block, c), Columns(c + 1, end))


@triton.jit
def count_merged(gates: Gates, LEVELS: tl.constexpr) -> tl.tensor:
    """How many of the lowest levels can be merged into the last of them."""
    # The rows are numbered as in a heap. Each sums one block of 2ⁿ gates, a half at level n.
    row = tl.maximum(tl.arange(0, 1 << LEVELS), 1)
    n = LEVELS + 127 - (row.to(tl.float32).to(tl.int32, bitcast=True) >> 23)
    blocks = Columns((row << n) - (1 << LEVELS), (row + 1 << n) - (1 << LEVELS))
    sums = dot(ones_in(blocks, gates.like, tl.float16), gates.pieces[0])
    count = tl.min(tl.where(tl.max(tl.abs(sums), 1) > MOST_MERGED, n, LEVELS))
    return tl.where(count > 1, count, 0)  # Level 0 has no row.


@triton.jit
def merged_factors(level: Level, gates: Gates) -> tl.tuple:
    """Each token's factor as a reader, and as a writer."""
    g = sum_over(level.spans, gates) * tl.where(level.reads, 1.0, -1.0)[:, None]
    return tl.exp2(g), tl.exp2(-g)
