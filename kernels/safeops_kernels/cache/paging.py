"""Where a sequence's tokens lie in a cache: in a row, around a ring, or in pages."""

from typing import Any, NamedTuple

import triton
import triton.language as tl


class IndexArgs(NamedTuple):
    """A cache index as a kernel takes it. Code for a field that is None compiles to nothing.

    Pass it on as an argument. Assigning it to a variable would turn its constants into tensors.
    """

    positions: Any  # [B, T]
    rows: Any  # [N]
    table: Any  # [N, pages a sequence]: the page table, which vLLM calls a block table
    table_row_stride: Any
    table_column_stride: Any
    held: Any  # [rows, slots], for a ring: 1 + each slot's position
    held_row_stride: Any
    held_slot_stride: Any
    window: Any
    stamps: Any  # [N, 2], contiguous
    plan: Any  # see plan.py; without one, each program validates its own sequence
    fault: Any  # [1]
    PAGE: tl.constexpr  # slots in a page, or 0 without pages
    READ_ONLY: tl.constexpr  # the call only attends, so the cache must hold its own positions too
    VARLEN: tl.constexpr
    BLOCK_T: tl.constexpr  # positions that a program validates at a time


class Sizes(NamedTuple):
    """The index's numbers that mustn't cause a compilation when they change.

    Triton specialises on every int inside a tuple. So kernels take these one by one, under
    `do_not_specialize`, and make the record themselves.
    """

    sequence_stride: Any  # of positions, like token_stride
    token_stride: Any
    row_stride: Any
    N: Any  # sequences
    T: Any
    num_pages: Any  # or rows
    capacity: Any  # the slots that one sequence has


class Sequence(NamedTuple):
    """A validated sequence. Its live tokens are `first` to `first + count − 1` of the call's."""

    row: Any  # in a paged cache, of the page table
    base: Any  # positions count from here, so that they fit in 32 bits. It is 0 except in a ring
    first: Any
    count: Any
    start: Any  # the first live token's position
    fault: Any


@triton.jit
def page_at(index: IndexArgs, row: tl.tensor, column: tl.tensor, mask: tl.tensor) -> tl.tensor:
    start = index.table + row.to(tl.int64) * index.table_row_stride
    return tl.load(start + column.to(tl.int64) * index.table_column_stride, mask, 0)


@triton.jit
def held_at(index: IndexArgs, row: tl.tensor, slot: tl.tensor) -> tl.tensor:
    return index.held + row * index.held_row_stride + slot * index.held_slot_stride


@triton.jit
def oldest_seen(index: IndexArgs, position: tl.tensor) -> tl.tensor:
    """The first position in a query's sliding window."""
    return 0 if index.window is None else tl.maximum(position - index.window + 1, 0)


@triton.jit
def slot_of(
    index: IndexArgs, sizes: Sizes, seq: Sequence, n: tl.tensor, mask: tl.tensor
) -> tl.tuple:
    """The (row or page, slot) of positions `seq.base + n`."""
    page, slot = seq.row, n
    if index.table is not None:
        n = n.to(tl.uint32)  # which divides in fewer instructions
        page, slot = page_at(index, seq.row, n // index.PAGE, mask).to(tl.int64), n % index.PAGE
    elif index.held is not None:
        slot += (seq.base % sizes.capacity).to(tl.int32)
        slot = tl.where(slot >= sizes.capacity, slot - sizes.capacity, slot)
    return page, slot.to(tl.int64)
