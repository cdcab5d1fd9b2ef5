"""Checks one index against many layers' states in one launch, before any layer runs."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from safeops_kernels.cache.layout import Layout
from safeops_kernels.cache.locate import FAULT_SPAN, find_sequence, locate
from safeops_kernels.cache.plan import INDEX_SCALARS
from safeops_kernels.cache.problem import Index, Progress, Store
from safeops_kernels.cache.screen import pick
from safeops_kernels.common.primitives import LAUNCH_OPTIONS, launching_on
from safeops_kernels.state.advance import step_fault


# fmt: off
@triton.jit(do_not_specialize=INDEX_SCALARS)
def _screen_states(
    next_positions: tl.tuple, last_stamps: tl.tuple, refused_ptr: tl.tensor,
    plan_ptr: tl.tensor, fault_ptr: tl.tensor, ledger: tl.tuple, layout: Layout,
    positions_ptr: tl.tensor, rows_ptr: tl.tensor,
    sequence_stride: tl.tensor, token_stride: tl.tensor, row_stride: tl.tensor,
    N: tl.tensor, T: tl.tensor, R: tl.tensor, L: tl.tensor,
    PAGE: tl.constexpr, WRITTEN: tl.constexpr, PACKED: tl.constexpr, BLOCK_T: tl.constexpr,
) -> None:
    # fmt: on
    n, layer = tl.program_id(0).to(tl.int64), tl.program_id(1)
    index = (positions_ptr, rows_ptr, sequence_stride, token_stride, row_stride, N, T, R, L)
    home, _first, count, start, fault = find_sequence(
        index, ledger, layout, plan_ptr, fault_ptr, n, BLOCK_T, PAGE, WRITTEN
    )
    next_ptr, stamp_ptr = pick(next_positions, layer) + home[0], pick(last_stamps, layer) + home[0]
    own_fault = step_fault(layout, n, next_ptr, stamp_ptr, start, count)
    tl.store(fault_ptr, n * FAULT_SPAN + own_fault, own_fault != 0)
    tl.store(refused_ptr + n * len(next_positions) + layer, (fault | own_fault) != 0)


def refusals(store: Store, index: Index, progress: list[Progress]) -> Tensor:
    """`[sequences, layers]`: whether each layer would refuse each sequence."""
    refused = index.positions.new_empty(index.sequences, len(progress), dtype=torch.bool)
    columns = [tuple(x.contiguous() for x in column) for column in zip(*progress, strict=True)]

    def launch() -> None:
        _screen_states[tuple(refused.shape)](
            *columns, refused, **locate(store, index, written=False), **LAUNCH_OPTIONS
        )

    launching_on(refused, launch)
    return refused
