"""A small state machine over tokens, as a prefix scan.

    state_t = step_t(state_{t−1}) = (step_t ∘ ... ∘ step_0)(state_{−1})

Composition is associative, so a block's prefixes take logarithmic depth. A step is a word of
FIELD bits per state, and both a field's place and its content are `state * FIELD`. Applying a
step is then one shift and one mask.
"""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from safeops_kernels import hardware
from safeops_kernels.primitives import LAUNCH_OPTIONS

STATES = tl.constexpr(5)
FIELD = tl.constexpr(5)
FIELD_MASK = tl.constexpr(31)

# (tokens per block, warps): the first whose block holds a row, or else the last.
TILES = ((256, 2), (4096, 8))


@triton.jit
def _compose(earlier: tl.tensor, later: tl.tensor) -> tl.tensor:
    both = (later >> (earlier & FIELD_MASK)) & FIELD_MASK
    for state in tl.static_range(1, STATES):
        between = (earlier >> (state * FIELD)) & FIELD_MASK
        both |= ((later >> between) & FIELD_MASK) << (state * FIELD)
    return both


@triton.jit
def _is_any(tokens: tl.tensor, IDS: tl.constexpr) -> tl.tensor:
    found = tl.zeros(tokens.shape, tl.int1)
    for i in tl.static_range(len(IDS)):
        found |= tokens == IDS[i]
    return found


@triton.jit(do_not_specialize=["state_stride", "count_stride"])
def _segment(
    tokens_ptr: tl.tensor,  # [B, T]
    state_ptr: tl.tensor,  # [B] or None, like count
    count_ptr: tl.tensor,
    states_ptr: tl.tensor,  # [B, T], contiguous, like the next three
    counts_ptr: tl.tensor,
    inside_ptr: tl.tensor,
    ends_ptr: tl.tensor,
    tokens_strides: tl.tuple,
    state_stride: tl.tensor,
    count_stride: tl.tensor,
    T: tl.tensor,
    START_IDS: tl.constexpr,
    END_IDS: tl.constexpr,
    NEWLINE_IDS: tl.constexpr,
    STEPS: tl.constexpr,  # for a start, end, newline or other token
    FIRST_INSIDE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    b = tl.program_id(0).to(tl.int64)
    state = tl.cast(0, tl.int32)
    count = tl.cast(0, tl.int32)
    if state_ptr is not None:
        state = tl.load(state_ptr + b * state_stride)
        count = tl.load(count_ptr + b * count_stride)
    known = (state >= 0) & (state < STATES)
    state = tl.where(known, state, 0) * FIELD

    c = tl.arange(0, BLOCK)
    for first in range(0, T, BLOCK):
        t = tl.cast(first, tl.int64) + c
        tokens = tl.load(tokens_ptr + b * tokens_strides[0] + t * tokens_strides[1], t < T, 0)
        tokens = tokens.to(tl.int64)
        is_start, is_end = _is_any(tokens, START_IDS), _is_any(tokens, END_IDS)
        steps = tl.where(_is_any(tokens, NEWLINE_IDS), STEPS[2], STEPS[3])
        steps = tl.where(is_start, STEPS[0], tl.where(is_end, STEPS[1], steps))

        fields = (tl.associative_scan(steps, 0, _compose) >> state) & FIELD_MASK
        states = tl.where(known, fields // FIELD, -1)
        counts = count + tl.cumsum(is_start.to(tl.int32), 0)
        tl.store(states_ptr + b * T + t, states, t < T)
        tl.store(counts_ptr + b * T + t, counts, t < T)
        tl.store(inside_ptr + b * T + t, states >= FIRST_INSIDE, t < T)
        tl.store(ends_ptr + b * T + t, is_end, t < T)
        if first + BLOCK < T:
            state = tl.sum(tl.where(c == BLOCK - 1, fields, 0))
            count = tl.sum(tl.where(c == BLOCK - 1, counts, 0))


def segment(
    tokens: Tensor,
    ids: Sequence[Sequence[int]],
    state: Tensor | None,
    count: Tensor | None,
    steps: Sequence[int],
    first_inside: int,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """States, start counts, `state >= first_inside` and end tokens, for tokens [B, T].

    `ids` are the start, end and newline ids. A row whose `state` is no state gets −1 throughout.
    """
    batch, length = tokens.shape
    states, counts, inside, ends = (
        tokens.new_empty(batch, length, dtype=dtype)
        for dtype in (torch.int32, torch.int32, torch.bool, torch.bool)
    )
    block, warps = next((tiles for tiles in TILES if length <= tiles[0]), TILES[-1])
    with hardware.device_of(tokens):
        _segment[(batch,)](
            *(tokens, state, count, states, counts, inside, ends),
            tokens.stride(),
            *(0 if x is None else x.stride(0) for x in (state, count)),
            length,
            *(tuple(group) for group in ids),
            STEPS=tuple(steps),
            FIRST_INSIDE=first_inside,
            BLOCK=block,
            num_warps=warps,
            **LAUNCH_OPTIONS,
        )
    return states, counts, inside, ends
