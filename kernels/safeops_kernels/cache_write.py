"""keys[row, position] ← k and values[row, position] ← v, for the live tokens of good sequences."""

import triton
import triton.language as tl
from torch import Tensor

from safeops_kernels import hardware
from safeops_kernels.cache_index import INDEX_SCALARS, index_arguments, locate
from safeops_kernels.hardware import cdiv, next_power_of_2
from safeops_kernels.primitives import LAUNCH_OPTIONS

TILE_ELEMENTS = 4096
PROGRAMS_PER_MULTIPROCESSOR = 8


@triton.jit
def _vectors(
    x: tl.tensor, strides: tl.tuple, b: tl.tensor, t: tl.tensor, h: tl.tensor, d: tl.tensor
) -> tl.tensor:
    """Pointers to x[b, t[m], h[m], d]."""
    starts = x + b * strides[0] + t * strides[1] + h * strides[2]
    return starts[:, None] + d.to(tl.int64)[None, :] * strides[3]


@triton.jit(do_not_specialize=[*INDEX_SCALARS, "workers"])
def _write(
    k_ptr: tl.tensor,  # [B, T, H, D], like v
    v_ptr: tl.tensor,
    keys_ptr: tl.tensor,  # [R, L, H, D], like values
    values_ptr: tl.tensor,
    k_strides: tl.tuple,
    v_strides: tl.tuple,
    keys_strides: tl.tuple,
    values_strides: tl.tuple,
    workers: tl.tensor,  # programs per sequence
    fault_ptr: tl.tensor,
    positions_ptr: tl.tensor,
    rows_ptr: tl.tensor,
    sequence_stride: tl.tensor,
    token_stride: tl.tensor,
    row_stride: tl.tensor,
    B: tl.tensor,
    T: tl.tensor,
    R: tl.tensor,
    L: tl.tensor,
    H: tl.constexpr,
    D: tl.constexpr,
    BLOCK_T: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> None:
    b = (tl.program_id(0) // workers).to(tl.int64)
    worker = tl.program_id(0) % workers
    index = (positions_ptr, rows_ptr, sequence_stride, token_stride, row_stride, B, T)
    row, first, count, start, _ = locate(index, fault_ptr, b, R, L, BLOCK_T)

    d = tl.arange(0, BLOCK_D)
    vectors = count.to(tl.int64) * H
    for block in range(worker, tl.cdiv(vectors, BLOCK_M).to(tl.int32), workers):
        m = tl.cast(block, tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)
        t, h = m // H, m % H
        live = (m < vectors)[:, None] & (d < D)[None, :]
        k = tl.load(_vectors(k_ptr, k_strides, b, first + t, h, d), live)
        v = tl.load(_vectors(v_ptr, v_strides, b, first + t, h, d), live)
        tl.store(_vectors(keys_ptr, keys_strides, row, start + t, h, d), k, live)
        tl.store(_vectors(values_ptr, values_strides, row, start + t, h, d), v, live)


def write(
    keys: Tensor,
    values: Tensor,
    fault: Tensor,
    k: Tensor,
    v: Tensor,
    positions: Tensor,
    rows: Tensor | None,
) -> None:
    batch, length, heads, head_dim = k.shape
    block_d = next_power_of_2(head_dim)
    block_m = TILE_ELEMENTS // max(block_d, 32)
    # Each worker checks the whole sequence's positions, so their number must not grow with T.
    programs = PROGRAMS_PER_MULTIPROCESSOR * hardware.describe(k.device).multiprocessors
    workers = min(cdiv(length * heads, block_m), cdiv(programs, batch))
    with hardware.device_of(k):
        _write[(batch * workers,)](
            *(k, v, keys, values),
            *(x.stride() for x in (k, v, keys, values)),
            workers,
            **index_arguments(keys, fault, positions, rows),
            H=heads,
            D=head_dim,
            BLOCK_M=block_m,
            BLOCK_D=block_d,
            **LAUNCH_OPTIONS,
        )
