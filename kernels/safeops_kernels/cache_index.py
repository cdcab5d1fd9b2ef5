"""Reads and checks one sequence's part of a cache index, on the device.

A good sequence is a run of live tokens first..first + count − 1, at positions start,
start + 1, ..., in a row that no other live sequence uses. Every program checks for itself, so a
bad index needs neither a host sync nor a launch of its own.
"""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from safeops_kernels import faults
from safeops_kernels.primitives import offsets

FAULT_SPAN = tl.constexpr(faults.FAULT_SPAN)
POSITION_RANGE = tl.constexpr(faults.Fault.POSITION_RANGE.value)
NOT_CONSECUTIVE = tl.constexpr(faults.Fault.NOT_CONSECUTIVE.value)
ROW_RANGE = tl.constexpr(faults.Fault.ROW_RANGE.value)
SHARED_ROW = tl.constexpr(faults.Fault.SHARED_ROW.value)

# Kernel arguments whose values must not select a new compilation.
INDEX_SCALARS = ["sequence_stride", "token_stride", "row_stride", "B", "T", "R", "L"]


@triton.jit
def _row_is_shared(index: tl.tuple, b: tl.tensor, row: tl.tensor) -> tl.tensor:
    """Whether a live sequence other than b has this row."""
    positions_ptr, rows_ptr, sequence_stride, token_stride, row_stride, B, T = index
    shared = 0
    for first_other in range(0, B, 128):
        other = first_other + tl.arange(0, 128)
        other_row = tl.load(rows_ptr + other.to(tl.int64) * row_stride, other < B, -1)
        same = (other_row == row) & (other != b) & (other < B)
        if tl.max(same.to(tl.int32)) > 0:
            latest = tl.full([128, 8], -1, positions_ptr.dtype.element_ty)
            for first_token in range(0, T, 8):
                t = first_token + tl.arange(0, 8)
                tile = positions_ptr + offsets(other, sequence_stride, t, token_stride)
                latest = tl.maximum(latest, tl.load(tile, same[:, None] & (t < T)[None, :], -1))
            shared |= (tl.max(latest) >= 0).to(tl.int32)
    return shared > 0


@triton.jit
def locate(
    index: tl.tuple,
    fault_ptr: tl.tensor,
    b: tl.tensor,
    R: tl.tensor,
    L: tl.tensor,
    BLOCK_T: tl.constexpr,
) -> tl.tuple:
    """Sequence b's (row, first, count, start, bad) in a cache of R rows and L slots.

    A bad sequence is recorded at fault_ptr, and has a count of 0 like one that is all padding.
    """
    positions_ptr, rows_ptr, sequence_stride, token_stride, row_stride, _, T = index
    b = b.to(tl.int64)
    row = b if rows_ptr is None else tl.load(rows_ptr + b * row_stride).to(tl.int64)

    counts = tl.zeros([BLOCK_T], tl.int32)
    firsts, lasts = counts + T, counts - 1
    lows, highs = counts + L, counts - T  # of position − t, which is one number in a good run
    for first_token in range(0, T, BLOCK_T):
        t = first_token + tl.arange(0, BLOCK_T)
        p = tl.load(positions_ptr + b * sequence_stride + t.to(tl.int64) * token_stride, t < T, -1)
        live = p >= 0
        shift = tl.minimum(p, L).to(tl.int32) - t
        counts += live.to(tl.int32)
        firsts = tl.where(live, tl.minimum(firsts, t), firsts)
        lasts = tl.where(live, t, lasts)
        lows = tl.where(live, tl.minimum(lows, shift), lows)
        highs = tl.where(live, tl.maximum(highs, tl.where(p >= L, L, shift)), highs)
    count, first, last = tl.sum(counts), tl.min(firsts), tl.max(lasts)
    low, high = tl.min(lows), tl.max(highs)

    fault = 0
    if rows_ptr is not None:
        if count > 0:
            fault = tl.where(_row_is_shared(index, b, row), SHARED_ROW, fault)
        fault = tl.where((row < 0) | (row >= R), ROW_RANGE, fault)
    fault = tl.where((low != high) | (last - first + 1 != count), NOT_CONSECUTIVE, fault)
    fault = tl.where(high == L, POSITION_RANGE, fault)
    bad = (count > 0) & (fault != 0)
    tl.store(fault_ptr, b * FAULT_SPAN + fault, bad)
    return row, first, tl.where(bad, 0, count), low + first, bad


def index_arguments(
    keys: Tensor, fault: Tensor, positions: Tensor, rows: Tensor | None
) -> dict[str, Any]:
    """The arguments that a kernel hands to `locate`, for positions [B, T]."""
    batch, length = positions.shape
    return {
        "fault_ptr": fault,
        "positions_ptr": positions,
        "rows_ptr": rows,
        "sequence_stride": positions.stride(0),
        "token_stride": positions.stride(1),
        "row_stride": 0 if rows is None else rows.stride(0),
        "B": batch,
        "T": length,
        "R": keys.shape[0],
        "L": keys.shape[1],
        "BLOCK_T": 1 if length == 1 else 512,
    }
