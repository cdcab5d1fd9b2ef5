"""Finds, loads and stores recurrent states. `shape` is always an `args.StateShape`."""

import triton
import triton.language as tl

from safeops_kernels.args import LinearInputs
from safeops_kernels.common.primitives import given, only_if
from safeops_kernels.common.varlen import Segment, Span


def row_arguments(inputs: LinearInputs) -> dict[str, object]:
    """The keywords for a kernel that calls `redirect`."""
    if (rows := inputs.state_rows) is None:
        return {"sources": None, "targets": None}
    return {"sources": rows.sources, "targets": rows.targets}


@triton.jit
def redirect(states: tl.tensor, rows: tl.tensor, n: tl.tensor, stride: tl.tensor) -> tl.tensor:
    """For a StateCache: `states`, moved so that row n is row `rows[n]`, or absent if that is −1."""
    if rows is not None:
        row = tl.load(rows + n).to(tl.int64)
        present = tl.where(row < 0, 0, states.to(tl.int64)).to(states.dtype)
        states = tl.multiple_of(present, 16) + tl.where(row < 0, 0, row - n) * stride
    return states


@triton.jit
def nth_state(states: tl.tensor, n: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    """Entry n of a [count, SIZE] tensor. An absent tensor's is absent."""
    return states + tl.where(given(states), n, 0).to(tl.int64) * SIZE


@triton.jit
def state_of(states: tl.tensor, segment: Segment, n: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    """This head's entry in row n of a [rows, H, SIZE] tensor. An absent tensor's is absent."""
    # Calling `nth_state` would reorder these steps, and ptxas would then spill other registers.
    return states + tl.where(given(states), n.to(tl.int64) * segment.H + segment.h, 0) * SIZE


@triton.jit
def state_at_edge(
    own: tl.tensor,
    boundaries: tl.tensor,
    segment: Segment,
    span: Span,
    at_end: tl.tensor,
    SIZE: tl.constexpr,
) -> tl.tensor:
    """The state at a span's start or end: its sequence's own, or the one at a segment boundary."""
    if tl.where(at_end, span.closes, span.opens):
        state = state_of(own, segment, span.sequence, SIZE)
    else:
        state = state_of(boundaries, segment, segment.boundary - tl.where(at_end, 0, 1), SIZE)
    return state


@triton.jit
def _pointers(
    state: tl.tensor, i: tl.tensor, j: tl.tensor, shape: tl.constexpr, TRANSPOSED: tl.constexpr
) -> tl.tuple:
    if TRANSPOSED:
        key, value = j[None, :], i[:, None]
    else:
        key, value = i[:, None], j[None, :]
    return state + key * shape.columns + value, (key < shape.K) & (value < shape.V)


@triton.jit
def load_state(
    state: tl.tensor, i: tl.tensor, j: tl.tensor, shape: tl.constexpr, transposed: tl.tensor
) -> tl.tensor:
    """Rows i and columns j of S or Sᵀ, or zeros if the state is absent."""
    S = tl.zeros([i.shape[0], j.shape[0]], tl.float32)
    if given(state):
        # Two branches, so that each knows at compile time which of its axes is contiguous.
        if transposed:
            pointers, inside = _pointers(state, i, j, shape, True)
            S = tl.load(pointers, inside, 0.0)
        else:
            pointers, inside = _pointers(state, i, j, shape, False)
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
        pointers, inside = _pointers(state, i, j, shape, TRANSPOSED)
        tl.store(pointers, S, inside)


@triton.jit
def load_key_sum(state: tl.tensor, key: tl.tensor, shape: tl.constexpr) -> tl.tensor:
    """Entries of z, the sum of keys, which normalize keeps in the state's extra column."""
    return tl.load(state + key * shape.columns + shape.V, only_if(given(state), key < shape.K), 0.0)


@triton.jit
def store_key_sum(state: tl.tensor, key: tl.tensor, shape: tl.constexpr, z: tl.tensor) -> None:
    tl.store(state + key * shape.columns + shape.V, z, only_if(given(state), key < shape.K))
