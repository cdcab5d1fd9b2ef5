"""A chunked prefix scan by lookups in the transition table, for a machine of any size.

    state_t = table[state_{t−1}, class_t]

`fsm_chunk_compose` walks each chunk from every state at once, which composes its transitions into
one. Those form the table of a machine whose rows are CHUNK times shorter. Running that machine in
the same way gives the state in which each chunk starts, and `fsm_chunk_walk` then goes through all
chunks side by side.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from safeops_kernels.common.launch import entry_point
from safeops_kernels.common.primitives import offsets
from safeops_kernels.fsm import token_io
from safeops_kernels.fsm.token_io import Inputs


class Chunks(NamedTuple):
    """The chunks of one program. Each field is [LANES]."""

    number: Any  # counted through the whole batch
    row: Any
    first: Any  # its first token
    end: Any  # its row's length, or 0 for a chunk past the last


@triton.jit
def _find_chunks(B: tl.tensor, T: tl.tensor, CHUNK: tl.constexpr, LANES: tl.constexpr) -> Chunks:
    number = tl.program_id(0).to(tl.int64) * LANES + tl.arange(0, LANES)
    per_row = tl.cdiv(T.to(tl.int64), CHUNK)
    b = number // per_row
    return Chunks(
        number, tl.minimum(b, B - 1), (number - b * per_row) * CHUNK, tl.where(b < B, T, 0)
    )


@triton.jit
def _step(
    inputs: Inputs, chunks: Chunks, t: tl.tensor, states: tl.tensor, start: tl.tensor, T: tl.tensor
) -> tl.tensor:
    """Advance states [LANES, any] by each chunk's token t."""
    b, in_row = chunks.row, t < chunks.end
    if inputs.tokens is None:  # the table holds composed chunks, and each is a class of its own
        classes = tl.where(in_row, b * T + t, 0)
    else:
        tokens = token_io.load_tokens(inputs, b, t, in_row)
        classes = token_io.load_classes(inputs, tokens).to(tl.int64)
    if inputs.reset is not None:
        states = tl.where(token_io.load_reset(inputs, b, t, in_row)[:, None], start, states)
    column = inputs.table + classes * inputs.class_stride
    following = tl.load(column[:, None] + states.to(tl.int64) * inputs.state_stride).to(tl.int32)
    return tl.where(token_io.load_mask(inputs, b, t, in_row)[:, None], following, states)


@triton.jit
def _steps(
    inputs: Inputs,
    chunks: Chunks,
    t: tl.tensor,
    state: tl.tensor,
    start: tl.tensor,
    T: tl.tensor,
    N: tl.constexpr,
) -> tl.tuple:
    """Return the states [LANES, N] after tokens t to t + N − 1, and the last of them."""
    if N == 1:
        state = _step(inputs, chunks, t, state, start, T)
        history = state
    else:
        early, state = _steps(inputs, chunks, t, state, start, T, N // 2)
        late, state = _steps(inputs, chunks, t + N // 2, state, start, T, N // 2)
        history = tl.reshape(tl.permute(tl.join(early, late), 0, 2, 1), [state.shape[0], N])
    return history, state


@entry_point
@triton.jit(do_not_specialize=["start", "S", "B", "T"])
def fsm_chunk_compose(
    inputs: Inputs,
    composed_ptr: tl.tensor,  # [B · chunks, WIDTH], contiguous
    start: tl.tensor,
    S: tl.tensor,
    B: tl.tensor,
    T: tl.tensor,
    WIDTH: tl.constexpr,  # S, rounded up to a power of two
    LANES: tl.constexpr,
    CHUNK: tl.constexpr,
    UNROLL: tl.constexpr,
) -> None:
    chunks = _find_chunks(B, T, CHUNK, LANES)
    s = tl.arange(0, WIDTH)
    states = tl.broadcast_to(tl.where(s < S, s, 0)[None, :], [LANES, WIDTH])
    for done in range(0, CHUNK, UNROLL):
        for more in tl.static_range(UNROLL):
            states = _step(inputs, chunks, chunks.first + done + more, states, start, T)
    tl.store(composed_ptr + offsets(chunks.number, WIDTH, s, 1), states, (chunks.end > 0)[:, None])


@entry_point
@triton.jit(do_not_specialize=["state_stride", "start", "S", "B", "T"])
def fsm_chunk_walk(
    inputs: Inputs,
    state_ptr: tl.tensor,  # [B] or None
    chunk_states_ptr: tl.tensor,  # [B · chunks], the state after each. None if a row is one chunk
    states_ptr: tl.tensor,  # [B, T], contiguous
    state_stride: tl.tensor,
    start: tl.tensor,
    S: tl.tensor,
    B: tl.tensor,
    T: tl.tensor,
    LANES: tl.constexpr,
    CHUNK: tl.constexpr,
    UNROLL: tl.constexpr,
) -> None:
    chunks = _find_chunks(B, T, CHUNK, LANES)
    state, valid = token_io.load_initial_state(state_ptr, chunks.row * state_stride, start, S)
    if chunk_states_ptr is not None:
        later = valid & (chunks.first > 0) & (chunks.end > 0)
        state = tl.where(later, tl.load(chunk_states_ptr + chunks.number - 1, later, 0), state)
    state = state[:, None]
    for done in range(0, tl.minimum(T, CHUNK).to(tl.int32), UNROLL):
        history, state = _steps(inputs, chunks, chunks.first + done, state, start, T, UNROLL)
        t = (chunks.first + done)[:, None] + tl.arange(0, UNROLL)[None, :]
        history = tl.where(valid[:, None], history, -1)
        tl.store(states_ptr + chunks.row[:, None] * T + t, history, t < chunks.end[:, None])
