"""What the delta rule needs of each chunk that doesn't depend on the state, for all chunks at once.

A token writes β times its error e, which within a chunk depends on the errors before it:

    e_i = v_i − lead_i Sᵀ k_i − Σ_{j<i} L_ij e_j          L_ij = decay_ij k_i·k_j β_j

So E = M (V − lead · K S), with M = (I + L)⁻¹. The queries read those errors through
A_ij = scale · decay_ij q_i·k_j β_j for j ≤ i, so the sweeps also get the product A M.
"""

import triton
import triton.language as tl

from safeops_kernels.common.primitives import LOG2_E, dot, given, narrow, only_if
from safeops_kernels.delta.chunks import (
    BETA,
    LEAD,
    LOG_LEAD,
    NUMBERING_SIZES,
    WRITE,
    decay_from,
    find_chunk,
    gate_at,
    matrix_at,
    unit_of,
)
from safeops_kernels.linear.decay import FORGETS_ALL
from safeops_kernels.linear.tokens import Tokens, head_of, load_chunk, window

# A repeated key damps the state by 2 − β a token. Past this β, L's rounding outweighs that.
UNDAMPED = tl.constexpr(2 - 2**-8)


@triton.jit
def _invert(L: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """(I + L)⁻¹ for a lower L, whose diagonal is ignored, by Gauss–Jordan elimination.

    The diagonal blocks double in size. With M their inverse, X is −I − M on them and −M L
    below. So one product joins each pair, and X stays small. The series in powers of L takes more
    products, and its terms grow like binomial coefficients when keys repeat.
    """
    C: tl.constexpr = L.shape[0]
    tl.static_assert(C <= 64)
    c = tl.arange(0, C)
    own = c[:, None] == c[None, :]
    X = tl.where(own, -2.0, -L)
    for level in tl.static_range(6):
        if C >> level > 1:
            block, rounded = c >> level, X.to(dtype)
            X = dot(tl.where((block ^ 1)[:, None] == block[None, :], rounded, 0.0), rounded, X)
    return tl.where(own, 1.0, -X)


@triton.jit
def _refine(L: tl.tensor, M: tl.tensor) -> tl.tensor:
    """One Newton step towards (I + L)⁻¹, from a float16 M and with all of L's digits."""
    c = tl.arange(0, L.shape[0])
    L = tl.where(c[None, :] < c[:, None], L, 0.0)
    high = L.to(M.dtype)
    missed = M.to(tl.float32) - tl.where(c[:, None] == c[None, :], 1.0, 0.0)
    missed = dot((L - high.to(tl.float32)).to(M.dtype), M, dot(high, M, missed))
    return dot(M, (-missed).to(M.dtype), M.to(tl.float32))


@triton.jit
def _store_matrices(
    matrices: tl.tensor,
    slot: tl.tensor,
    q: tl.tensor,
    k: tl.tensor,
    g: tl.tensor,
    betas: tl.tensor,
    scale: tl.tensor,
    REFINE: tl.constexpr,
) -> None:
    """M and A M, for one chunk."""
    C: tl.constexpr = k.shape[0]
    c = tl.arange(0, C)
    # float16 has 3 bits more than bfloat16. L and M are of order 1, and A is made so.
    fine: tl.constexpr = tl.float32 if k.dtype == tl.float32 else tl.float16
    weights = decay_from(g[None, :], g[:, None], c[None, :] <= c[:, None]) * betas[None, :]
    A = dot(q, tl.trans(k)) * weights
    largest = tl.maximum(tl.max(tl.abs(A), 1), 2.0**-100)[:, None]
    A = (A * (1 / largest)).to(fine)
    L = dot(k, tl.trans(k)) * weights
    M = _invert(L, fine)
    if REFINE:
        M = _refine(L, M.to(fine))
    tl.store(matrix_at(matrices, 2 * slot, C, C), narrow(M, k.dtype))
    AM = narrow(dot(A, M.to(fine)) * (largest * (scale / unit_of(betas, k.dtype))), k.dtype)
    tl.store(matrix_at(matrices, 2 * slot + 1, C, C), AM)


@triton.jit(do_not_specialize=[*NUMBERING_SIZES, *(f"{x}_{y}" for x in "gb" for y in "bth")])
def solve(
    plan: tl.tensor,
    T: tl.tensor,
    N: tl.tensor,
    H: tl.tensor,
    chunks: tl.tensor,
    group: tl.tensor,
    qs: Tokens,
    ks: Tokens,
    log_decay: tl.tensor,  # [B, T, H], like beta. It may be absent
    g_b: tl.int64,
    g_t: tl.int64,
    g_h: tl.int64,
    beta: tl.tensor,
    b_b: tl.int64,
    b_t: tl.int64,
    b_h: tl.int64,
    gates: tl.tensor,  # [H · chunks, GATES, C] to fill
    matrices: tl.tensor,  # [H · chunks, 2, C, C] to fill, with M and A M
    scale: tl.float32,
    K: tl.constexpr,
    C: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    number, h = tl.program_id(0) // H, tl.program_id(0) % H
    span, t = find_chunk(plan, T, N, number, C)  # one with no tokens is filled too
    q = load_chunk(window(head_of(qs, span.b, h // group, K), span, C, BLOCK_K, False), t, 0)
    k = load_chunk(window(head_of(ks, span.b, h // group, K), span, C, BLOCK_K, False), t, 0)
    c, slot = tl.arange(0, C), h.to(tl.int64) * chunks + number
    first, live = span.start + t, c < span.length - t
    at = beta + (span.b * b_b + first * b_t + h * b_h) + c * b_t
    betas = tl.load(at, live, 0.0).to(tl.float32)
    at = log_decay + (span.b * g_b + first * g_t + h * g_h) + c * g_t
    x = tl.load(at, only_if(given(log_decay), live), 0.0).to(gates.dtype.element_ty)
    g = tl.cumsum(tl.where(x < FORGETS_ALL, FORGETS_ALL, x) * LOG2_E, 0)  # keeps a NaN
    total = tl.sum(tl.where(c == C - 1, g, 0.0))
    tl.store(gate_at(gates, slot, LOG_LEAD, C), g)
    tl.store(gate_at(gates, slot, LEAD, C), tl.exp2(g.to(tl.float32)))
    tl.store(gate_at(gates, slot, WRITE, C), betas * tl.exp2((total - g).to(tl.float32)))
    tl.store(gate_at(gates, slot, BETA, C), betas)

    # Whole branches, so that the usual one does none of the other's products.
    if k.dtype != tl.float32 and tl.max(betas) > UNDAMPED:
        _store_matrices(matrices, slot, q, k, g, betas, scale, True)
    else:
        _store_matrices(matrices, slot, q, k, g, betas, scale, False)
