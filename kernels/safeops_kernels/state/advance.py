"""Checks each sequence against its row's next position, and moves that on.

It is a launch of its own, because the many programs that share a row afterwards would race to
read that position and to write it.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from safeops_kernels.args import StateRows
from safeops_kernels.cache.formats import Fault
from safeops_kernels.cache.layout import Layout
from safeops_kernels.cache.ledger import is_foreign, stamp_of
from safeops_kernels.cache.locate import FAULT_SPAN, find_sequence, locate
from safeops_kernels.cache.plan import INDEX_SCALARS, UNWRITTEN, read_span
from safeops_kernels.cache.problem import Index, Progress, Store
from safeops_kernels.common.primitives import LAUNCH_OPTIONS, PADDING, REFUSED, VALID, launching_on

OUT_OF_STEP = tl.constexpr(Fault.OUT_OF_STEP.value)


class Step(NamedTuple):
    homes: StateRows
    spans: Tensor  # [N, 4]: where each sequence begins and ends, and where its kept tokens do
    cu_seqlens: Tensor | None


@triton.jit
def step_fault(
    layout: Layout,
    sequence: tl.tensor,
    next_ptr: tl.tensor,  # to its row's next position
    stamp_ptr: tl.tensor,  # to its row's last stamp, or None
    start: tl.tensor,
    count: tl.tensor,
) -> tl.tensor:
    """Why a sequence can't go on from its row's state, or 0."""
    resumes = (count > 0) & (start != 0)
    fault = tl.where(resumes & (start != tl.load(next_ptr, resumes, 0)), OUT_OF_STEP, 0)
    if layout.stamps is not None and stamp_ptr is not None:
        foreign = is_foreign(layout, sequence, start - 1, tl.load(stamp_ptr, resumes, 0), resumes)
        fault = tl.where((fault == 0) & foreign, UNWRITTEN, fault)
    return fault


# fmt: off
@triton.jit(do_not_specialize=INDEX_SCALARS)
def _advance(
    next_positions: tl.tensor, next_stride: tl.int64,
    last_stamps: tl.tensor, stamp_stride: tl.int64,
    sources: tl.tensor, targets: tl.tensor, marks: tl.tensor, spans: tl.tensor,
    plan_ptr: tl.tensor, fault_ptr: tl.tensor, ledger: tl.tuple, layout: Layout,
    positions_ptr: tl.tensor, rows_ptr: tl.tensor,
    sequence_stride: tl.tensor, token_stride: tl.tensor, row_stride: tl.tensor,
    N: tl.tensor, T: tl.tensor, R: tl.tensor, L: tl.tensor,
    PAGE: tl.constexpr, WRITTEN: tl.constexpr, PACKED: tl.constexpr, BLOCK_T: tl.constexpr,
) -> None:
    # fmt: on
    n = tl.program_id(0).to(tl.int64)
    index = (positions_ptr, rows_ptr, sequence_stride, token_stride, row_stride, N, T, R, L)
    home, first, count, start, fault = find_sequence(
        index, ledger, layout, plan_ptr, fault_ptr, n, BLOCK_T, PAGE, WRITTEN
    )
    row = home[0]
    next_positions += row * next_stride
    if last_stamps is not None:
        last_stamps += row * stamp_stride
    own_fault = step_fault(layout, n, next_positions, last_stamps, start, count)
    tl.store(fault_ptr, n * FAULT_SPAN + own_fault, own_fault != 0)
    bad, count = (fault | own_fault) != 0, tl.where(own_fault != 0, 0, count)
    tl.debug_barrier()  # every warp has read the position and the stamp
    tl.store(next_positions, start + count, count > 0)
    if last_stamps is not None:
        tl.store(last_stamps, stamp_of(layout, n, start + count - 1, count > 0), count > 0)
    tl.store(sources + n, tl.where((count > 0) & (start > 0), row, -1))
    tl.store(targets + n, tl.where(count > 0, row, -1))

    begin, length = tl.zeros([], tl.int64), T
    if PACKED:
        begin, length = read_span(plan_ptr, N, n)
    else:
        marks += n * T
    bounds = begin, begin + length, begin + first, begin + first + count
    for field in tl.static_range(4):
        tl.store(spans + 4 * n + field, bounds[field])
    WIDTH: tl.constexpr = 512 if PACKED else BLOCK_T
    for done in range(0, length, WIDTH):
        c = done + tl.arange(0, WIDTH)
        place = positions_ptr + n * sequence_stride + (begin + c) * token_stride
        live = tl.load(place, c < length, -1) >= 0
        mark = tl.where(live, tl.where(bad, REFUSED, VALID), PADDING)
        tl.store(marks + begin + c, mark, c < length)


def advance(store: Store, index: Index, progress: Progress) -> Step:
    count, positions, (next_positions, stamps) = index.sequences, index.positions, progress
    sources, targets = (positions.new_empty(count, dtype=torch.int64) for _ in range(2))
    # No program visits the tokens past the last offset.
    new = positions.new_empty if index.cu_seqlens is None else positions.new_zeros
    homes = StateRows(sources, targets, new(positions.shape, dtype=torch.int8))
    step = Step(homes, positions.new_empty(count, 4, dtype=torch.int64), index.cu_seqlens)

    def launch() -> None:
        _advance[(count,)](
            *(next_positions, next_positions.stride(0)),
            *(stamps, 0 if stamps is None else stamps.stride(0), *homes, step.spans),
            **locate(store, index, written=False),
            **LAUNCH_OPTIONS,
        )

    launching_on(positions, launch)
    return step
