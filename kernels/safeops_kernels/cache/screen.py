"""Checks one index against many layers' ledgers in one launch, before any layer runs."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from safeops_kernels.cache.layout import Layout
from safeops_kernels.cache.ledger import lacks_history
from safeops_kernels.cache.locate import FAULT_SPAN, find_sequence, locate, table_options
from safeops_kernels.cache.plan import INDEX_SCALARS, UNWRITTEN
from safeops_kernels.cache.problem import Index, Store
from safeops_kernels.common.primitives import LAUNCH_OPTIONS, launching_on


@triton.jit
def pick(pointers: tl.tuple, number: tl.tensor) -> tl.tensor:
    """A tuple can't be indexed by a run-time value."""
    chosen = pointers[0]
    for other in tl.static_range(1, len(pointers)):
        if number == other:
            chosen = pointers[other]
    return chosen


# fmt: off
@triton.jit(do_not_specialize=INDEX_SCALARS)
def _screen_ledgers(
    ledgers: tl.tuple, ledger_stride: tl.int64, refused_ptr: tl.tensor,
    plan_ptr: tl.tensor, fault_ptr: tl.tensor, ledger: tl.tuple, layout: Layout,
    positions_ptr: tl.tensor, rows_ptr: tl.tensor,
    sequence_stride: tl.tensor, token_stride: tl.tensor, row_stride: tl.tensor,
    N: tl.tensor, T: tl.tensor, R: tl.tensor, L: tl.tensor,
    PAGE: tl.constexpr, WRITTEN: tl.constexpr, PACKED: tl.constexpr, BLOCK_T: tl.constexpr,
    BLOCK_P: tl.constexpr,
) -> None:
    # fmt: on
    n, layer = tl.program_id(0).to(tl.int64), tl.program_id(1)
    index = (positions_ptr, rows_ptr, sequence_stride, token_stride, row_stride, N, T, R, L)
    home, _first, count, start, fault = find_sequence(
        index, ledger, layout, plan_ptr, fault_ptr, n, BLOCK_T, PAGE, WRITTEN, BLOCK_P
    )
    own = pick(ledgers, layer), ledger_stride, 1
    lacks = lacks_history(own, layout, n, home, start, count, PAGE, WRITTEN, BLOCK_P)
    tl.store(fault_ptr, n * FAULT_SPAN + UNWRITTEN, lacks)
    tl.store(refused_ptr + n * len(ledgers) + layer, (fault != 0) | lacks)


def refusals(store: Store, index: Index, ledgers: list[Tensor]) -> Tensor:
    """`[sequences, layers]`: whether each layer would refuse each sequence's write.

    The store gives their sizes and takes the fault. It has no ledger.
    """
    refused = index.positions.new_empty(index.sequences, len(ledgers), dtype=torch.bool)

    def launch() -> None:
        located = locate(store, index, written=False)
        _screen_ledgers[tuple(refused.shape)](
            *(tuple(ledger.contiguous() for ledger in ledgers), ledgers[0].shape[1], refused),
            **located,
            **table_options(located),
            **LAUNCH_OPTIONS,
        )

    launching_on(refused, launch)
    return refused
