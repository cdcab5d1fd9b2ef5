"""Which chunks a program of the delta rule scans, when time is split.

Each sequence is cut evenly into *segments* of about L tokens, so one that is shorter than 1.5 L
stays whole. Its segments run at once, each from the state at its boundary. To find those states,
state passing cuts each segment into R *parts*.

    chunks      |.|.|.|.|.|.|.|.|.|.|.|.|.|.|.|.|
    parts       |-----|-----|-----|-----|-----|-|
    segments    |-----------0-----------1-------|       with its boundaries' numbers

A packed sequence's boundaries are numbered from its offset // L. The host never reads the offsets.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from safeops_kernels.common.primitives import given
from safeops_kernels.common.varlen import Sequence, find_number, find_owner, find_sequence


class Cut(NamedTuple):
    """A sequence, and one of its segments or boundaries."""

    n: tl.tensor
    sequence: Sequence
    index: tl.tensor  # of that segment or boundary. It may be past the last
    segments: tl.tensor
    part_chunks: tl.tensor
    first_boundary: tl.tensor


@triton.jit
def _cut(
    plan: tl.tensor,
    T: tl.tensor,
    L: tl.tensor,
    R: tl.tensor,
    n: tl.tensor,
    index: tl.tensor,
    C: tl.constexpr,
) -> Cut:
    sequence = find_sequence(plan, T, n, C)
    chunks = tl.maximum(tl.cdiv(sequence.length, C), 1)
    part_chunks = tl.cdiv(chunks, tl.maximum((sequence.length + L // 2) // L, 1) * R)
    first_boundary = sequence.b * (tl.cdiv(T, L) - 1) + sequence.start // L
    return Cut(n, sequence, index, tl.cdiv(chunks, part_chunks * R), part_chunks, first_boundary)


@triton.jit
def find_segment(
    plan: tl.tensor,
    T: tl.tensor,
    N: tl.tensor,
    L: tl.tensor,
    R: tl.tensor,
    number: tl.tensor,
    C: tl.constexpr,
) -> Cut:
    """One of `count_segments`."""
    n, index = number, tl.zeros_like(number)
    if L < T:
        n, index = find_number(plan, T, N, number, L)
    return _cut(plan, T, L, R, n, index, C)  # type: ignore[no-any-return]


@triton.jit
def find_boundary(
    plan: tl.tensor,
    T: tl.tensor,
    N: tl.tensor,
    L: tl.tensor,
    R: tl.tensor,
    number: tl.tensor,
    C: tl.constexpr,
) -> Cut:
    """One of `count_boundaries`."""
    n = number // (tl.cdiv(T, L) - 1)
    if given(plan):
        n = find_owner(plan, T, N, (number + 1) * L - 1)
    first = _cut(plan, T, L, R, n, number, C).first_boundary
    return _cut(plan, T, L, R, n, number - first, C)  # type: ignore[no-any-return]


@triton.jit
def some_chunks(x: Sequence, first: tl.tensor, count: tl.tensor, C: tl.constexpr) -> Sequence:
    """Chunks first..first + count − 1 of x, as far as it has them."""
    length = tl.minimum(tl.maximum(x.length - first * C, 0), count * C)
    return Sequence(x.b, x.start + first * C, length, x.first_chunk + first)


@triton.jit
def segment_of(cut: Cut, index: tl.tensor, R: tl.tensor, C: tl.constexpr) -> Sequence:
    count = R * cut.part_chunks
    return some_chunks(cut.sequence, index * count, count, C)  # type: ignore[no-any-return]


def count_segments(rows: int, length: int, packed: int, segment_length: int) -> int:
    if segment_length >= length:
        return packed or rows
    return length // segment_length + packed if packed else rows * -(-length // segment_length)


def count_boundaries(rows: int, length: int, packed: int, segment_length: int) -> int:
    return length // segment_length if packed else rows * ((length - 1) // segment_length)
