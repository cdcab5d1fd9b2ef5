"""A machine whose steps fit in a word, as a prefix scan.

    state_t = step_t(state_{t−1}) = (step_t ∘ ... ∘ step_0)(state_{−1})

Composition is associative, so a block's prefixes take logarithmic depth. When rows are too few to
fill the GPU they are cut into segments, and a first launch composes each segment into one step.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from safeops_kernels import args
from safeops_kernels.args import MarkerMachine, TableMachine, TokenBatch
from safeops_kernels.common import hardware
from safeops_kernels.common.hardware import cdiv
from safeops_kernels.common.primitives import LAUNCH_OPTIONS
from safeops_kernels.fsm.source import (
    Source,
    classes_of,
    first_state,
    make_source,
    moves_at,
    resets_at,
    tokens_at,
)

FIELD, FIELD_MASK = tl.constexpr(args.FIELD), tl.constexpr(args.FIELD_MASK)
IDENTITY = tl.constexpr(args.pack_step(range(args.MOST_PACKED_STATES)))
IN_EVERY_FIELD = tl.constexpr(args.pack_step([1] * args.MOST_PACKED_STATES) // args.FIELD)

# (tokens per block, warps): the first whose block holds a row, or else the last.
TILES = ((256, 1), (4096, 8), (2048, 4))
MAX_SEGMENTS = 256
PROGRAMS_PER_MULTIPROCESSOR = 2


@triton.jit
def _apply(steps: tl.tensor, fields: tl.tensor) -> tl.tensor:
    return (steps >> fields) & FIELD_MASK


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
def _scan(steps: tl.tensor, field: tl.tensor, S: tl.constexpr, THREADS: tl.constexpr) -> tl.tuple:
    """The field before each step, and all the steps as one.

    Neighbours are paired until each thread has one step, which takes one composition a token.
    Triton's scan alone would take several.
    """
    if steps.shape[0] > THREADS:
        even, odd = tl.split(tl.reshape(steps, [steps.shape[0] // 2, 2]))
        before_even, whole = _scan(_compose(even, odd, S), field, S, THREADS)
        before = tl.interleave(before_even, _apply(even, before_even))
    else:
        prefixes = tl.associative_scan(steps, 0, _compose)
        n = tl.arange(0, steps.shape[0])
        before = tl.gather(_apply(prefixes, field), tl.maximum(n - 1, 0), 0)
        before, whole = tl.where(n == 0, field, before), _last(prefixes)
    return before, whole


@triton.jit
def _is_any(tokens: tl.tensor, IDS: tl.constexpr) -> tl.tensor:
    found = tl.zeros(tokens.shape, tl.int1)
    for i in tl.static_range(len(IDS)):
        found |= tokens == IDS[i]
    return found


@triton.jit
def _look_up(source: Source, tokens: tl.tensor, S: tl.constexpr) -> tl.tensor:
    column = source.table + classes_of(source, tokens).to(tl.int64) * source.class_stride
    steps = tl.zeros(tokens.shape, tl.int32)
    for state in tl.static_range(S):
        steps += tl.load(column + state * source.state_stride).to(tl.int32) * (
            FIELD << state * FIELD
        )
    return steps


@triton.jit(do_not_specialize=["start", "state_stride", "count_stride", "segments"])
def _scan_rows(
    source: Source,
    state_ptr: tl.tensor,  # [B] or None, like count
    count_ptr: tl.tensor,
    summaries_ptr: tl.tensor,  # [B, segments, 2]: a step and a count. None if rows aren't cut
    states_ptr: tl.tensor,  # [B, T], contiguous, like the next three. None to fill the summaries
    counts_ptr: tl.tensor,
    inside_ptr: tl.tensor,
    ends_ptr: tl.tensor,
    start: tl.tensor,
    state_stride: tl.tensor,
    count_stride: tl.tensor,
    segments: tl.tensor,
    span: tl.tensor,  # of a segment, in whole blocks
    T: tl.tensor,
    S: tl.constexpr,
    BLOCK: tl.constexpr,
    THREADS: tl.constexpr,
    SEGMENTS: tl.constexpr,
    START_IDS: tl.constexpr = None,  # this and the rest are for a machine without tables
    END_IDS: tl.constexpr = None,
    NEWLINE_IDS: tl.constexpr = None,
    STEPS: tl.constexpr = None,
    FIRST_INSIDE: tl.constexpr = None,
) -> None:
    program = tl.program_id(0)
    b, segment = (program // segments).to(tl.int64), program % segments
    state, known = first_state(state_ptr, b * state_stride, start, S)
    so_far, count = tl.full([], IDENTITY, tl.int32), tl.zeros([], tl.int32)
    if count_ptr is not None and states_ptr is not None:
        count = tl.load(count_ptr + b * count_stride)
    if summaries_ptr is not None and states_ptr is not None:
        n = tl.arange(0, SEGMENTS)
        earlier = summaries_ptr + 2 * (b * segments + n)
        so_far = _last(tl.associative_scan(tl.load(earlier, n < segment, IDENTITY), 0, _compose))
        count += tl.sum(tl.load(earlier + 1, n < segment, 0))

    begin = segment.to(tl.int64) * span
    for block in range(tl.cdiv(tl.minimum(span, T - begin), BLOCK).to(tl.int32)):
        first = begin + tl.cast(block, tl.int64) * BLOCK
        t = first + tl.arange(0, BLOCK)
        inside = tl.arange(0, BLOCK) < tl.minimum(T - first, BLOCK).to(tl.int32)
        tokens = tokens_at(source, b, t, inside)
        # What follows a row's end is never used, so its steps may be anything.
        if source.table is None:
            is_start, is_end = _is_any(tokens, START_IDS), _is_any(tokens, END_IDS)
            steps = tl.where(_is_any(tokens, NEWLINE_IDS), STEPS[2], STEPS[3])
            steps = tl.where(is_start, STEPS[0], tl.where(is_end, STEPS[1], steps))
        else:
            steps = _look_up(source, tokens, S)
        if source.mask is not None:
            steps = tl.where(moves_at(source, b, t, inside), steps, IDENTITY)
        if source.reset is not None:
            afresh = _apply(steps, start * FIELD) * IN_EVERY_FIELD
            steps = tl.where(resets_at(source, b, t, inside), afresh, steps)

        before, whole = _scan(steps, _apply(so_far, state * FIELD), S, THREADS)
        so_far = _compose(so_far, whole, S)
        if states_ptr is not None:
            states = tl.where(known, _apply(steps, before) // FIELD, -1)
            tl.store(states_ptr + b * T + t, states, inside)
            if source.table is None:
                tl.store(
                    counts_ptr + b * T + t, count + tl.cumsum(is_start.to(tl.int32), 0), inside
                )
                tl.store(inside_ptr + b * T + t, states >= FIRST_INSIDE, inside)
                tl.store(ends_ptr + b * T + t, is_end, inside)
        if source.table is None:
            count += tl.sum(is_start.to(tl.int32))
    if states_ptr is None:
        tl.store(summaries_ptr + 2 * program, so_far)
        tl.store(summaries_ptr + 2 * program + 1, count)


def run(machine: TableMachine | MarkerMachine, rows: TokenBatch, outputs: list[Tensor]) -> None:
    batch, length = rows.tokens.shape
    block, warps = next((tiles for tiles in TILES if length <= tiles[0]), TILES[-1])
    programs = PROGRAMS_PER_MULTIPROCESSOR * hardware.describe(rows.tokens.device).multiprocessors
    span = block * cdiv(length, block * max(min(programs // batch, MAX_SEGMENTS), 1))
    segments = cdiv(length, span)
    passes: list[list[Tensor | None]] = [[*outputs, None, None, None][:4]]
    summaries = None
    if segments > 1:
        summaries = rows.tokens.new_empty(batch, segments, 2, dtype=torch.int32)
        passes.insert(0, [None] * 4)
    markers: tuple[object, ...] = ()
    if isinstance(machine, MarkerMachine):
        markers = (*machine.ids, machine.steps, machine.first_inside)
    for targets in passes:
        _scan_rows[(batch * segments,)](
            *(make_source(machine, rows), rows.state, rows.starts, summaries, *targets),
            machine.start,
            *(0 if x is None else x.stride(0) for x in (rows.state, rows.starts)),
            *(segments, span, length, machine.states, block, 32 * warps, MAX_SEGMENTS, *markers),
            num_warps=warps,
            **LAUNCH_OPTIONS,
        )
