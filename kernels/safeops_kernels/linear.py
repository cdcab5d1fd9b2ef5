"""One sweep of linear attention over time, with the state held on chip.

    S ← S + k_t v_tᵀ          o_t = scale · Sᵀ q_t

A chunk of C tokens is four matrix products:

    O = scale · (Q S + tril(Q Kᵀ) V)          S ← S + Kᵀ V

A program owns BLOCK_V columns of one head's S, in registers, from the first token to the last.
Nothing is written per chunk but O, and no partial results are summed afterwards.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from safeops_kernels import hardware
from safeops_kernels.primitives import dot, narrow, offsets

# Triton vectorises and pipelines loads only along strides that are multiples of this.
ALIGNMENT = 16


class Tiles(NamedTuple):
    chunk: int
    block_v: int
    warps: int
    stages: int


# By (bytes per element, BLOCK_K).
LARGE_TILES = {
    (2, 64): Tiles(64, 64, 4, 4),
    (2, 128): Tiles(64, 128, 4, 3),
    (2, 256): Tiles(64, 64, 4, 2),
    (4, 64): Tiles(32, 32, 4, 2),
    (4, 128): Tiles(32, 32, 4, 2),
    (4, 256): Tiles(16, 32, 4, 2),
}
SMALL_TILES = {
    (2, 64): Tiles(64, 64, 4, 2),
    (2, 128): Tiles(32, 64, 4, 3),
    (2, 256): Tiles(32, 32, 4, 2),
    (4, 64): Tiles(32, 32, 4, 2),
    (4, 128): Tiles(16, 32, 4, 2),
    (4, 256): Tiles(16, 16, 4, 1),
}


@triton.jit
def _read_chunk(q: tl.tensor, S: tl.tensor, A: tl.tensor, v: tl.tensor) -> tl.tensor:
    """q S + A v, where S and A are float32 and must first be narrowed to the inputs' dtype."""
    if q.dtype == tl.float16:
        # Sums outgrow float16 long before the output does, so bring each into range first.
        S_unit = tl.maximum(tl.max(tl.abs(S)) / 16384, 1e-15)
        A_unit = tl.maximum(tl.max(tl.abs(A), 1) / 16384, 1e-15)[:, None]
        o = dot(q, (S * (1 / S_unit)).to(tl.float16)) * (S_unit / A_unit)
        o = dot((A * (1 / A_unit)).to(tl.float16), v, o) * A_unit
    else:
        o = dot(narrow(A, q.dtype), v, dot(q, narrow(S, q.dtype)))
    return o


@triton.jit
def _head(x: tl.tensor, strides: tl.tuple, b: tl.tensor, h: tl.tensor) -> tl.tensor:
    return x + b * strides[0] + h * strides[1]


@triton.jit(do_not_specialize=["T", "H"])
def _sweep(
    q_ptr: tl.tensor,  # [B, H, T, PADDED_K], like k
    k_ptr: tl.tensor,
    v_ptr: tl.tensor,  # [B, H, T, PADDED_V], like o
    o_ptr: tl.tensor,
    first_ptr: tl.tensor,  # [B, H, K, V] or None, like last
    last_ptr: tl.tensor,
    q_strides: tl.tuple,
    k_strides: tl.tuple,
    v_strides: tl.tuple,
    o_strides: tl.tuple,
    first_strides: tl.tuple,
    last_strides: tl.tuple,
    scale: tl.float32,
    T: tl.tensor,
    H: tl.tensor,
    K: tl.constexpr,
    V: tl.constexpr,
    PADDED_K: tl.constexpr,
    PADDED_V: tl.constexpr,
    REVERSE: tl.constexpr,
    C: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BLOCK_V: tl.constexpr,
) -> None:
    # The grid is flat because only its first axis may exceed 65,535. Programs that read the same
    # q and k are neighbours, so that all but one find them in L2.
    program = tl.program_id(0)
    v_blocks: tl.constexpr = (V + BLOCK_V - 1) // BLOCK_V
    b = (program // v_blocks // H).to(tl.int64)
    h = (program // v_blocks % H).to(tl.int64)
    c = tl.arange(0, C)
    i = tl.arange(0, BLOCK_K)
    j = program % v_blocks * BLOCK_V + tl.arange(0, BLOCK_V)

    q_ptr = _head(q_ptr, q_strides, b, h) + offsets(c, q_strides[2], i, 1)
    k_ptr = _head(k_ptr, k_strides, b, h) + offsets(c, k_strides[2], i, 1)
    v_ptr = _head(v_ptr, v_strides, b, h) + offsets(c, v_strides[2], j, 1)
    o_ptr = _head(o_ptr, o_strides, b, h) + offsets(c, o_strides[2], j, 1)
    in_state = (i < K)[:, None] & (j < V)[None, :]
    visible = c[:, None] <= c[None, :] if REVERSE else c[:, None] >= c[None, :]

    if first_ptr is None:
        S = tl.zeros([BLOCK_K, BLOCK_V], tl.float32)
    else:
        first_ptr = _head(first_ptr, first_strides, b, h)
        S = tl.load(first_ptr + offsets(i, first_strides[2], j, first_strides[3]), in_state, 0.0)

    chunks = tl.cdiv(T, C)
    for n in range(chunks):
        t = tl.cast(chunks - 1 - n if REVERSE else n, tl.int64) * C
        in_time = (c < (T - t).to(T.dtype))[:, None]
        in_k = in_time & (i < PADDED_K)[None, :]
        in_v = in_time & (j < PADDED_V)[None, :]
        q = tl.load(q_ptr + t * q_strides[2], in_k, 0.0)
        k = tl.load(k_ptr + t * k_strides[2], in_k, 0.0)
        v = tl.load(v_ptr + t * v_strides[2], in_v, 0.0)

        # Only loaded tiles are transposed: on Hopper, Triton up to 3.7.0 can miscompile a dot
        # whose operand is another dot's transposed result.
        A = tl.where(visible, dot(q, tl.trans(k)), 0.0)
        o = _read_chunk(q, S, A, v)
        S = dot(tl.trans(k), v, S)
        tl.store(o_ptr + t * o_strides[2], narrow(o * scale, q.dtype), in_v)

    if last_ptr is not None:
        last_ptr = _head(last_ptr, last_strides, b, h)
        tl.store(last_ptr + offsets(i, last_strides[2], j, last_strides[3]), S, in_state)


def _strides(x: Tensor | None) -> tuple[int, ...]:
    """x's strides, with 0 for an axis of size 1, whose stride is arbitrary."""
    if x is None:
        return (0, 0, 0, 0)
    return tuple(0 if size == 1 else step for size, step in zip(x.shape, x.stride(), strict=True))


def _is_aligned(x: Tensor) -> bool:
    steps = (x.data_ptr(), x.shape[3], *_strides(x)[:3])
    return x.stride(3) == 1 and not any(step % ALIGNMENT for step in steps)


def _zeros_aligned_like(x: Tensor) -> Tensor:
    return x.new_zeros(*x.shape[:3], triton.cdiv(x.shape[3], ALIGNMENT) * ALIGNMENT)


def _aligned(x: Tensor) -> Tensor:
    """x, or a zero-padded copy. One layout for the kernel also means one compilation for any T."""
    if _is_aligned(x):
        return x
    padded = _zeros_aligned_like(x)
    padded[..., : x.shape[3]] = x
    return padded


def sweep(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    first_state: Tensor | None,
    last_state: Tensor | None,
    *,
    scale: float,
    reverse: bool,
) -> None:
    """Fill `out` and `last_state`. Tokens are [B, H, T, ·], states [B, H, K, V]; any strides."""
    batch, heads, length, key_dim = q.shape
    value_dim = v.shape[3]
    q, k, v = _aligned(q), _aligned(k), _aligned(v)
    target = out if _is_aligned(out) else _zeros_aligned_like(out)

    block_k = max(64, triton.next_power_of_2(key_dim))
    table = LARGE_TILES if hardware.describe(q.device).fits_large_tiles else SMALL_TILES
    tiles = table[q.element_size(), block_k]
    with hardware.device_of(q):
        _sweep[(batch * heads * triton.cdiv(value_dim, tiles.block_v),)](
            *(q, k, v, target, first_state, last_state),
            *(_strides(x)[:3] for x in (q, k, v, target)),
            *(_strides(x) for x in (first_state, last_state)),
            scale,
            length,
            heads,
            K=key_dim,
            V=value_dim,
            PADDED_K=k.shape[3],
            PADDED_V=v.shape[3],
            REVERSE=reverse,
            C=tiles.chunk,
            BLOCK_K=block_k,
            BLOCK_V=tiles.block_v,
            num_warps=tiles.warps,
            num_stages=tiles.stages,
        )
    if target is not out:
        out.copy_(target[..., :value_dim])
