"""Launches the projections of one input. Every tensor is contiguous, and of one 16-bit dtype."""

from torch import Tensor

from safeops_kernels.common import hardware
from safeops_kernels.common.hardware import cdiv, next_power_of_2
from safeops_kernels.common.launch import launcher
from safeops_kernels.projection.few_rows import project_gemm, project_gemv
from safeops_kernels.projection.groups import project_groups_gemm

GEMV_TILE, GEMV_COLUMNS = 4096, 2048
GEMM_ROWS, GEMM_COLUMNS = 64, 128  # of a weight's tile


@launcher
def project(x: Tensor, weights: tuple[Tensor, ...], ys: tuple[Tensor, ...]) -> None:
    """x has up to 64 rows."""
    (rows, width), sizes = x.shape, tuple(len(weight) for weight in weights)
    block_k = min(next_power_of_2(width), GEMV_COLUMNS) if rows == 1 else GEMM_COLUMNS
    block_n = GEMV_TILE // block_k if rows == 1 else GEMM_ROWS
    programs = sum(cdiv(size, block_n) for size in sizes)
    tile = {"K": width, "BLOCK_N": block_n, "BLOCK_K": block_k}
    if rows == 1:
        project_gemv[(programs,)](x, weights, ys, sizes, **tile)
        return
    # A program that has a multiprocessor to itself must keep more loads in flight.
    gpu = hardware.describe(x.device)
    stages = 6 if gpu.fits_large_tiles and programs <= gpu.multiprocessors else 3
    project_gemm[(programs,)](
        x, weights, ys, sizes, M=rows, BLOCK_M=32 if rows <= 32 else 64, num_stages=stages, **tile
    )


@launcher
def project_groups(x: Tensor, weight: Tensor, ends: Tensor, y: Tensor) -> None:
    """They may be of float32 too, and the weight may have any strides."""
    rows, (groups, size, width) = len(x), weight.shape
    block_m, block_n, block_k = (16, 64, 128) if rows <= 16 * groups else (64, 128, 64)
    if x.element_size() > 2:
        block_k //= 4
    project_groups_gemm[cdiv(rows, block_m) + min(groups, rows), cdiv(size, block_n)](
        *(x, weight, ends, y, *weight.stride(), groups, size, width),
        *(next_power_of_2(groups), block_m, block_n, block_k),
    )
