"""Validates one index against many layers' caches in one launch, before any layer runs.

Each program takes one sequence and one layer, and stores whether that layer would refuse it.
"""

import triton
import triton.language as tl

from safeops_kernels.cache.ledger import Ledger, lacks_history
from safeops_kernels.cache.paging import IndexArgs, Sizes
from safeops_kernels.cache.plan import find_sequence
from safeops_kernels.cache.state_update import state_fault
from safeops_kernels.cache.validate import FAULT_SPAN, UNWRITTEN, report
from safeops_kernels.common.launch import entry_point


@triton.jit
def _pick(pointers: tl.tuple, number: tl.tensor) -> tl.tensor:
    """`pointers[number]`. Triton can't index a tuple by a run-time value."""
    chosen = pointers[0]
    for other in tl.static_range(1, len(pointers)):
        if number == other:
            chosen = pointers[other]
    return chosen


# fmt: off
@entry_point
@triton.jit(do_not_specialize=Sizes._fields)
def kv_screen(
    ledgers: tl.tuple, ledger_stride: tl.int64, refused: tl.tensor,
    index: IndexArgs, ledger: Ledger, sequence_stride: tl.tensor, token_stride: tl.tensor,
    row_stride: tl.tensor, N: tl.tensor, T: tl.tensor, num_pages: tl.tensor, capacity: tl.tensor,
    BLOCK_P: tl.constexpr,
) -> None:
    # fmt: on
    sizes = Sizes(sequence_stride, token_stride, row_stride, N, T, num_pages, capacity)
    n, layer = tl.program_id(0).to(tl.int64), tl.program_id(1)
    seq = find_sequence(index, sizes, ledger, n, BLOCK_P)
    own = Ledger(_pick(ledgers, layer), ledger_stride, 1)
    lacks = lacks_history(own, index, sizes, n, seq, BLOCK_P)
    tl.store(index.fault, n * FAULT_SPAN + UNWRITTEN, lacks)
    tl.store(refused + n * len(ledgers) + layer, (seq.fault != 0) | lacks)


# fmt: off
@entry_point
@triton.jit(do_not_specialize=Sizes._fields)
def state_screen(
    next_positions: tl.tuple, last_stamps: tl.tuple, refused: tl.tensor,
    index: IndexArgs, ledger: Ledger, sequence_stride: tl.tensor, token_stride: tl.tensor,
    row_stride: tl.tensor, N: tl.tensor, T: tl.tensor, num_pages: tl.tensor, capacity: tl.tensor,
) -> None:
    # fmt: on
    sizes = Sizes(sequence_stride, token_stride, row_stride, N, T, num_pages, capacity)
    n, layer = tl.program_id(0).to(tl.int64), tl.program_id(1)
    seq = find_sequence(index, sizes, ledger, n)
    next_position = _pick(next_positions, layer) + seq.row
    fault = state_fault(index, n, seq, next_position, _pick(last_stamps, layer) + seq.row)
    report(index, n, fault)
    tl.store(refused + n * len(next_positions) + layer, (seq.fault | fault) != 0)
