"""The per-chunk UT transform (the WY representation), for all chunks at once.

Within a chunk, *lead* is the decay from its start to a token, and *tail* the decay from a token to
its end. A token writes β times its error e, which depends on the errors before it:

    e_i = v_i − lead_i Sᵀ k_i − Σ_{j<i} L_ij e_j          L_ij = decay_ij k_i·k_j β_j

So E = M (V − lead · K S), with M = (I + L)⁻¹. The queries read those errors through
A_ij = scale · decay_ij q_i·k_j β_j for j ≤ i. None of this depends on the state, so the *WY buffer*
holds M, A M and the gates of every chunk. Unlike fla, we never form W = M K and U = M V.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from safeops_kernels.args import LinearInputs
from safeops_kernels.common import hardware, tile_io, varlen
from safeops_kernels.common.gate import cumsum_dtype, decay_between, to_log2
from safeops_kernels.common.launch import entry_point
from safeops_kernels.common.primitives import dot, given, narrow, only_if, or_absent
from safeops_kernels.common.tile_io import QKV, Tokens, head_of, load_tile, tile_view
from safeops_kernels.common.varlen import find_chunk
from safeops_kernels.delta import configs

GATES = tl.constexpr(configs.GATES)
LOG_LEAD, LEAD, WRITE, BETA = map(tl.constexpr, range(4))  # log₂ lead, lead, β · tail, and β
CHUNK_SIZES = ["T", "N", "H", "chunks", "group"]  # for do_not_specialize

# A repeated key damps the state by 2 − β a token. Past this β, L's rounding outweighs that.
UNDAMPED = tl.constexpr(2 - 2**-8)


class Chunked(NamedTuple):
    """A call in chunks, with its WY buffer. A *slot* is one chunk of one head."""

    inputs: LinearInputs
    config: configs.Config
    segments: varlen.Segments  # one for each row
    tokens: QKV
    gates: Tensor  # [slots, GATES, C]
    matrices: Tensor  # [slots, 2, C, C]: M and A M
    sequences: int
    slots: int

    @property
    def sizes(self) -> dict[str, object]:
        """The keywords that every kernel takes."""
        return {
            "plan": self.segments.plan,
            "T": self.segments.length,
            "N": self.sequences,
            "H": self.segments.heads,
            "chunks": self.slots // self.segments.heads,
            "group": self.inputs.group,  # GQA: value heads for each head of q and k
            "C": self.config.chunk,
        }

    @property
    def arguments(self) -> dict[str, object]:
        """The keywords for a kernel that reads q and k."""
        tensors = {"qs": self.tokens.q, "ks": self.tokens.k, "gates": self.gates}
        return self.sizes | tensors | {"scale": self.inputs.scale}


@triton.jit
def matrix_at(matrices: tl.tensor, slot: tl.tensor, M: tl.constexpr, N: tl.constexpr) -> tl.tensor:
    """Pointers to matrix `slot` of a contiguous [slots, M, N] tensor."""
    return matrices + slot * (M * N) + (tl.arange(0, M)[:, None] * N + tl.arange(0, N)[None, :])


@triton.jit
def gate_at(gates: tl.tensor, slot: tl.tensor, GATE: tl.constexpr, C: tl.constexpr) -> tl.tensor:
    return gates + (slot * GATES + GATE) * C + tl.arange(0, C)


@triton.jit
def load_log_total(gates: tl.tensor, slot: tl.tensor, C: tl.constexpr) -> tl.tensor:
    """log₂ of a chunk's whole decay."""
    return tl.load(gates + (slot * GATES + LOG_LEAD) * C + C - 1)


@triton.jit
def unit_of(beta: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """What a chunk's A M is stored in multiples of. In float16, small betas would underflow it."""
    return tl.maximum(tl.max(tl.abs(beta)), 2.0**-40) if dtype == tl.float16 else 1.0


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
    weights = decay_between(g[None, :], g[:, None], c[None, :] <= c[:, None]) * betas[None, :]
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


# fmt: off
@entry_point
@triton.jit(do_not_specialize=CHUNK_SIZES + tile_io.stride_names(log_decay="bth", beta="bth"))
def delta_wy_fwd(
    plan: tl.tensor, T: tl.tensor, N: tl.tensor, H: tl.tensor, chunks: tl.tensor, group: tl.tensor,
    qs: Tokens, ks: Tokens,
    log_decay: tl.tensor, log_decay_b: tl.int64, log_decay_t: tl.int64, log_decay_h: tl.int64,
    beta: tl.tensor, beta_b: tl.int64, beta_t: tl.int64, beta_h: tl.int64,
    gates: tl.tensor, matrices: tl.tensor,  # to fill
    scale: tl.float32, K: tl.constexpr, C: tl.constexpr, BLOCK_K: tl.constexpr,
) -> None:
    # fmt: on
    number, h = tl.program_id(0) // H, tl.program_id(0) % H
    sequence, t = find_chunk(plan, T, N, number, C)  # one with no tokens is filled too
    b = sequence.b
    q = load_tile(tile_view(head_of(qs, b, h // group, K), sequence, C, BLOCK_K, False), t, 0)
    k = load_tile(tile_view(head_of(ks, b, h // group, K), sequence, C, BLOCK_K, False), t, 0)
    c, slot = tl.arange(0, C), h.to(tl.int64) * chunks + number
    first, live = sequence.start + t, c < sequence.length - t
    at = beta + (b * beta_b + first * beta_t + h * beta_h) + c * beta_t
    betas = tl.load(at, live, 0.0).to(tl.float32)
    at = log_decay + (b * log_decay_b + first * log_decay_t + h * log_decay_h) + c * log_decay_t
    x = tl.load(at, only_if(given(log_decay), live), 0.0).to(gates.dtype.element_ty)
    g = tl.cumsum(to_log2(x), 0)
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


def transform(inputs: LinearInputs, tokens: QKV, *, reuse: bool = False) -> Chunked:
    """Fill `inputs.wy`, or a new buffer. With `reuse`, a given one is filled already."""
    v, shape, packed = inputs.v, inputs.state_shape, inputs.packed
    (batch, length, heads, _), gpu = v.shape, hardware.describe(v.device)
    sequences, segments = packed or batch, varlen.plan_segments(inputs, length)
    config = configs.choose(gpu, v.dtype, shape.K, shape.V, sequences * heads)
    chunk, size = config.chunk, configs.wy_bytes(v, packed, config.chunk)
    buffer = v.new_empty(size, dtype=torch.uint8) if inputs.wy is None else inputs.wy
    slots = heads * configs.count_chunks(v, packed, chunk)
    middle = slots * 2 * chunk * chunk * v.dtype.itemsize
    matrices = buffer[:middle].view(v.dtype).view(slots, 2, chunk, chunk)
    gates = buffer[middle:size].view(cumsum_dtype(v.dtype)).view(slots, configs.GATES, chunk)
    chunked = Chunked(inputs, config, segments, tokens, gates, matrices, sequences, slots)
    if reuse and inputs.wy is not None:
        return chunked

    given_gates = tile_io.strided("bth", log_decay=inputs.log_decay, beta=inputs.beta)
    delta_wy_fwd[(slots,)](
        **chunked.arguments,
        **given_gates | {"log_decay": or_absent(inputs.log_decay)},
        matrices=matrices,
        K=shape.K,
        BLOCK_K=configs.block_k_for(shape.K),
        maxnreg=config.wy_registers,
    )
    if size < len(buffer):
        buffer[size:].zero_()  # an op's result must be the same on every run
    return chunked
