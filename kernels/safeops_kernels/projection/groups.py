"""y[rows of group g] = x[rows of group g] · W_gᵀ, as the experts of a mixture need it.

The groups' sizes stay on the device, so a CUDA graph can hold the launch. The grid has a program
for the most tiles that any sizes could need, and those left over end at once.
"""

import triton
import triton.language as tl

from safeops_kernels.common.launch import entry_point
from safeops_kernels.common.primitives import dot, narrow, offsets


@triton.jit
def _find_tile(
    ends: tl.tensor, G: tl.constexpr, BLOCK_G: tl.constexpr, BLOCK_M: tl.constexpr
) -> tl.tuple:
    """This program's group, the first row of its tile, and the end of that group's rows."""
    g, tile = tl.arange(0, BLOCK_G), tl.program_id(0)
    end, start = tl.load(ends + g, g < G, 0), tl.load(ends + g - 1, (g > 0) & (g < G), 0)
    tiles = tl.cdiv(end - start, BLOCK_M)
    before = tl.cumsum(tiles, 0) - tiles
    is_own = (before <= tile) & (tile < before + tiles)
    first = tl.sum(tl.where(is_own, start + (tile - before) * BLOCK_M, 0), 0)
    return tl.sum(tl.where(is_own, g, 0), 0), first, tl.sum(tl.where(is_own, end, 0), 0)


# fmt: off
@entry_point
@triton.jit
def project_groups_gemm(
    x: tl.tensor, weight: tl.tensor, ends: tl.tensor, y: tl.tensor,  # weight is [G, N, K]
    STRIDE_G: tl.constexpr, STRIDE_N: tl.constexpr, STRIDE_K: tl.constexpr,
    G: tl.constexpr, N: tl.constexpr, K: tl.constexpr,
    BLOCK_G: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
) -> None:
    # fmt: on
    """It finds yᵀ, because in a decode step a group has few rows."""
    group, first, end = _find_tile(ends, G, BLOCK_G, BLOCK_M)
    if first >= end:
        return
    m, k = first + tl.arange(0, BLOCK_M), tl.arange(0, BLOCK_K)
    n = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)
    weight += group.to(tl.int64) * STRIDE_G + offsets(n, STRIDE_N, k, STRIDE_K)
    x += offsets(m, K, k, 1)
    total = tl.zeros([BLOCK_N, BLOCK_M], tl.float32)
    for done in range(0, K, BLOCK_K):
        inside = (done + k < K)[None, :]
        w = tl.load(weight, (n < N)[:, None] & inside, 0.0)
        total = dot(w, tl.trans(tl.load(x, (m < end)[:, None] & inside, 0.0)), total)
        weight, x = weight + BLOCK_K * STRIDE_K, x + BLOCK_K
    inside = (n < N)[:, None] & (m < end)[None, :]
    tl.store(y + offsets(n, 1, m, N), narrow(total, y.dtype.element_ty), inside)
