"""Validates a StateCache's index against each row's next position, and moves that position on.

The recurrence or the convolution follows in a launch of its own, because its many programs share a
row, and would race to read that position and to write it.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from safeops_kernels.args import Progress, StateRows, StateStep
from safeops_kernels.cache.ledger import Ledger, is_foreign, stamp_of
from safeops_kernels.cache.paging import IndexArgs, Sequence, Sizes
from safeops_kernels.cache.plan import find_sequence, prepare_index, read_span
from safeops_kernels.cache.validate import OUT_OF_STEP, UNWRITTEN, report
from safeops_kernels.common.launch import entry_point
from safeops_kernels.common.primitives import PADDING, REFUSED, VALID


class StateUpdate(NamedTuple):
    rows: StateRows
    spans: Tensor  # [N, 4]: where each sequence begins and ends, and where its valid tokens do


class Counters(NamedTuple):
    """A `Progress` as the kernel takes it."""

    next_positions: Tensor
    next_stride: int
    last_stamps: Tensor | None
    stamp_stride: int


def _counters(progress: Progress) -> Counters:
    positions, stamps = progress
    return Counters(
        positions, positions.stride(0), stamps, 0 if stamps is None else stamps.stride(0)
    )


@triton.jit
def state_fault(
    index: IndexArgs, n: tl.tensor, seq: Sequence, next_position: tl.tensor, last_stamp: tl.tensor
) -> tl.tensor:
    """Why a sequence can't go on from its row's state, or 0. The last two point into that row."""
    resumes = (seq.count > 0) & (seq.start != 0)
    fault = tl.where(resumes & (seq.start != tl.load(next_position, resumes, 0)), OUT_OF_STEP, 0)
    if index.stamps is not None and last_stamp is not None:
        foreign = is_foreign(index, n, seq.start - 1, tl.load(last_stamp, resumes, 0), resumes)
        fault = tl.where((fault == 0) & foreign, UNWRITTEN, fault)
    return fault


# fmt: off
@entry_point
@triton.jit(do_not_specialize=Sizes._fields)
def state_advance(
    counters: tl.tuple,  # the `Counters` of a state, of a history, or of both
    rows: StateRows, spans: tl.tensor,
    index: IndexArgs, ledger: Ledger, sequence_stride: tl.tensor, token_stride: tl.tensor,
    row_stride: tl.tensor, N: tl.tensor, T: tl.tensor, num_pages: tl.tensor, capacity: tl.tensor,
) -> None:
    # fmt: on
    sizes = Sizes(sequence_stride, token_stride, row_stride, N, T, num_pages, capacity)
    n = tl.program_id(0).to(tl.int64)
    seq = find_sequence(index, sizes, ledger, n)
    fault = 0
    for each in tl.static_range(len(counters)):
        next_position = counters[each].next_positions + seq.row * counters[each].next_stride
        last_stamp = counters[each].last_stamps
        if last_stamp is not None:
            last_stamp += seq.row * counters[each].stamp_stride
        fault = tl.where(fault != 0, fault, state_fault(index, n, seq, next_position, last_stamp))
    report(index, n, fault)
    bad, count = (seq.fault | fault) != 0, tl.where(fault != 0, 0, seq.count)
    tl.debug_barrier()  # every warp has read the position and the stamp
    stamp = stamp_of(index, n, seq.start + count - 1, count > 0)
    for each in tl.static_range(len(counters)):
        next_position = counters[each].next_positions + seq.row * counters[each].next_stride
        last_stamp = counters[each].last_stamps
        if last_stamp is not None:
            last_stamp += seq.row * counters[each].stamp_stride
        tl.store(next_position, seq.start + count, count > 0)
        if last_stamp is not None:
            tl.store(last_stamp, stamp, count > 0)
    tl.store(rows.sources + n, tl.where((count > 0) & (seq.start > 0), seq.row, -1))
    tl.store(rows.targets + n, tl.where(count > 0, seq.row, -1))

    begin, length, status = tl.zeros([], tl.int64), T, rows.status
    if index.VARLEN:
        begin, length = read_span(index.plan, N, n)
    else:
        status += n * T
    bounds = begin, begin + length, begin + seq.first, begin + seq.first + count
    for field in tl.static_range(4):
        tl.store(spans + 4 * n + field, bounds[field])
    WIDTH: tl.constexpr = 512 if index.VARLEN else index.BLOCK_T
    for done in range(0, length, WIDTH):
        t = done + tl.arange(0, WIDTH)
        position_ptrs = index.positions + n * sequence_stride + (begin + t) * token_stride
        live = tl.load(position_ptrs, t < length, -1) >= 0
        found = tl.where(live, tl.where(bad, REFUSED, VALID), PADDING)
        tl.store(status + begin + t, found, t < length)


def launch_advance(step: StateStep) -> StateUpdate:
    pool, index, *progress = step
    count, positions = index.sequences, index.positions
    # No program visits the tokens past the last offset.
    new_status = positions.new_empty if index.cu_seqlens is None else positions.new_zeros
    rows = StateRows(
        sources=positions.new_empty(count, dtype=torch.int64),
        targets=positions.new_empty(count, dtype=torch.int64),
        status=new_status(positions.shape, dtype=torch.int8),
    )
    spans = positions.new_empty(count, 4, dtype=torch.int64)
    state_advance[(count,)](
        counters=tuple(_counters(x) for x in progress if x is not None),
        rows=rows,
        spans=spans,
        **prepare_index(pool, index).keywords,
    )
    return StateUpdate(rows, spans)
