"""Gives each program its validated sequence: `find_sequence`.

In a decode step or a plain prefill, the first kernel's programs validate their own sequences, which
saves a launch. Other calls, varlen ones among them, first launch `cache_plan` to do it once.

A plan is int64 `[FIELDS, N + 1]`, followed by the writer of each row or page. Sequence N stands for
the tokens past the last offset of a varlen batch.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from safeops_kernels.args import Index, Pool
from safeops_kernels.cache.ledger import Ledger, lacks_history
from safeops_kernels.cache.paging import IndexArgs, Sequence, Sizes, oldest_seen, page_at
from safeops_kernels.cache.validate import (
    BAD_OFFSETS,
    BLOCK,
    PAGE_RANGE,
    SHARED_PAGE,
    UNWRITTEN,
    report,
    row_is_shared,
    validate_paged_decode,
    validate_sequence,
    with_fault,
)
from safeops_kernels.common.launch import entry_point
from safeops_kernels.common.varlen import is_bad_span

FIELDS = tl.constexpr(9)
OFFSET, LENGTH, ROW, BASE, FIRST, COUNT, START, FAULT, SHARED = map(tl.constexpr, range(9))


@triton.jit
def _field(plan: tl.tensor, N: tl.tensor, FIELD: tl.constexpr) -> tl.tensor:
    return plan + FIELD * (N.to(tl.int64) + 1)


@triton.jit
def write_sequence(plan: tl.tensor, N: tl.tensor, n: tl.tensor, seq: Sequence) -> None:
    for field in tl.static_range(len(seq)):  # ROW to FAULT are in the record's order
        tl.store(_field(plan, N, ROW + field) + n, seq[field])


@triton.jit
def hand_on(plan: tl.tensor, N: tl.tensor, n: tl.tensor, seq: Sequence) -> None:
    """Store all that `find_sequence` reads, in a plan that starts out uninitialised."""
    write_sequence(plan, N, n, seq)
    tl.store(_field(plan, N, SHARED) + n, 0)


@triton.jit
def _read_sequence(plan: tl.tensor, N: tl.tensor, n: tl.tensor) -> Sequence:
    plan += n
    row, base = tl.load(_field(plan, N, ROW)), tl.load(_field(plan, N, BASE))
    first = tl.load(_field(plan, N, FIRST)).to(tl.int32)
    count = tl.load(_field(plan, N, COUNT)).to(tl.int32)
    start = tl.load(_field(plan, N, START)).to(tl.int32)
    fault = tl.load(_field(plan, N, FAULT)).to(tl.int32)
    shared = tl.load(_field(plan, N, SHARED)) > 0
    fault = tl.where(((fault == 0) | (fault == UNWRITTEN)) & shared, SHARED_PAGE, fault)
    return Sequence(row, base, first, count, start, fault)


@triton.jit
def read_span(plan: tl.tensor, N: tl.tensor, n: tl.tensor) -> tl.tuple:
    """A varlen sequence's (offset, length), padding included."""
    offset = tl.load(_field(plan, N, OFFSET) + n)
    return offset, tl.load(_field(plan, N, LENGTH) + n).to(tl.int32)


@triton.jit
def find_sequence(
    index: IndexArgs, sizes: Sizes, ledger: Ledger, n: tl.tensor, BLOCK_P: tl.constexpr = BLOCK
) -> Sequence:
    """Sequence n. A bad one is reported, and has a count of 0 like one that is all padding."""
    if index.plan is not None:
        seq = _read_sequence(index.plan, sizes.N, n)
    elif index.table is not None:
        seq = validate_paged_decode(index, sizes, n, BLOCK_P)
    else:
        seq = validate_sequence(index, sizes, n, 0, sizes.T, index.BLOCK_T)
    fault = seq.fault
    if index.plan is None and index.rows is not None:  # noqa: SIM102 (known when compiling)
        if (seq.count > 0) & (fault == 0):
            fault = tl.where(row_is_shared(index, sizes, n, seq.row), SHARED_PAGE, fault)
    if index.plan is None and ledger is not None:
        lacks = lacks_history(ledger, index, sizes, n, with_fault(seq, fault), BLOCK_P)
        fault = tl.where(lacks, UNWRITTEN, fault)
    report(index, n, fault)
    count = tl.where(fault != 0, 0, seq.count)
    return Sequence(seq.row, seq.base, seq.first, count, seq.start, fault)


@triton.jit
def find_varlen_tile(
    plan: tl.tensor, N: tl.tensor, number: tl.tensor, WIDTH: tl.constexpr, BLOCK_M: tl.constexpr
) -> tl.tuple:
    """One of a varlen batch's tiles, as (sequence, tile within it, offset, length).

    A token takes WIDTH of a tile's rows. Sequence n's tiles start at offset · WIDTH // BLOCK_M + n,
    which leaves each enough, and needs no running sum.
    """
    passed = tl.zeros([BLOCK], tl.int32)
    for first in range(0, N + 1, BLOCK):
        others = first + tl.arange(0, BLOCK)
        offsets = tl.load(_field(plan, N, OFFSET) + others, others <= N, 0)
        passed += ((others <= N) & (offsets * WIDTH // BLOCK_M + others <= number)).to(tl.int32)
    n = tl.sum(passed).to(tl.int64) - 1
    offset, length = read_span(plan, N, n)
    return n, (number - offset * WIDTH // BLOCK_M - n).to(tl.int32), offset, length


def count_varlen_tiles(sequences: int, rows: int, block_m: int) -> int:
    """How many tiles `find_varlen_tile` numbers."""
    return rows // block_m + sequences + 1


@triton.jit
def _varlen_span(cu_seqlens: tl.tensor, n: tl.tensor, N: tl.tensor, T: tl.tensor) -> tl.tuple:
    """Sequence n's (offset, length, bad). If any offset is bad, sequence 0 gets all tokens."""
    faults = tl.zeros([BLOCK], tl.int32)
    for first in range(0, N + 1, BLOCK):
        i = first + tl.arange(0, BLOCK)
        begins, ends = tl.load(cu_seqlens + i, i <= N, 0), tl.load(cu_seqlens + i + 1, i < N, T)
        faults |= is_bad_span(i, begins, ends, T).to(tl.int32)
    bad = tl.max(faults) > 0
    begin, end = tl.load(cu_seqlens + n), tl.load(cu_seqlens + n + 1, n < N, T)
    begin = tl.where(bad, tl.where(n == 0, 0, T), begin)
    return begin.to(tl.int64), (tl.where(bad, T, end) - begin).to(tl.int32), bad


@triton.jit
def _claim(plan: tl.tensor, sizes: Sizes, n: tl.tensor, pages: tl.tensor, mask: tl.tensor) -> None:
    """Take rows or pages. Finding one taken marks both sequences, in whichever order they ran."""
    mask &= (pages >= 0) & (pages < sizes.num_pages)
    mine = tl.zeros_like(pages).to(tl.int64) + n
    writers = tl.atomic_xchg(_field(plan, sizes.N, FIELDS) + pages, mine + 1, mask)
    taken = mask & (writers > 0)
    tl.store(_field(plan, sizes.N, SHARED) + mine, 1, taken)
    tl.store(_field(plan, sizes.N, SHARED) + writers - 1, 1, taken)


# fmt: off
@entry_point
@triton.jit(do_not_specialize=Sizes._fields)
def cache_plan(
    cu_seqlens: tl.tensor,  # [N + 1], contiguous, or None
    index: IndexArgs, ledger: Ledger, sequence_stride: tl.tensor, token_stride: tl.tensor,
    row_stride: tl.tensor, N: tl.tensor, T: tl.tensor, num_pages: tl.tensor, capacity: tl.tensor,
) -> None:
    # fmt: on
    """Validate one sequence, and store it in `index.plan`, which starts as zeros."""
    sizes = Sizes(sequence_stride, token_stride, row_stride, N, T, num_pages, capacity)
    n, plan = tl.program_id(0).to(tl.int64), index.plan
    offset, length, bad = tl.zeros([], tl.int64), T, T < 0
    if cu_seqlens is not None:
        offset, length, bad = _varlen_span(cu_seqlens, n, N, T)
    tl.store(_field(plan, N, OFFSET) + n, offset)
    tl.store(_field(plan, N, LENGTH) + n, length)
    if bad:
        tl.store(_field(plan, N, FAULT) + n, BAD_OFFSETS, n == 0)
    elif n < N:
        seq = validate_sequence(index, sizes, n, offset, length, BLOCK)
        if index.table is not None:
            placed = (seq.count > 0) & ((seq.fault == 0) | (seq.fault == PAGE_RANGE))
            end = tl.where(placed, tl.cdiv(seq.start + seq.count, index.PAGE), 0)
            for first in range(tl.where(placed, seq.start // index.PAGE, 0), end, BLOCK):
                column = first + tl.arange(0, BLOCK)
                _claim(plan, sizes, n, page_at(index, n, column, column < end), column < end)
        elif index.rows is not None:
            _claim(plan, sizes, n, seq.row, seq.count > 0)
        fault = seq.fault
        if ledger is not None:
            fault = tl.where(lacks_history(ledger, index, sizes, n, seq, BLOCK), UNWRITTEN, fault)
        write_sequence(plan, N, n, with_fault(seq, fault))


@entry_point
@triton.jit(do_not_specialize=["N"])
def cache_plan_readers(index: IndexArgs, N: tl.tensor) -> None:
    """Once all written pages are claimed, mark each sequence whose history has one of them."""
    n = tl.program_id(0).to(tl.int64)
    seq = _read_sequence(index.plan, N, n)
    end = tl.where((seq.count > 0) & (seq.fault == 0), seq.start // index.PAGE, 0)
    writers = tl.zeros([BLOCK], tl.int64)
    for first in range(oldest_seen(index, seq.start) // index.PAGE, end, BLOCK):
        column = first + tl.arange(0, BLOCK)
        pages = page_at(index, n, column, column < end)
        writers |= tl.load(_field(index.plan, N, FIELDS) + pages, column < end, 0)
    tl.store(_field(index.plan, N, SHARED) + n, 1, tl.max(writers) > 0)


class KernelIndex(NamedTuple):
    """All that a kernel needs to call `find_sequence`."""

    args: IndexArgs
    sizes: Sizes
    ledger: Ledger | None

    @property
    def keywords(self) -> dict[str, Any]:
        return {"index": self.args, "ledger": self.ledger, **self.sizes._asdict()}

    @property
    def pages_to_validate(self) -> int:
        """The width of the page table, if programs validate their own sequences; or else 0."""
        table, plan = self.args.table, self.args.plan
        return 0 if table is None or plan is not None else int(table.shape[1])


def prepare_index(pool: Pool, index: Index, *, read_only: bool = False) -> KernelIndex:
    """Launches `cache_plan` if the call needs it."""
    positions, rows, table, held = index.positions, index.rows, index.page_table, pool.held
    length, varlen = positions.shape[1], index.cu_seqlens is not None
    plan = None
    if varlen or (length > 1 and (table is not None or pool.window is not None)):
        size = FIELDS.value * (index.sequences + 1) + pool.num_pages
        plan = positions.new_zeros(size, dtype=torch.int64)
    args = IndexArgs(
        positions=positions,
        rows=rows,
        table=table,
        table_row_stride=None if table is None else table.stride(0),
        table_column_stride=None if table is None else table.stride(1),
        held=held,
        held_row_stride=None if held is None else held.stride(0),
        held_slot_stride=None if held is None else held.stride(1),
        window=pool.window,
        stamps=None if index.stamps is None else index.stamps.contiguous(),
        plan=plan,
        fault=pool.fault,
        PAGE=tl.constexpr(0 if table is None else pool.page_size),
        READ_ONLY=tl.constexpr(int(read_only)),
        VARLEN=tl.constexpr(int(varlen)),
        BLOCK_T=tl.constexpr(1 if length == 1 or plan is not None else 512),
    )
    sizes = Sizes(
        sequence_stride=0 if varlen else positions.stride(0),
        token_stride=positions.stride(1),
        row_stride=0 if rows is None else rows.stride(0),
        N=index.sequences,
        T=length,
        num_pages=pool.num_pages,
        capacity=pool.capacity(index),
    )
    ledger = None if pool.ledger is None else Ledger(pool.ledger, *pool.ledger.stride())
    prepared = KernelIndex(args, sizes, ledger)
    if plan is not None:
        cu_seqlens = None if index.cu_seqlens is None else index.cu_seqlens.contiguous()
        cache_plan[(sizes.N + 1,)](cu_seqlens, **prepared.keywords)
        if table is not None and not read_only:
            cache_plan_readers[(sizes.N,)](args, sizes.N)
    return prepared
