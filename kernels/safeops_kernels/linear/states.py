"""Finds, loads and stores states. In memory each is a contiguous float32 [K, V + NORMALIZE]."""

import triton
import triton.language as tl

from safeops_kernels.common.primitives import given, only_if
from safeops_kernels.common.varlen import Piece, Segment


@triton.jit
def state_of(states: tl.tensor, segment: Segment, n: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    """This head's entry in row n of a [rows, H, SIZE] tensor. An absent tensor's is absent."""
    return states + tl.where(given(states), n.to(tl.int64) * segment.H + segment.h, 0) * SIZE


@triton.jit
def rehomed(states: tl.tensor, rows: tl.tensor, n: tl.tensor, stride: tl.tensor) -> tl.tensor:
    """`states`, moved so that its row n is row `rows[n]`, or absent if that is −1."""
    if rows is not None:
        row = tl.load(rows + n).to(tl.int64)
        present = tl.where(row < 0, 0, states.to(tl.int64)).to(states.dtype)
        states = tl.multiple_of(present, 16) + tl.where(row < 0, 0, row - n) * stride
    return states


@triton.jit
def state_at_edge(
    own: tl.tensor,
    carried: tl.tensor,
    segment: Segment,
    piece: Piece,
    at_end: tl.tensor,
    SIZE: tl.constexpr,
) -> tl.tensor:
    """The state at a piece's start or end: its sequence's own, or the one carried over a cut."""
    if tl.where(at_end, piece.closes, piece.opens):
        state = state_of(own, segment, piece.sequence, SIZE)
    else:
        state = state_of(carried, segment, segment.cut - tl.where(at_end, 0, 1), SIZE)
    return state


@triton.jit
def _tile(
    state: tl.tensor, i: tl.tensor, j: tl.tensor, shape: tl.constexpr, TRANSPOSED: tl.constexpr
) -> tl.tuple:
    if TRANSPOSED:
        key, value = j[None, :], i[:, None]
    else:
        key, value = i[:, None], j[None, :]
    return state + key * shape[2] + value, (key < shape[0]) & (value < shape[1])


@triton.jit
def load_state(
    state: tl.tensor, i: tl.tensor, j: tl.tensor, shape: tl.constexpr, transposed: tl.tensor
) -> tl.tensor:
    """Rows i and columns j of S or Sᵀ, with shape = (K, V, V + NORMALIZE). Zeros if absent."""
    S = tl.zeros([i.shape[0], j.shape[0]], tl.float32)
    if given(state):
        # Two branches, so that each knows at compile time which of its axes is contiguous.
        if transposed:
            pointers, inside = _tile(state, i, j, shape, True)
            S = tl.load(pointers, inside, 0.0)
        else:
            pointers, inside = _tile(state, i, j, shape, False)
            S = tl.load(pointers, inside, 0.0)
    return S


@triton.jit
def store_state(
    state: tl.tensor,
    i: tl.tensor,
    j: tl.tensor,
    shape: tl.constexpr,
    TRANSPOSED: tl.constexpr,
    S: tl.tensor,
) -> None:
    if given(state):
        pointers, inside = _tile(state, i, j, shape, TRANSPOSED)
        tl.store(pointers, S, inside)


@triton.jit
def load_key_sum(state: tl.tensor, key: tl.tensor, shape: tl.constexpr) -> tl.tensor:
    """Entries of z, the state's extra column."""
    return tl.load(state + key * shape[2] + shape[1], only_if(given(state), key < shape[0]), 0.0)


@triton.jit
def store_key_sum(state: tl.tensor, key: tl.tensor, shape: tl.constexpr, z: tl.tensor) -> None:
    tl.store(state + key * shape[2] + shape[1], z, only_if(given(state), key < shape[0]))
