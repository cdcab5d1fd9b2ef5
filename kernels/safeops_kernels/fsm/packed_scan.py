"""A parallel prefix scan over bit-packed transitions, for a machine with few states.

    state_t = f_t(state_{t−1}) = (f_t ∘ ... ∘ f_0)(state_{−1})

A token's transition f maps every state to the next, and is packed into one int32 as `args.py`
describes. A state is carried as its shift, `state * FIELD`. Function composition is associative, so
the prefixes of a block of tokens take logarithmic depth.

A program scans one split of a row. If rows have several splits, the kernel is launched twice: first
without outputs, to reduce each split to one transition, and then to scan from those aggregates.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from safeops_kernels import args
from safeops_kernels.common.launch import entry_point
from safeops_kernels.fsm import token_io
from safeops_kernels.fsm.token_io import Inputs

FIELD, FIELD_MASK = tl.constexpr(args.FIELD), tl.constexpr(args.FIELD_MASK)
IDENTITY = tl.constexpr(args.pack_step(range(args.MOST_PACKED_STATES)))
IN_EVERY_FIELD = tl.constexpr(args.pack_step([1] * args.MOST_PACKED_STATES) // args.FIELD)
START, END, NEWLINE, OTHER = map(tl.constexpr, range(4))  # a marker machine's token classes


class Outputs(NamedTuple):
    """Each is [B, T] and contiguous. Only a marker machine has the last three."""

    states: Any = None
    counts: Any = None  # of the start tokens so far
    inside: Any = None  # whether the state is FIRST_INSIDE or more
    ends: Any = None  # whether the token is an end token


@triton.jit
def _apply(f: tl.tensor, shift: tl.tensor) -> tl.tensor:
    return (f >> shift) & FIELD_MASK


@triton.jit
def _compose(
    earlier: tl.tensor, later: tl.tensor, S: tl.constexpr = args.MOST_PACKED_STATES
) -> tl.tensor:
    both = _apply(later, earlier & FIELD_MASK)
    for state in tl.static_range(1, S):
        both |= _apply(later, _apply(earlier, state * FIELD)) << (state * FIELD)
    return both


@triton.jit
def _last(x: tl.tensor) -> tl.tensor:
    return tl.sum(tl.where(tl.arange(0, x.shape[0]) == x.shape[0] - 1, x, 0))


@triton.jit
def _exclusive_scan(
    f: tl.tensor, shift: tl.tensor, S: tl.constexpr, THREADS: tl.constexpr
) -> tl.tuple:
    """Return the shift before each transition, and the composition of them all.

    Neighbours are paired until each thread has one transition, which takes one composition a token.
    Triton's scan alone would take several.
    """
    if f.shape[0] > THREADS:
        even, odd = tl.split(tl.reshape(f, [f.shape[0] // 2, 2]))
        before_even, whole = _exclusive_scan(_compose(even, odd, S), shift, S, THREADS)
        before = tl.interleave(before_even, _apply(even, before_even))
    else:
        prefixes = tl.associative_scan(f, 0, _compose)
        n = tl.arange(0, f.shape[0])
        before = tl.gather(_apply(prefixes, shift), tl.maximum(n - 1, 0), 0)
        before, whole = tl.where(n == 0, shift, before), _last(prefixes)
    return before, whole


@triton.jit
def _is_any(tokens: tl.tensor, IDS: tl.constexpr) -> tl.tensor:
    found = tl.zeros(tokens.shape, tl.int1)
    for i in tl.static_range(len(IDS)):
        found |= tokens == IDS[i]
    return found


@triton.jit
def _load_packed(inputs: Inputs, tokens: tl.tensor, S: tl.constexpr) -> tl.tensor:
    """Pack each token's column of the transition table."""
    column = inputs.table + token_io.load_classes(inputs, tokens).to(tl.int64) * inputs.class_stride
    f = tl.zeros(tokens.shape, tl.int32)
    for state in tl.static_range(S):
        f += tl.load(column + state * inputs.state_stride).to(tl.int32) * (FIELD << state * FIELD)
    return f


@entry_point
@triton.jit(do_not_specialize=["start", "state_stride", "count_stride", "splits"])
def fsm_packed_scan(
    inputs: Inputs,
    state_ptr: tl.tensor,  # [B] or None, like count_ptr
    count_ptr: tl.tensor,
    aggregates_ptr: tl.tensor,  # [B, splits, 2]: a transition and a count. None with one split
    out: Outputs,  # all None in the launch that fills the aggregates
    start: tl.tensor,
    state_stride: tl.tensor,
    count_stride: tl.tensor,
    splits: tl.tensor,
    split_length: tl.tensor,  # a multiple of BLOCK
    T: tl.tensor,
    S: tl.constexpr,
    BLOCK: tl.constexpr,
    THREADS: tl.constexpr,
    MAX_SPLITS: tl.constexpr,
    START_IDS: tl.constexpr = None,  # this and the rest are for a marker machine
    END_IDS: tl.constexpr = None,
    NEWLINE_IDS: tl.constexpr = None,
    TRANSITIONS: tl.constexpr = None,  # packed, one for each token class
    FIRST_INSIDE: tl.constexpr = None,
) -> None:
    program = tl.program_id(0)
    b, split = (program // splits).to(tl.int64), program % splits
    state, valid = token_io.load_initial_state(state_ptr, b * state_stride, start, S)
    prefix, count = tl.full([], IDENTITY, tl.int32), tl.zeros([], tl.int32)
    if count_ptr is not None and out.states is not None:
        count = tl.load(count_ptr + b * count_stride)
    if aggregates_ptr is not None and out.states is not None:
        n = tl.arange(0, MAX_SPLITS)
        earlier = aggregates_ptr + 2 * (b * splits + n)
        prefix = _last(tl.associative_scan(tl.load(earlier, n < split, IDENTITY), 0, _compose))
        count += tl.sum(tl.load(earlier + 1, n < split, 0))

    begin = split.to(tl.int64) * split_length
    for block in range(tl.cdiv(tl.minimum(split_length, T - begin), BLOCK).to(tl.int32)):
        first = begin + tl.cast(block, tl.int64) * BLOCK
        t = first + tl.arange(0, BLOCK)
        in_row = tl.arange(0, BLOCK) < tl.minimum(T - first, BLOCK).to(tl.int32)
        tokens = token_io.load_tokens(inputs, b, t, in_row)
        # What follows a row's end is never used, so its transitions may be anything.
        if inputs.table is None:
            is_start, is_end = _is_any(tokens, START_IDS), _is_any(tokens, END_IDS)
            f = tl.where(_is_any(tokens, NEWLINE_IDS), TRANSITIONS[NEWLINE], TRANSITIONS[OTHER])
            f = tl.where(is_start, TRANSITIONS[START], tl.where(is_end, TRANSITIONS[END], f))
        else:
            f = _load_packed(inputs, tokens, S)
        if inputs.mask is not None:
            f = tl.where(token_io.load_mask(inputs, b, t, in_row), f, IDENTITY)
        if inputs.reset is not None:
            from_start = _apply(f, start * FIELD) * IN_EVERY_FIELD
            f = tl.where(token_io.load_reset(inputs, b, t, in_row), from_start, f)

        before, whole = _exclusive_scan(f, _apply(prefix, state * FIELD), S, THREADS)
        prefix = _compose(prefix, whole, S)
        if out.states is not None:
            states = tl.where(valid, _apply(f, before) // FIELD, -1)
            tl.store(out.states + b * T + t, states, in_row)
            if inputs.table is None:
                counts_at = out.counts + b * T + t
                tl.store(counts_at, count + tl.cumsum(is_start.to(tl.int32), 0), in_row)
                tl.store(out.inside + b * T + t, states >= FIRST_INSIDE, in_row)
                tl.store(out.ends + b * T + t, is_end, in_row)
        if inputs.table is None:
            count += tl.sum(is_start.to(tl.int32))
    if out.states is None:
        tl.store(aggregates_ptr + 2 * program, prefix)
        tl.store(aggregates_ptr + 2 * program + 1, count)
