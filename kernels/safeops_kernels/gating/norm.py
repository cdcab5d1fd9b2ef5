"""Each head's RMS norm with its output gate, in one pass each way.

    y = x / sqrt(mean(x²) + eps) · weight · silu(gate)

The backward pass computes the norm and the activation again, so only x and the gate are saved.
"""

import triton
import triton.language as tl

from safeops_kernels.common import tile_io
from safeops_kernels.common.activations import inverse_rms, silu, silu_slope
from safeops_kernels.common.launch import entry_point
from safeops_kernels.common.tile_io import Tokens


# fmt: off
@entry_point
@triton.jit(do_not_specialize=["T", "H"])
def gated_rms_norm_fwd(
    T: tl.tensor, H: tl.tensor, xs: Tokens, gates: Tokens,  # which may be None
    weight: tl.tensor, ys: Tokens, eps: tl.float32,
    SIZE: tl.constexpr, D: tl.constexpr, BLOCK_D: tl.constexpr,  # D is SIZE, padded
) -> None:
    # fmt: on
    block = tile_io.find_block(T, H, BLOCK_D)
    x = tile_io.load_block(xs, block, block.h, D)
    factor = tl.load(weight + block.d, block.d < SIZE, 0.0).to(tl.float32)[None, :]
    if gates is not None:
        factor *= silu(tile_io.load_block(gates, block, block.h, D))
    r = inverse_rms(tl.sum(x * x, 1, keep_dims=True), SIZE, eps)
    tile_io.store_block(ys, block, D, x * r * factor)


# fmt: off
@entry_point
@triton.jit(do_not_specialize=["T", "H"])
def gated_rms_norm_bwd(
    T: tl.tensor, H: tl.tensor, xs: Tokens, gates: Tokens, weight: tl.tensor, dys: Tokens,
    dxs: Tokens, d_gates: Tokens, partials: tl.tensor,  # [programs, SIZE], for the weight
    eps: tl.float32, SIZE: tl.constexpr, D: tl.constexpr, BLOCK_D: tl.constexpr,
) -> None:
    # fmt: on
    block = tile_io.find_block(T, H, BLOCK_D)
    x, dy = tile_io.load_block(xs, block, block.h, D), tile_io.load_block(dys, block, block.h, D)
    w = tl.load(weight + block.d, block.d < SIZE, 0.0).to(tl.float32)[None, :]
    if gates is not None:
        gate = tile_io.load_block(gates, block, block.h, D)
    r = inverse_rms(tl.sum(x * x, 1, keep_dims=True), SIZE, eps)
    x = tl.where(block.live[:, None], x * r, 0.0)  # eps may be 0
    if gates is not None:
        tile_io.store_block(d_gates, block, D, dy * x * w * silu_slope(gate))
        dy *= silu(gate)
    at = partials + tl.program_id(0).to(tl.int64) * SIZE + block.d
    d_weight, dy = tl.sum(dy * x, 0), dy * w
    tile_io.store_block(dxs, block, D, r * (dy - x * (tl.sum(dy * x, 1, keep_dims=True) / SIZE)))
    tl.store(at, d_weight, block.d < SIZE)
