"""Where a sequence's tokens lie in the buffers: in a row, around a ring, or in pages."""

from typing import Any, NamedTuple

import triton
import triton.language as tl


class Layout(NamedTuple):
    """A kernel argument. Whatever is None compiles to nothing."""

    table: Any  # [N, P], each sequence's pages
    table_row_stride: Any
    table_column_stride: Any
    held: Any  # [R, L], for a ring: 1 + each slot's position
    held_row_stride: Any
    held_slot_stride: Any
    window: Any
    stamps: Any  # [N, 2], contiguous


@triton.jit
def page_at(layout: Layout, sequence: tl.tensor, column: tl.tensor, mask: tl.tensor) -> tl.tensor:
    start = layout.table + sequence.to(tl.int64) * layout.table_row_stride
    return tl.load(start + column.to(tl.int64) * layout.table_column_stride, mask, 0)


@triton.jit
def held_at(layout: Layout, row: tl.tensor, slot: tl.tensor) -> tl.tensor:
    return layout.held + row * layout.held_row_stride + slot * layout.held_slot_stride


@triton.jit
def place(
    layout: Layout, home: tl.tuple, n: tl.tensor, mask: tl.tensor, PAGE: tl.constexpr
) -> tl.tuple:
    """The (row or page, slot) of positions base + n. A paged sequence's row is the table's."""
    row, base, L = home
    slot = n
    if layout.table is not None:
        n = n.to(tl.uint32)  # which divides in fewer instructions
        row, slot = page_at(layout, row, n // PAGE, mask).to(tl.int64), n % PAGE
    elif layout.held is not None:
        slot += (base % L).to(tl.int32)
        slot = tl.where(slot >= L, slot - L, slot)
    return row, slot.to(tl.int64)
