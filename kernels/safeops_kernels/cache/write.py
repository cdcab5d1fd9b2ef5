"""Stores k and v at their positions, for the live tokens of good sequences."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from safeops_kernels.cache.buffers import Buffer, buffers, quantise, scales_at, vectors_at
from safeops_kernels.cache.layout import Layout, held_at, place
from safeops_kernels.cache.ledger import STAMPS, entry_at, record_write, stamp_of
from safeops_kernels.cache.locate import Located, find_sequence, table_options
from safeops_kernels.cache.plan import FIELDS, INDEX_SCALARS, count_packed_tiles, find_tile, hand_on
from safeops_kernels.cache.problem import Store
from safeops_kernels.common import hardware
from safeops_kernels.common.hardware import cdiv, next_power_of_2
from safeops_kernels.common.primitives import LAUNCH_OPTIONS

TILE_ELEMENTS = 4096
PROGRAMS_PER_MULTIPROCESSOR = 8


@triton.jit
def _vectors(
    x: tl.tensor, strides: tl.tuple, b: tl.tensor, t: tl.tensor, h: tl.tensor, d: tl.tensor
) -> tl.tensor:
    """Pointers to x[b, t[m], h[m], d]."""
    starts = x + b * strides[0] + t * strides[1] + h * strides[2]
    return starts[:, None] + d.to(tl.int64)[None, :] * strides[3]


@triton.jit
def _store(
    buffer: Buffer, x: tl.tensor, at: tl.tuple, d: tl.tensor, live: tl.tensor, mask: tl.tensor
) -> None:
    row, slot, h = at
    if buffer.scales is not None:
        x, scale = quantise(x)
        tl.store(scales_at(buffer, row, slot, h), scale, live)
    tl.store(vectors_at(buffer, row, slot, h, d), x, mask)


@triton.jit(do_not_specialize=[*INDEX_SCALARS, "workers"])
def _write(
    k_ptr: tl.tensor,  # [B, T, H, D], like v
    v_ptr: tl.tensor,
    keys: Buffer,
    values: Buffer,
    k_strides: tl.tuple,
    v_strides: tl.tuple,
    workers: tl.tensor,  # programs per sequence, or in all if packed
    new_plan_ptr: tl.tensor,  # to fill in, or None if there is a plan
    fault_ptr: tl.tensor,
    plan_ptr: tl.tensor,
    ledger: tl.tuple,
    layout: Layout,
    positions_ptr: tl.tensor,
    rows_ptr: tl.tensor,
    sequence_stride: tl.tensor,
    token_stride: tl.tensor,
    row_stride: tl.tensor,
    N: tl.tensor,
    T: tl.tensor,
    R: tl.tensor,
    L: tl.tensor,
    PAGE: tl.constexpr,
    WRITTEN: tl.constexpr,
    PACKED: tl.constexpr,
    BLOCK_T: tl.constexpr,
    BLOCK_P: tl.constexpr,
    H: tl.constexpr,
    D: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> None:
    b = (tl.program_id(0) // workers).to(tl.int64)
    sequence, worker, offset = b, tl.program_id(0) % workers, 0
    if PACKED:
        sequence, worker, offset, _ = find_tile(plan_ptr, N, worker, H, BLOCK_M)
    index = (positions_ptr, rows_ptr, sequence_stride, token_stride, row_stride, N, T, R, L)
    found = find_sequence(
        index, ledger, layout, plan_ptr, fault_ptr, sequence, BLOCK_T, PAGE, WRITTEN, BLOCK_P
    )
    home, first, count, start, _fault = found

    d = tl.arange(0, BLOCK_D)
    vectors = count.to(tl.int64) * H
    for block in range(worker, tl.cdiv(vectors, BLOCK_M).to(tl.int32), workers):
        m = tl.cast(block, tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)
        t, h, live = m // H, m % H, m < vectors
        mask = live[:, None] & (d < D)[None, :]
        k = tl.load(_vectors(k_ptr, k_strides, b, offset + first + t, h, d), mask, 0.0)
        v = tl.load(_vectors(v_ptr, v_strides, b, offset + first + t, h, d), mask, 0.0)
        row, slot = place(layout, home, start + t, live, PAGE)
        _store(keys, k, (row, slot, h), d, live, mask)
        _store(values, v, (row, slot, h), d, live, mask)
        if layout.held is not None:
            tl.store(held_at(layout, row, slot), home[1] + start + t + 1, live & (h == 0))
        if ledger is not None:
            stamp = stamp_of(layout, sequence, home[1] + start + t, count > 0)
            tl.store(entry_at(ledger, row, slot + STAMPS), stamp, live & (h == 0))

    if worker == 0:
        if ledger is not None:
            record_write(ledger, layout, home, start, count, R, PAGE)
        if new_plan_ptr is not None:
            hand_on(new_plan_ptr, N, sequence, found)


def write(store: Store, located: Located, k: Tensor, v: Tensor) -> Located:
    """Returns `located` with a plan, so that an attend after this needn't examine the index."""
    batch, length, heads, head_dim = k.shape
    block_d = next_power_of_2(head_dim)
    block_m = TILE_ELEMENTS // max(block_d, 32)
    if located["PACKED"]:
        workers = count_packed_tiles(located["N"], length * heads, block_m)
    else:
        # Each worker may check all of a sequence's positions, so their number mustn't grow with T.
        programs = PROGRAMS_PER_MULTIPROCESSOR * hardware.describe(k.device).multiprocessors
        workers = min(cdiv(length * heads, block_m), cdiv(programs, batch))
    plan = None
    if located["plan_ptr"] is None:
        plan = k.new_empty(FIELDS.value * (batch + 1), dtype=torch.int64)
    with hardware.device_of(k):
        _write[(batch * workers,)](
            *(k, v, *buffers(store), k.stride(), v.stride(), workers, plan),
            **located,
            **table_options(located),
            H=heads,
            D=head_dim,
            BLOCK_M=block_m,
            BLOCK_D=block_d,
            **LAUNCH_OPTIONS,
        )
    return located if plan is None else located | {"plan_ptr": plan}
