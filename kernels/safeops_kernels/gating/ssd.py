"""What Mamba-2 has around its recurrence, each in one pass.

v = dt · x          y = linear_attention(C, B, v) + skip · x
"""

import triton
import triton.language as tl

from safeops_kernels.common import tile_io
from safeops_kernels.common.launch import entry_point
from safeops_kernels.common.tile_io import Block, Tokens


@triton.jit
def _places(block: Block, T: tl.tensor, H: tl.tensor) -> tl.tensor:
    """In a contiguous [B, T, H] tensor."""
    return (block.b.to(tl.int64) * T + block.t) * H + block.h


# fmt: off
@entry_point
@triton.jit(do_not_specialize=["T", "H"])
def ssd_values(
    T: tl.tensor, H: tl.tensor, xs: Tokens, dt: tl.tensor, vs: Tokens,
    D: tl.constexpr, BLOCK_D: tl.constexpr,
) -> None:
    # fmt: on
    block = tile_io.find_block(T, H, BLOCK_D)
    step = tl.load(dt + _places(block, T, H), block.live, 0.0).to(tl.float32)[:, None]
    tile_io.store_block(vs, block, D, step * tile_io.load_block(xs, block, block.h, D))


# fmt: off
@entry_point
@triton.jit(do_not_specialize=["T", "H"])
def ssd_add_skip(
    T: tl.tensor, H: tl.tensor, xs: Tokens, skip: tl.tensor, ys: Tokens,  # in place
    D: tl.constexpr, BLOCK_D: tl.constexpr,
) -> None:
    # fmt: on
    block = tile_io.find_block(T, H, BLOCK_D)
    x, y = tile_io.load_block(xs, block, block.h, D), tile_io.load_block(ys, block, block.h, D)
    tile_io.store_block(ys, block, D, y + tl.load(skip + block.h).to(tl.float32) * x)


# fmt: off
@entry_point
@triton.jit(do_not_specialize=["T", "H"])
def ssd_bwd(
    T: tl.tensor, H: tl.tensor, xs: Tokens, dt: tl.tensor, skip: tl.tensor, dys: Tokens,
    dvs: Tokens,  # which becomes x's gradient
    d_dt: tl.tensor, partials: tl.tensor,  # [programs], for the skip
    D: tl.constexpr, BLOCK_D: tl.constexpr,
) -> None:
    # fmt: on
    block = tile_io.find_block(T, H, BLOCK_D)
    x, dy = tile_io.load_block(xs, block, block.h, D), tile_io.load_block(dys, block, block.h, D)
    dv, at = tile_io.load_block(dvs, block, block.h, D), _places(block, T, H)
    step = tl.load(dt + at, block.live, 0.0).to(tl.float32)[:, None]
    tile_io.store_block(dvs, block, D, step * dv + tl.load(skip + block.h).to(tl.float32) * dy)
    tl.store(d_dt + at, tl.sum(dv * x, 1), block.live)
    tl.store(partials + tl.program_id(0), tl.sum(dy * x))
