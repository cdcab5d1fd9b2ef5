"""The per-chunk UT transform (the WY representation), for all chunks at once.

Within a chunk, *lead* is the decay from its start to a token, and *tail* the decay from a token to
its end. A token writes β times its error e, which depends on the errors before it:

    e_i = v_i − lead_i Sᵀ k_i − Σ_{j<i} L_ij e_j          L_ij = decay_ij k_i·k_j β_j

So E = M (V − lead · K S), with M = (I + L)⁻¹. The queries read those errors through
A_ij = scale · decay_ij q_i·k_j β_j for j ≤ i. None of this depends on the state, so the *WY buffer*
holds M, A M and the gates of every chunk. Unlike fla, we never form W = M K and U = M V.

The decay only rescales these: each entry of M and A M is that of the undecayed system, times
decay_ij. So it can be applied last, and heads that share q and k can share their products.

With qk_l2norm, no normalised q or k is ever stored. Their norms are the diagonals of Q Qᵀ and K Kᵀ,
and go into the gates that scale each product with q or k anyway.
"""

import triton
import triton.language as tl

from safeops_kernels.common.gate import decay_between
from safeops_kernels.common.l2norm import inverse_norm_of
from safeops_kernels.common.launch import entry_point
from safeops_kernels.common.primitives import diagonal, dot, narrow
from safeops_kernels.common.tile_io import Tokens, head_of, load_tile, tile_view
from safeops_kernels.common.varlen import find_chunk
from safeops_kernels.delta import gates_fwd, layout
from safeops_kernels.delta.inverse import invert, refine
from safeops_kernels.delta.layout import gate_at, load_gate, matrix_at

# A repeated key damps the state by 2 − β a token. Past this β, L's rounding outweighs that.
UNDAMPED = tl.constexpr(2 - 2**-8)


@triton.jit
def _load_keys(
    xs: Tokens, chunk: tl.tuple, h: tl.tensor, K: tl.constexpr, C: tl.constexpr, N: tl.constexpr
) -> tl.tensor:
    sequence, t = chunk
    return load_tile(tile_view(head_of(xs, sequence.b, h, K), sequence, C, N, False), t, 0)


# fmt: off
@triton.jit
def _solve(
    q: tl.tensor, k: tl.tensor, weights: tl.tensor, q_factor: tl.tensor, k_norm: tl.tensor,
    REFINE: tl.constexpr,
) -> tl.tuple:
    # fmt: on
    """M and A M, given all that multiplies each product but the norm of its left token."""
    # float16 has 3 bits more than bfloat16. L and M are of order 1, and A is made so.
    fine: tl.constexpr = tl.float32 if k.dtype == tl.float32 else tl.float16
    c = tl.arange(0, k.shape[0])
    ordered = c[None, :] <= c[:, None]
    A = tl.where(ordered, dot(q, tl.trans(k)) * weights, 0.0)
    largest = tl.maximum(tl.max(tl.abs(A), 1), 2.0**-100)
    A = (A * (1 / largest)[:, None]).to(fine)
    L = tl.where(ordered, dot(k, tl.trans(k)) * weights * k_norm[:, None], 0.0)
    M = invert(L, fine)
    if REFINE and k.dtype != tl.float32:
        M = refine(L, M.to(fine))
    return M, dot(A, M.to(fine)) * (largest * q_factor)[:, None]


@triton.jit
def _decay(gates: tl.tensor, slot: tl.tensor, C: tl.constexpr) -> tl.tensor:
    """decay_ij. Above the diagonal it is only finite, since it multiplies zeros."""
    g = load_gate(gates, slot, layout.LOG_LEAD, C)
    return tl.exp2(tl.minimum((g[:, None] - g[None, :]).to(tl.float32), 126.0))


@triton.jit
def _in_units(scale: tl.tensor, gates: tl.tensor, slot: tl.tensor, k: tl.tensor) -> tl.tensor:
    if k.dtype == tl.float16:
        scale /= tl.load(gate_at(gates, slot, layout.UNIT, k.shape[0]))
    return scale


@triton.jit
def _store(matrices: tl.tensor, slot: tl.tensor, M: tl.tensor, AM: tl.tensor) -> None:
    C: tl.constexpr = M.shape[0]
    tl.store(matrix_at(matrices, 2 * slot, C, C), narrow(M, matrices.dtype.element_ty))
    tl.store(matrix_at(matrices, 2 * slot + 1, C, C), narrow(AM, matrices.dtype.element_ty))


# fmt: off
@entry_point
@triton.jit(do_not_specialize=layout.CHUNK_SIZES)
def delta_wy_fwd(
    plan: tl.tensor, T: tl.tensor, N: tl.tensor, H: tl.tensor, chunks: tl.tensor, group: tl.tensor,
    qs: Tokens, ks: Tokens, gates: tl.tensor, matrices: tl.tensor, scale: tl.float32,
    L2NORM: tl.constexpr, K: tl.constexpr, C: tl.constexpr, BLOCK_K: tl.constexpr,
) -> None:
    # fmt: on
    number, h, c = tl.program_id(0) // H, tl.program_id(0) % H, tl.arange(0, C)
    chunk, slot = find_chunk(plan, T, N, number, C), h.to(tl.int64) * chunks + number
    betas = load_gate(gates, slot, layout.BETA, C).to(tl.float32)
    q = _load_keys(qs, chunk, h // group, K, C, BLOCK_K)
    k = _load_keys(ks, chunk, h // group, K, C, BLOCK_K)
    squares, q_norm = diagonal(dot(k, tl.trans(k))), tl.full([C], 1, tl.float32)
    k_norm = q_norm
    if L2NORM:
        q_norm, k_norm = inverse_norm_of(diagonal(dot(q, tl.trans(q)))), inverse_norm_of(squares)
    q_factor = q_norm * _in_units(scale, gates, slot, k)
    weights = (betas * k_norm)[None, :]
    if k.dtype == tl.float16:
        # Undecayed, a repeated key's entries of M all round alike, which shows at this precision.
        M, AM = _solve(q, k, weights * _decay(gates, slot, C), q_factor, k_norm, False)
    else:
        M, AM = _solve(q, k, weights, q_factor, k_norm, False)
        decay = _decay(gates, slot, C)
        M, AM = M * decay, AM * decay
    _store(matrices, slot, M, AM)
    tl.store(gate_at(gates, slot, layout.Q_NORM, C) + c, q_norm)
    tl.store(gate_at(gates, slot, layout.K_NORM, C) + c, k_norm)
    tl.store(gate_at(gates, slot, layout.K_SQUARES, C) + c, squares * k_norm * k_norm)


# fmt: off
@triton.jit
def _solve_again(
    q: tl.tensor, k: tl.tensor, gates: tl.tensor, matrices: tl.tensor, slot: tl.tensor,
    scale: tl.tensor,
) -> None:
    # fmt: on
    """Here the decay damps the system before it is inverted, and the inverse is refined."""
    C: tl.constexpr = k.shape[0]
    c, g = tl.arange(0, C), load_gate(gates, slot, layout.LOG_LEAD, C)
    q_norm = load_gate(gates, slot, layout.Q_NORM, C).to(tl.float32)
    k_norm = load_gate(gates, slot, layout.K_NORM, C).to(tl.float32)
    weights = decay_between(g[None, :], g[:, None], c[None, :] <= c[:, None])
    weights *= (load_gate(gates, slot, layout.BETA, C).to(tl.float32) * k_norm)[None, :]
    M, AM = _solve(q, k, weights, q_norm * _in_units(scale, gates, slot, k), k_norm, True)
    _store(matrices, slot, M, AM)


# fmt: off
@entry_point
@triton.jit(do_not_specialize=layout.CHUNK_SIZES)
def delta_wy_finish(
    plan: tl.tensor, T: tl.tensor, N: tl.tensor, H: tl.tensor, chunks: tl.tensor, group: tl.tensor,
    qs: Tokens, ks: Tokens, gates: tl.tensor, matrices: tl.tensor, scale: tl.float32,
    K: tl.constexpr, C: tl.constexpr, BLOCK_K: tl.constexpr, SLOTS: tl.constexpr,
) -> None:
    # fmt: on
    """Derive the other gates of several chunks, and solve again those that aren't damped.

    As a branch of `delta_wy_fwd`, that rare case would make the usual one spill registers.
    """
    first = tl.program_id(0).to(tl.int64) * SLOTS
    slots = first + tl.arange(0, SLOTS)[:, None]
    at, exists = gate_at(gates, slots, 0, C) + tl.arange(0, C)[None, :], slots < H * chunks
    rates = gates_fwd.derive(at, exists, scale, matrices.dtype.element_ty != tl.float16)
    is_undamped = tl.max(((rates > UNDAMPED) | (rates < 0)).to(tl.int32), 1)
    undamped = tl.sum(is_undamped << tl.arange(0, SLOTS))
    if undamped != 0:
        for n in tl.range(SLOTS, disable_licm=True):
            if undamped >> n & 1 != 0:
                slot = first + n
                chunk = find_chunk(plan, T, N, (slot % chunks).to(tl.int32), C)
                q = _load_keys(qs, chunk, slot // chunks // group, K, C, BLOCK_K)
                k = _load_keys(ks, chunk, slot // chunks // group, K, C, BLOCK_K)
                _solve_again(q, k, gates, matrices, slot, scale)
