"""What the delta rule needs of each chunk that doesn't depend on the state, for all chunks at once.

Within a chunk, each token's correction u depends on those before it:

    u_i = β_i (v_i − lead_i Sᵀ k_i) − Σ_{j<i} L_ij u_j          L_ij = β_i decay_ij k_i·k_j

So U = M β (V − lead · K S), with M = (I + L)⁻¹. The queries read those corrections through
A = scale · decay · tril(Q Kᵀ), so the sweeps also get the product A M.
"""

import triton
import triton.language as tl

from safeops_kernels.delta.chunks import (
    BETA,
    LEAD,
    LOG_LEAD,
    NUMBERING_SIZES,
    TAIL,
    find_chunk,
    gate_at,
    matrix_at,
)
from safeops_kernels.linear.decay import FORGETS_ALL
from safeops_kernels.linear.tokens import Tokens, head_of, load_chunk, window
from safeops_kernels.primitives import LOG2_E, dot, given, narrow, only_if


@triton.jit
def _invert(L: tl.tensor) -> tl.tensor:
    """(I + L)⁻¹ for a strictly lower L, by doubling the size of the inverted diagonal blocks.

    Every intermediate is a block of the result, so it stays small. The series in powers of L takes
    as many products, but its terms grow like binomial coefficients when keys repeat.
    """
    C: tl.constexpr = L.shape[0]
    tl.static_assert(C <= 64)
    c = tl.arange(0, C)
    apart = c[:, None] ^ c[None, :]
    M = tl.where(apart == 0, 1.0, tl.where(apart == 1, -L, 0.0)).to(L.dtype)
    for level in tl.static_range(1, 6):
        if C >> level > 1:
            # M is block diagonal, so masking the result picks the same blocks as masking L.
            joined = dot(dot(M, L).to(L.dtype), M).to(L.dtype)
            M = tl.where(apart >> level == 1, -joined, M)
    return M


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
    span, t = find_chunk(plan, T, N, number, C)
    if t < span.length:
        k = load_chunk(window(head_of(ks, span.b, h // group, K), span, C, BLOCK_K, False), t, 0)
        c, slot = tl.arange(0, C), h.to(tl.int64) * chunks + number
        token, live = span.start + t + c, c < span.length - t
        betas = tl.load(beta + span.b * b_b + token * b_t + h * b_h, live, 0.0).to(tl.float32)
        at = log_decay + span.b * g_b + token * g_t + h * g_h
        x = tl.load(at, only_if(given(log_decay), live), 0.0).to(gates.dtype.element_ty)
        g = tl.cumsum(tl.where(x < FORGETS_ALL, FORGETS_ALL, x) * LOG2_E, 0)  # keeps a NaN
        total = tl.sum(tl.where(c == C - 1, g, 0.0))
        tl.store(gate_at(gates, slot, LOG_LEAD, C), g)
        tl.store(gate_at(gates, slot, LEAD, C), tl.exp2(g.to(tl.float32)))
        tl.store(gate_at(gates, slot, TAIL, C), tl.exp2((total - g).to(tl.float32)))
        tl.store(gate_at(gates, slot, BETA, C), betas)

        # float16 has 3 bits more than bfloat16. L and M are of order 1, and A is made so.
        fine: tl.constexpr = tl.float32 if k.dtype == tl.float32 else tl.float16
        apart = (g[:, None] - g[None, :]).to(tl.float32)
        decay = tl.exp2(tl.where(c[:, None] >= c[None, :], apart, float("-inf")))
        L = dot(k, tl.trans(k)) * decay * betas[:, None]
        L = tl.where(c[:, None] > c[None, :], L, 0.0).to(fine)
        q = load_chunk(window(head_of(qs, span.b, h // group, K), span, C, BLOCK_K, False), t, 0)
        A = dot(q, tl.trans(k)) * decay
        largest = tl.maximum(tl.max(tl.abs(A), 1), 2.0**-100)[:, None]
        A, M = (A * (1 / largest)).to(fine), _invert(L)
        tl.store(matrix_at(matrices, 2 * slot, C, C), narrow(M.to(tl.float32), k.dtype))
        AM = narrow(dot(A, M) * (largest * scale), k.dtype)
        tl.store(matrix_at(matrices, 2 * slot + 1, C, C), AM)
