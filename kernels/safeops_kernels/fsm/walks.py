"""A machine of any size, by looking its steps up.

Rows are cut into chunks. `_summarise_chunks` walks each from every state at once, which makes the
chunk one step of a machine whose rows are CHUNK times shorter. Running that machine in the same way
gives the state in which each chunk starts, and `_walk` goes through all chunks side by side.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from safeops_kernels.args import TableMachine, TokenBatch
from safeops_kernels.common.hardware import cdiv, next_power_of_2
from safeops_kernels.common.primitives import LAUNCH_OPTIONS, offsets
from safeops_kernels.fsm.source import (
    Source,
    classes_of,
    first_state,
    make_source,
    moves_at,
    resets_at,
    tokens_at,
)

CHUNK = 16
UNROLL = 8  # tokens whose loads are in flight together, and whose states fill a memory sector
SUMMARY_TILE = 256  # chunks × states, for a program of one warp
WALK_TILE = 32  # chunks


@triton.jit
def _step(source: Source, at: tl.tuple, t: tl.tensor, states: tl.tensor) -> tl.tensor:
    """States [chunks, any] after each chunk's token t."""
    b, end, T, start = at
    inside = t < end
    if source.tokens is None:  # summaries, each a class of its own
        classes = tl.where(inside, b * T + t, 0)
    else:
        classes = classes_of(source, tokens_at(source, b, t, inside)).to(tl.int64)
    if source.reset is not None:
        states = tl.where(resets_at(source, b, t, inside)[:, None], start, states)
    column = source.table + classes * source.class_stride
    following = tl.load(column[:, None] + states.to(tl.int64) * source.state_stride).to(tl.int32)
    return tl.where(moves_at(source, b, t, inside)[:, None], following, states)


@triton.jit
def _steps(
    source: Source, at: tl.tuple, t: tl.tensor, state: tl.tensor, N: tl.constexpr
) -> tl.tuple:
    """The states [chunks, N] after tokens t..t + N − 1, and the last of them."""
    if N == 1:
        state = _step(source, at, t, state)
        history = state
    else:
        early, state = _steps(source, at, t, state, N // 2)
        late, state = _steps(source, at, t + N // 2, state, N // 2)
        history = tl.reshape(tl.permute(tl.join(early, late), 0, 2, 1), [state.shape[0], N])
    return history, state


@triton.jit
def _find_chunks(B: tl.tensor, T: tl.tensor, CHUNK: tl.constexpr, LANES: tl.constexpr) -> tl.tuple:
    """This program's chunks, as (number, row, first token, end). Those past the last end at 0."""
    chunk = tl.program_id(0).to(tl.int64) * LANES + tl.arange(0, LANES)
    per_row = tl.cdiv(T.to(tl.int64), CHUNK)
    b = chunk // per_row
    return chunk, tl.minimum(b, B - 1), (chunk - b * per_row) * CHUNK, tl.where(b < B, T, 0)


@triton.jit(do_not_specialize=["start", "S", "B", "T"])
def _summarise_chunks(
    source: Source,
    summaries_ptr: tl.tensor,  # [B · chunks, WIDTH], contiguous
    start: tl.tensor,
    S: tl.tensor,
    B: tl.tensor,
    T: tl.tensor,
    WIDTH: tl.constexpr,
    LANES: tl.constexpr,
    CHUNK: tl.constexpr,
    UNROLL: tl.constexpr,
) -> None:
    chunk, b, first, end = _find_chunks(B, T, CHUNK, LANES)
    s = tl.arange(0, WIDTH)
    states = tl.broadcast_to(tl.where(s < S, s, 0)[None, :], [LANES, WIDTH])
    for done in range(0, CHUNK, UNROLL):
        for more in tl.static_range(UNROLL):
            states = _step(source, (b, end, T, start), first + done + more, states)
    tl.store(summaries_ptr + offsets(chunk, WIDTH, s, 1), states, (end > 0)[:, None])


@triton.jit(do_not_specialize=["state_stride", "start", "S", "B", "T"])
def _walk(
    source: Source,
    state_ptr: tl.tensor,  # [B] or None
    exits_ptr: tl.tensor,  # [B · chunks], the state after each. None if a row is one chunk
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
    chunk, b, first, end = _find_chunks(B, T, CHUNK, LANES)
    state, known = first_state(state_ptr, b * state_stride, start, S)
    if exits_ptr is not None:
        later = known & (first > 0) & (end > 0)
        state = tl.where(later, tl.load(exits_ptr + chunk - 1, later, 0), state)
    state = state[:, None]
    for done in range(0, tl.minimum(T, CHUNK).to(tl.int32), UNROLL):
        history, state = _steps(source, (b, end, T, start), first + done, state, UNROLL)
        t = (first + done)[:, None] + tl.arange(0, UNROLL)[None, :]
        history = tl.where(known[:, None], history, -1)
        tl.store(states_ptr + b[:, None] * T + t, history, t < end[:, None])


def _run(source: Source, machine: TableMachine, state: Tensor | None, out: Tensor) -> None:
    batch, length = out.shape
    chunks = cdiv(length, CHUNK)
    sizes = machine.start, machine.states, batch, length
    options = {"CHUNK": CHUNK, "UNROLL": UNROLL, "num_warps": 1, **LAUNCH_OPTIONS}
    exits = None
    if chunks > 1:
        width = next_power_of_2(machine.states)
        summaries = out.new_empty(batch * chunks, width, dtype=torch.uint8)
        lanes = SUMMARY_TILE // width
        _summarise_chunks[(cdiv(batch * chunks, lanes),)](
            source, summaries, *sizes, width, lanes, **options
        )
        exits = out.new_empty(batch, chunks)
        _run(Source(summaries, 1, width), machine, state, exits)
    _walk[(cdiv(batch * chunks, WALK_TILE),)](
        *(source, state, exits, out, 0 if state is None else state.stride(0), *sizes, WALK_TILE),
        **options,
    )


def run(machine: TableMachine, rows: TokenBatch, out: Tensor) -> None:
    _run(make_source(machine, rows), machine, rows.state, out)
