"""`delta_gates_fwd` finds the gates that a chunk's WY transform needs, for many heads at once.

The others also depend on the norms of q and k, so `derive` finds them after the transform.
"""

import triton
import triton.language as tl

from safeops_kernels.common.gate import to_log2
from safeops_kernels.common.launch import entry_point
from safeops_kernels.common.primitives import given, offsets, only_if
from safeops_kernels.common.tile_io import stride_names
from safeops_kernels.common.varlen import find_chunk
from safeops_kernels.delta import layout


# fmt: off
@entry_point
@triton.jit(do_not_specialize=layout.CHUNK_SIZES + stride_names(log_decay="bth", beta="bth"))
def delta_gates_fwd(
    plan: tl.tensor, T: tl.tensor, N: tl.tensor, H: tl.tensor, chunks: tl.tensor, group: tl.tensor,
    log_decay: tl.tensor, log_decay_b: tl.int64, log_decay_t: tl.int64, log_decay_h: tl.int64,
    beta: tl.tensor, beta_b: tl.int64, beta_t: tl.int64, beta_h: tl.int64,
    gates: tl.tensor, C: tl.constexpr, HEADS: tl.constexpr,
) -> None:
    # fmt: on
    number, block = tl.program_id(0) // tl.cdiv(H, HEADS), tl.program_id(0) % tl.cdiv(H, HEADS)
    sequence, t = find_chunk(plan, T, N, number, C)  # one with no tokens is filled too
    h, c = block * HEADS + tl.arange(0, HEADS), tl.arange(0, C)
    tokens, exists = sequence.start + t + c, (h < H)[:, None]
    live = exists & (c < sequence.length - t)[None, :]
    at = beta + sequence.b * beta_b + offsets(h, beta_h, tokens, beta_t)
    betas = tl.load(at, live, 0.0).to(tl.float32)
    at = log_decay + sequence.b * log_decay_b + offsets(h, log_decay_h, tokens, log_decay_t)
    x = tl.load(at, only_if(given(log_decay), live), 0.0).to(gates.dtype.element_ty)

    stored = layout.gate_at(gates, h.to(tl.int64) * chunks + number, 0, C)[:, None] + c[None, :]
    unit = tl.maximum(tl.max(tl.abs(betas), 1, keep_dims=True), 2.0**-40)
    tl.store(stored + layout.LOG_LEAD * C, tl.cumsum(to_log2(x), 1), exists)
    tl.store(stored + layout.BETA * C, betas, exists)
    tl.store(stored + layout.UNIT * C, unit, exists)


@triton.jit
def derive(
    at: tl.tensor, exists: tl.tensor, scale: tl.tensor, FOLDS: tl.constexpr
) -> tl.tensor:
    """Fill in the rest, given [slots, C] pointers to some chunks' first gate. Returns β ‖k‖²."""
    C: tl.constexpr = at.shape[1]
    c = tl.arange(0, C)[None, :]
    g = tl.load(at + layout.LOG_LEAD * C, exists, 0.0)
    betas = tl.load(at + layout.BETA * C, exists, 0.0)
    rates = (betas * tl.load(at + layout.K_SQUARES * C, exists, 0.0)).to(tl.float32)
    q_fold, k_fold = 1.0, 1.0
    if FOLDS:
        q_fold = tl.load(at + layout.Q_NORM * C, exists, 0.0)
        k_fold = tl.load(at + layout.K_NORM * C, exists, 0.0)
    total = tl.sum(tl.where(c == C - 1, g, 0.0), 1, keep_dims=True)
    lead, tail = tl.exp2(g.to(tl.float32)), tl.exp2((total - g).to(tl.float32))
    # A token's transition, I − β k kᵀ, has the eigenvalues 1 and 1 − β ‖k‖².
    log_gain = total + tl.sum(tl.log2(tl.maximum(tl.abs(1 - rates), 1.0)), 1, keep_dims=True)
    tl.debug_barrier()  # every warp has read the squares
    tl.store(at + layout.READ * C, scale * lead * q_fold, exists)
    tl.store(at + layout.ERASE * C, -lead * k_fold, exists)
    tl.store(at + layout.WRITE * C, betas * tail * k_fold, exists)
    tl.store(at + layout.UNIT * C, log_gain, exists & (c == layout.LOG_GAIN))
    return rates
