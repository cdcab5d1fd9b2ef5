"""One sweep of linear attention over time, with the state held on chip.

    S ← S + k_t v_tᵀ          o_t = scale · Sᵀ q_t

A chunk of C tokens is four matrix products:

    O = scale · (Q S + tril(Q Kᵀ) V)          S ← S + Kᵀ V

A program owns BLOCK_V columns of one head's S, in registers, from the first token to the last.
Nothing is written per chunk but O, and no partial results are summed afterwards.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from safeops_kernels import chunks, hardware
from safeops_kernels.chunks import load_chunk, store_chunk
from safeops_kernels.hardware import cdiv, next_power_of_2
from safeops_kernels.primitives import LAUNCH_OPTIONS, dot, narrow, offsets

NARROWEST_BLOCK_V = 32  # narrower ones only read q and k more often


class Tiles(NamedTuple):
    chunk: int
    block_v: int
    warps: int
    stages: int


# By (bytes per element, BLOCK_K).
LARGE_TILES = {
    (2, 64): Tiles(64, 64, 4, 3),
    (2, 128): Tiles(64, 128, 4, 3),
    (2, 256): Tiles(64, 64, 4, 2),
    (4, 64): Tiles(32, 32, 4, 2),
    (4, 128): Tiles(16, 32, 4, 2),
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
def _state_pointers(
    state: tl.tuple, b: tl.tensor, h: tl.tensor, i: tl.tensor, j: tl.tensor
) -> tl.tensor:
    start, strides = state
    start += b.to(tl.int64) * strides[0] + h.to(tl.int64) * strides[1]
    return start + offsets(i, strides[2], j, strides[3])


@triton.jit(do_not_specialize=["T", "H"])
def _sweep(
    qs: tl.core.base_value,  # [B, H, T, K], like ks; see `chunks.describe`
    ks: tl.core.base_value,
    vs: tl.core.base_value,  # [B, H, T, V], like os
    os: tl.core.base_value,
    first_state: tl.tuple,  # [B, H, K, V] as (pointer, strides) or None, like last_state
    last_state: tl.tuple,
    scale: tl.float32,
    T: tl.tensor,
    H: tl.tensor,
    K: tl.constexpr,
    V: tl.constexpr,
    REVERSE: tl.constexpr,
    C: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BLOCK_V: tl.constexpr,
) -> None:
    # The grid is flat because only its first axis may exceed 65,535. Programs that read the same
    # q and k are neighbours, so that all but one find them in L2.
    program = tl.program_id(0)
    v_blocks: tl.constexpr = (V + BLOCK_V - 1) // BLOCK_V
    b = program // v_blocks // H
    h = program // v_blocks % H
    column = program % v_blocks * BLOCK_V

    c = tl.arange(0, C)
    i = tl.arange(0, BLOCK_K)
    j = column + tl.arange(0, BLOCK_V)
    in_state = (i < K)[:, None] & (j < V)[None, :]
    visible = c[:, None] <= c[None, :] if REVERSE else c[:, None] >= c[None, :]
    if first_state is None:
        S = tl.zeros([BLOCK_K, BLOCK_V], tl.float32)
    else:
        S = tl.load(_state_pointers(first_state, b, h, i, j), in_state, 0.0)

    count = tl.cdiv(T, C)
    for n in range(count):
        t = tl.cast(count - 1 - n if REVERSE else n, tl.int32) * C
        q = load_chunk(qs, (b, h, t, 0), T, K, C, BLOCK_K)
        k = load_chunk(ks, (b, h, t, 0), T, K, C, BLOCK_K)
        v = load_chunk(vs, (b, h, t, column), T, V, C, BLOCK_V)

        # Only loaded tiles are transposed: on Hopper, Triton up to 3.7.0 can miscompile a dot
        # whose operand is another dot's transposed result.
        A = tl.where(visible, dot(q, tl.trans(k)), 0.0)
        o = _read_chunk(q, S, A, v)
        S = dot(tl.trans(k), v, S)
        store_chunk(os, (b, h, t, column), T, V, narrow(o * scale, q.dtype))

    if last_state is not None:
        tl.store(_state_pointers(last_state, b, h, i, j), S, in_state)


def _choose_tiles(gpu: hardware.Hardware, v: Tensor, block_k: int) -> Tiles:
    """The table's tiles, with the state cut narrower where that wastes less or fills the GPU."""
    batch, heads, _, value_dim = v.shape
    tiles = (LARGE_TILES if gpu.fits_large_tiles else SMALL_TILES)[v.element_size(), block_k]
    while (half := tiles.block_v // 2) >= NARROWEST_BLOCK_V and (
        half >= value_dim or batch * heads * cdiv(value_dim, half) <= gpu.multiprocessors
    ):
        tiles = tiles._replace(block_v=half)
    return tiles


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
    gpu = hardware.describe(q.device)
    block_k = max(64, next_power_of_2(key_dim))
    tiles = _choose_tiles(gpu, v, block_k)
    target = chunks.writable(out)

    with hardware.device_of(q):
        if q.is_cuda:
            # Encoding a descriptor needs a current context, which a thread such as autograd's
            # lacks until it first calls the CUDA runtime.
            torch.cuda.set_device(q.get_device())
        _sweep[(batch * heads * cdiv(value_dim, tiles.block_v),)](
            *(chunks.describe(x, tiles.chunk, block_k, gpu) for x in (q, k)),
            *(chunks.describe(x, tiles.chunk, tiles.block_v, gpu) for x in (v, target)),
            *(None if x is None else (x, x.stride()) for x in (first_state, last_state)),
            scale,
            length,
            heads,
            K=key_dim,
            V=value_dim,
            REVERSE=reverse,
            C=tiles.chunk,
            BLOCK_K=block_k,
            BLOCK_V=tiles.block_v,
            num_warps=tiles.warps,
            num_stages=tiles.stages,
            **LAUNCH_OPTIONS,
        )
    if target is not out:
        out.copy_(target[..., :value_dim])
