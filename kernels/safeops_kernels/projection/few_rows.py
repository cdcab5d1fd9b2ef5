"""y_i = x · W_iᵀ for several weights in one launch, where x has few rows.

Each launch takes microseconds to reach the memory's speed, which is most of a small projection's
time. So the projections of one input, such as q, k and v, share a launch. A program reads a few
whole rows of one weight.
"""

import triton
import triton.language as tl

from safeops_kernels.common.launch import entry_point
from safeops_kernels.common.primitives import dot, narrow, offsets


@triton.jit
def _find_block(
    weights: tl.tuple, ys: tl.tuple, sizes: tl.tuple, BLOCK_N: tl.constexpr
) -> tl.tuple:
    """This program's weight, its result, their size N, and the rows of the weight to read."""
    weight, y, N, block = weights[0], ys[0], tl.cast(sizes[0], tl.int32), tl.program_id(0)
    left = block
    for i in tl.static_range(1, len(weights)):
        left -= tl.cdiv(sizes[i - 1], BLOCK_N)
        if left >= 0:
            weight, y, N, block = weights[i], ys[i], tl.cast(sizes[i], tl.int32), left
    return weight, y, N, block * BLOCK_N + tl.arange(0, BLOCK_N)


# fmt: off
@entry_point
@triton.jit
def project_gemv(
    x: tl.tensor, weights: tl.tuple, ys: tl.tuple, sizes: tl.tuple,  # [K], [N, K] and [N]
    K: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
) -> None:
    # fmt: on
    weight, y, N, n = _find_block(weights, ys, sizes, BLOCK_N)
    k = tl.arange(0, BLOCK_K)
    weight += offsets(n, K, k, 1)
    total = tl.zeros([BLOCK_N, BLOCK_K], tl.float32)
    for first in tl.range(0, K, BLOCK_K, loop_unroll_factor=4):
        inside = (n < N)[:, None] & (first + k < K)[None, :]
        w = tl.load(weight + first, inside, 0.0, eviction_policy="evict_first")
        total += w.to(tl.float32) * tl.load(x + first + k, first + k < K, 0.0).to(tl.float32)
    tl.store(y + n, narrow(tl.sum(total, 1), y.dtype.element_ty), n < N)


# fmt: off
@entry_point
@triton.jit(do_not_specialize=["M"])
def project_gemm(
    x: tl.tensor, weights: tl.tuple, ys: tl.tuple, sizes: tl.tuple,  # [M, K], [N, K] and [M, N]
    M: tl.tensor, K: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
) -> None:
    # fmt: on
    """It finds yᵀ, because Hopper's matrix instructions take 64 rows or more, but few columns."""
    weight, y, N, n = _find_block(weights, ys, sizes, BLOCK_N)
    m, k = tl.arange(0, BLOCK_M), tl.arange(0, BLOCK_K)
    weight += offsets(n, K, k, 1)
    x += offsets(m, K, k, 1)
    total = tl.zeros([BLOCK_N, BLOCK_M], tl.float32)
    for first in range(0, K, BLOCK_K):
        inside = (first + k < K)[None, :]
        w = tl.load(weight + first, (n < N)[:, None] & inside, 0.0)
        total = dot(w, tl.trans(tl.load(x + first, (m < M)[:, None] & inside, 0.0)), total)
    inside = (n < N)[:, None] & (m < M)[None, :]
    tl.store(y + offsets(n, 1, m, N), narrow(total, y.dtype.element_ty), inside)
