"""Splits the decay between any two tokens of a chunk into two factors, neither above 1.

Halve the chunk, then each half, and so on. At exactly one *level*, tokens j < i are in the two
halves of one block. Their decay is then that from j to the block's middle, times that from the
middle to i:

    level 2     a a a a | b b b b
    level 1     a a | b b . a a | b b           Each b reads the a's of its block.
    level 0     a | b . a | b . a | b . a | b

So each level has one factor for each token, and its scores are one masked matrix product. A factor
is the exponential of the sum of the gates in the token's *span*, which is a matrix product too, and
the gates' gradient is that product transposed. Nothing is divided or subtracted. So unlike a split
as exp(g_i) · exp(−g_j), this needs no floor under the gates, and takes the same time for any.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from safeops_kernels.common.primitives import INTERPRETED, dot, narrow, times
from safeops_kernels.delta.channel.masks import Columns, ones_in


@triton.jit
def decayed_left(level: tl.tuple, q: tl.tensor, k: tl.tensor, decay: tl.tensor) -> tl.tensor:
    """A level's left operand: q for the tokens that read, and k for the others."""
    reads = level.reads[:, None]
    if q.dtype == tl.float32 or INTERPRETED:
        x = times(tl.where(reads, q, k), decay)
    else:
        x = tl.inline_asm_elementwise(
            "lop3.b32 $0, $1, $2, $3, 0xCA;",
            "=r,r,r,r,r",
            [tl.where(reads, -1, 0).to(tl.int16), q, k, decay.to(q.dtype)],
            q.dtype,
            is_pure=True,
            pack=2,
        ) * decay.to(q.dtype)
    return x


@triton.jit
def in_pieces(g: tl.tensor, dtype: tl.constexpr) -> tl.tuple:
    """Gates as float16 terms that add up to them, as exactly as inputs of this dtype need."""
    high = g.to(tl.float16)
    g -= high.to(tl.float32)
    low = g.to(tl.float16)
    return (
        (high, low, (g - low.to(tl.float32)).to(tl.float16)) if dtype == tl.float32 else (high, low)
    )


@triton.jit
def decay_over(spans: Columns, pieces: tl.tuple, like: tl.tensor) -> tl.tensor:
    """Each token's factor."""
    ones, total = ones_in(spans, like, tl.float16), None
    for n in tl.static_range(len(pieces) - 1, -1, -1):
        total = dot(ones, pieces[n], total)
    return tl.exp2(total)


@triton.jit
def spread(terms: tl.tensor, holders: Columns, d_g: tl.tensor, like: tl.tensor) -> tl.tensor:
    """Add the terms of each token's factor to the gradient of every gate in its span."""
    return dot(ones_in(holders, like, like.dtype), narrow(terms, like.dtype), d_g)


class Level(NamedTuple):
    """Each field is by token."""

    reads: Any  # it is in its block's second half
    others: Columns  # the other half
    spans: Columns
    holders: Columns  # the tokens whose spans hold its gate


@triton.jit
def find_level(size: tl.tensor, C: tl.constexpr) -> Level:
    """The one whose halves have this size."""
    c = tl.arange(0, C)
    reads, half = c & size != 0, c & -size
    middle = half | size
    spans = Columns(tl.minimum(middle, c + 1), tl.maximum(middle, c + 1))
    holders = Columns(tl.where(reads, c, half), tl.where(reads, half + size, c))
    return Level(reads, Columns(half ^ size, (half ^ size) + size), spans, holders)


@triton.jit
def find_lead(C: tl.constexpr) -> tl.tuple:
    """The spans and holders of the decay from the chunk's start."""
    c = tl.arange(0, C)
    return Columns(0 * c, c + 1), Columns(c, 0 * c + C)


@triton.jit
def find_tail(C: tl.constexpr) -> tl.tuple:
    """Those of the decay to its end."""
    c = tl.arange(0, C)
    return Columns(c + 1, 0 * c + C), Columns(0 * c, c)
