"""The per-chunk UT transform (the WY representation), for all chunks at once.

Within a chunk, *lead* is the decay from its start to a token, and *tail* the decay from a token to
its end. A token writes β times its error e, which depends on the errors before it:

    e_i = v_i − lead_i Sᵀ k_i − Σ_{j<i} L_ij e_j          L_ij = decay_ij k_i·k_j β_j

So E = M (V − lead · K S), with M = (I + L)⁻¹. The queries read those errors through
A_ij = scale · decay_ij q_i·k_j β_j for j ≤ i. None of this depends on the state, so the *WY buffer*
holds M, A M and the gates of every chunk. Unlike fla, we never form W = M K and U = M V.

With qk_l2norm, no normalised q or k is ever stored. Their norms are the diagonals of Q Qᵀ and K Kᵀ,
and go into the gates that scale each product with q or k anyway.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from safeops_kernels.args import LinearInputs
from safeops_kernels.common import hardware, tile_io, varlen
from safeops_kernels.common.gate import cumsum_dtype, decay_between, to_log2
from safeops_kernels.common.l2norm import inverse_norm_of
from safeops_kernels.common.launch import entry_point
from safeops_kernels.common.primitives import INTERPRETED, dot, given, narrow, only_if, or_absent
from safeops_kernels.common.tile_io import QKV, Tokens, head_of, load_tile, tile_view
from safeops_kernels.common.varlen import find_chunk
from safeops_kernels.delta import configs

GATES = tl.constexpr(configs.GATES)
LOG_LEAD = tl.constexpr(0)  # log₂
BETA = tl.constexpr(1)
Q_NORM, K_NORM = tl.constexpr(2), tl.constexpr(3)  # inverses, or 1 without qk_l2norm
# The next three include the norm of the q or k that they go with. But in float16 a norm could take
# what it scales out of range, so there each tile of q and k is normalised when it is loaded.
READ = tl.constexpr(4)  # scale · lead
ERASE = tl.constexpr(5)  # −lead
WRITE = tl.constexpr(6)  # β · tail
SCALARS = tl.constexpr(7)  # This row holds the chunk's own numbers:
UNIT = tl.constexpr(0)  # what A M is stored in multiples of. Small betas would underflow float16
LOG_GAIN = tl.constexpr(1)  # log₂ of a bound on the norm of its transition matrix

CHUNK_SIZES = ["T", "N", "H", "chunks", "group"]  # for do_not_specialize

# A repeated key damps the state by 2 − β a token. Past this β, L's rounding outweighs that.
UNDAMPED = tl.constexpr(2 - 2**-8)
RARE = tl.constexpr(True)


class Chunked(NamedTuple):
    """A call in chunks, with its WY buffer. A *slot* is one chunk of one head."""

    inputs: LinearInputs
    config: configs.Config
    row: varlen.Segments  # with one segment for each row of the batch
    tokens: QKV
    gates: Tensor  # [slots, GATES, C]
    matrices: Tensor  # [slots, 2, C, C]: M and A M

    @property
    def sequences(self) -> int:
        return self.inputs.packed or self.row.batch

    @property
    def slots(self) -> int:
        return self.gates.shape[0]

    @property
    def sizes(self) -> dict[str, object]:
        """The keywords that every kernel takes."""
        return {
            "plan": self.row.plan,
            "T": self.row.length,
            "N": self.sequences,
            "H": self.row.heads,
            "chunks": self.slots // self.row.heads,
            "group": self.inputs.group,  # GQA: value heads for each head of q and k
        }

    @property
    def arguments(self) -> dict[str, object]:
        """The keywords for a kernel that reads q and k."""
        return self.sizes | {"qs": self.tokens.q, "ks": self.tokens.k, "gates": self.gates}


@triton.jit
def matrix_at(matrices: tl.tensor, slot: tl.tensor, M: tl.constexpr, N: tl.constexpr) -> tl.tensor:
    """Pointers to matrix `slot` of a contiguous [slots, M, N] tensor."""
    return matrices + slot * (M * N) + (tl.arange(0, M)[:, None] * N + tl.arange(0, N)[None, :])


@triton.jit
def gate_at(gates: tl.tensor, slot: tl.tensor, gate: tl.tensor, C: tl.constexpr) -> tl.tensor:
    """A pointer to the gate's entry for the chunk's first token."""
    return gates + slot * (GATES * C) + gate * C


@triton.jit
def load_log_total(gates: tl.tensor, slot: tl.tensor, C: tl.constexpr) -> tl.tensor:
    """log₂ of a chunk's whole decay."""
    return tl.load(gate_at(gates, slot, LOG_LEAD, C) + C - 1)


@triton.jit
def diagonal(X: tl.tensor) -> tl.tensor:
    c = tl.arange(0, X.shape[0])
    return tl.sum(tl.where(c[:, None] == c[None, :], X, 0.0), 1)


@triton.jit
def _where_equal(x: tl.tensor, labels: tl.tensor, label: tl.constexpr) -> tl.tensor:
    """x, with zeros elsewhere. In float16 the compiler would unpack each pair of entries."""
    if x.dtype == tl.float16 and not INTERPRETED:
        x = tl.inline_asm_elementwise(
            "{ .reg .b32 equal; set.eq.u32.f16x2 equal, $2, $3; and.b32 $0, $1, equal; }",
            "=r,r,r,r",
            [x, labels, tl.full(x.shape, label, tl.float16)],
            tl.float16,
            is_pure=True,
            pack=2,
        )
    else:
        x = tl.where(labels == label, x, 0.0)
    return x


@triton.jit
def _invert(L: tl.tensor, c: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """(I + L)⁻¹ for a lower L, whose diagonal is ignored, by Gauss–Jordan elimination.

    The diagonal blocks double in size. With M their inverse, X is −I − M on them and −M L
    below. So one product joins each pair, and X stays small. The series in powers of L takes more
    products, and its terms grow like binomial coefficients when keys repeat.
    """
    C: tl.constexpr = L.shape[0]
    tl.static_assert(C <= 64)
    # The size of the blocks that an entry lies between is the highest bit of row ^ column.
    apart = (c[:, None] ^ c[None, :]).to(tl.float32).to(tl.int32, bitcast=True)
    own = c[:, None] == c[None, :]
    sizes = (apart & 0x7F800000).to(tl.float32, bitcast=True).to(dtype)
    X = tl.where(own, -2.0, -L)
    for level in tl.static_range(6):
        if C >> level > 1:
            rounded = X.to(dtype)
            X = dot(_where_equal(rounded, sizes, 1 << level), rounded, X)
    return tl.where(own, 1.0, -X)


@triton.jit
def _refine(L: tl.tensor, M: tl.tensor, c: tl.tensor) -> tl.tensor:
    """One Newton step towards (I + L)⁻¹, from a float16 M and with all of L's digits."""
    L = tl.where(c[None, :] < c[:, None], L, 0.0)
    high = L.to(M.dtype)
    missed = M.to(tl.float32) - tl.where(c[:, None] == c[None, :], 1.0, 0.0)
    missed = dot((L - high.to(tl.float32)).to(M.dtype), M, dot(high, M, missed))
    return dot(M, (-missed).to(M.dtype), M.to(tl.float32))


@triton.jit
def _scores(
    x: tl.tensor, k: tl.tensor, g: tl.tensor, weights: tl.tensor, c: tl.tensor
) -> tl.tensor:
    """decay_ij x_i·k_j weight_j, for j ≤ i."""
    decay = decay_between(g[None, :], g[:, None], c[None, :] <= c[:, None])
    return dot(x, tl.trans(k)) * weights[None, :] * decay


# fmt: off
@triton.jit
def _store_matrices(
    matrices: tl.tensor, slot: tl.tensor, q: tl.tensor, k: tl.tensor, g: tl.tensor,
    weights: tl.tensor, q_factor: tl.tensor, k_norm: tl.tensor, zero: tl.tensor, REFINE: tl.constexpr,
) -> None:
    # fmt: on
    """M and A M. The compiler doesn't know that `zero` is 0, so it can't keep what would spill."""
    C: tl.constexpr = k.shape[0]
    # float16 has 3 bits more than bfloat16. L and M are of order 1, and A is made so.
    fine: tl.constexpr = tl.float32 if k.dtype == tl.float32 else tl.float16
    c = tl.arange(0, C) + (zero if REFINE else 0)
    L = _scores(k, k, g, weights, c) * k_norm[:, None]
    M = _invert(L, c, fine)
    if REFINE:
        M = _refine(L, M.to(fine), c)
    tl.store(matrix_at(matrices, 2 * slot, C, C), narrow(M, k.dtype))
    A = _scores(q, k, g + zero, weights, c + zero)
    largest = tl.maximum(tl.max(tl.abs(A), 1), 2.0**-100)
    AM = dot((A * (1 / largest)[:, None]).to(fine), M.to(fine)) * (largest * q_factor)[:, None]
    tl.store(matrix_at(matrices, 2 * slot + 1, C, C), narrow(AM, k.dtype))


# fmt: off
@entry_point
@triton.jit(do_not_specialize=CHUNK_SIZES + tile_io.stride_names(log_decay="bth", beta="bth"))
def delta_wy_fwd(
    plan: tl.tensor, T: tl.tensor, N: tl.tensor, H: tl.tensor, chunks: tl.tensor, group: tl.tensor,
    qs: Tokens, ks: Tokens,
    log_decay: tl.tensor, log_decay_b: tl.int64, log_decay_t: tl.int64, log_decay_h: tl.int64,
    beta: tl.tensor, beta_b: tl.int64, beta_t: tl.int64, beta_h: tl.int64,
    gates: tl.tensor, matrices: tl.tensor,  # to fill
    scale: tl.float32, L2NORM: tl.constexpr, K: tl.constexpr, C: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    # fmt: on
    number, h = tl.program_id(0) // H, tl.program_id(0) % H
    sequence, t = find_chunk(plan, T, N, number, C)  # one with no tokens is filled too
    b, c, slot = sequence.b, tl.arange(0, C), h.to(tl.int64) * chunks + number
    first, live = sequence.start + t, c < sequence.length - t
    at = beta + (b * beta_b + first * beta_t + h * beta_h) + c * beta_t
    betas = tl.load(at, live, 0.0).to(tl.float32)
    at = log_decay + (b * log_decay_b + first * log_decay_t + h * log_decay_h) + c * log_decay_t
    x = tl.load(at, only_if(given(log_decay), live), 0.0).to(gates.dtype.element_ty)
    q_view = tile_view(head_of(qs, b, h // group, K), sequence, C, BLOCK_K, False)
    k_view = tile_view(head_of(ks, b, h // group, K), sequence, C, BLOCK_K, False)
    q, k = load_tile(q_view, t, 0), load_tile(k_view, t, 0)
    g = tl.cumsum(to_log2(x), 0)
    unit = tl.maximum(tl.max(tl.abs(betas)), 2.0**-40) if k.dtype == tl.float16 else 1.0

    squares = diagonal(dot(k, tl.trans(k)))
    q_norm = tl.full([C], 1, tl.float32)
    k_norm = q_norm
    if L2NORM:
        q_norm, k_norm = inverse_norm_of(diagonal(dot(q, tl.trans(q)))), inverse_norm_of(squares)
    rates = betas * squares * k_norm * k_norm
    total = tl.sum(tl.where(c == C - 1, g, 0.0))
    lead, tail = tl.exp2(g.to(tl.float32)), tl.exp2((total - g).to(tl.float32))
    # A token's transition, I − β k kᵀ, has the eigenvalues 1 and 1 − β ‖k‖².
    log_gain = total + tl.sum(tl.log2(tl.maximum(tl.abs(1 - rates), 1.0)))
    q_fold = q_norm if k.dtype != tl.float16 else 1.0
    k_fold = k_norm if k.dtype != tl.float16 else 1.0
    rows = (
        g, betas, q_norm, k_norm, scale * lead * q_fold, -lead * k_fold, betas * tail * k_fold,
        tl.where(c == LOG_GAIN, log_gain, unit),
    )  # fmt: skip
    for gate in tl.static_range(GATES):
        tl.store(gate_at(gates, slot, gate, C) + c, rows[gate])

    weights, q_factor, zero = betas * k_norm, q_norm * (scale / unit), h // H
    _store_matrices(matrices, slot, q, k, g, weights, q_factor, k_norm, zero, False)
    if RARE and k.dtype != tl.float32 and tl.max(rates) > UNDAMPED:
        tl.debug_barrier()
        zero = tl.program_id(0) // tl.num_programs(0)
        q, k = load_tile(q_view, t + zero, 0), load_tile(k_view, t + zero, 0)
        g = tl.load(gate_at(gates, slot, LOG_LEAD, C) + c)
        _store_matrices(matrices, slot, q, k, g, weights, q_factor, k_norm, zero, True)


def transform(inputs: LinearInputs, tokens: QKV, *, reuse: bool = False) -> Chunked:
    """Fill `inputs.kept`, or a new buffer. With `reuse`, a given one is filled already."""
    v, shape, packed = inputs.v, inputs.state_shape, inputs.packed
    _, length, heads, _ = v.shape
    config = configs.choose(hardware.describe(v.device), v.dtype, shape.K)
    chunk, size = config.chunk, configs.wy_bytes(v, packed, config.chunk)
    buffer = v.new_empty(size, dtype=torch.uint8) if inputs.kept is None else inputs.kept
    slots = heads * configs.count_chunks(v, packed, chunk)
    middle = slots * 2 * chunk * chunk * v.dtype.itemsize
    matrices = buffer[:middle].view(v.dtype).view(slots, 2, chunk, chunk)
    gates = buffer[middle:size].view(cumsum_dtype(v.dtype)).view(slots, configs.GATES, chunk)
    chunked = Chunked(inputs, config, varlen.plan_segments(inputs, length), tokens, gates, matrices)
    if reuse and inputs.kept is not None:
        return chunked

    given_gates = tile_io.strided("bth", log_decay=inputs.log_decay, beta=inputs.beta)
    delta_wy_fwd[(slots,)](
        **tile_io.with_known_strides(chunked.arguments),
        **given_gates | {"log_decay": or_absent(inputs.log_decay)},
        matrices=matrices,
        scale=inputs.scale,
        L2NORM=inputs.qk_l2norm,
        K=shape.K,
        C=chunk,
        BLOCK_K=configs.block_k_for(shape.K),
        maxnreg=config.wy_registers,
    )
    if size < len(buffer):
        buffer[size:].zero_()  # an op's result must be the same on every run
    return chunked
