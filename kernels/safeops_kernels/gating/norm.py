"""Each head's RMS norm with its output gate, in one pass each way.

    y = norm(x) · act(gate), or gate first, norm(x · act(gate))
    norm(x) = x / sqrt(mean(x²) + eps) · weight

The backward pass computes the norm and the activation again, so only x and the gate are saved.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from safeops_kernels.common import tile_io
from safeops_kernels.common.activations import inverse_rms, sigmoid, silu, silu_slope
from safeops_kernels.common.launch import entry_point
from safeops_kernels.common.tile_io import Block, Tokens


class Tiles(NamedTuple):
    """The compile-time options. A program takes `turns` tiles of `rows` tokens of one head."""

    size: int
    weight_stride: int  # between heads: 0 if they share it
    sigmoid: bool
    gate_first: bool
    BLOCK_D: int
    rows: int
    turns: int
    stages: int  # tiles that are being loaded at once


@triton.jit
def _find_block(T: tl.tensor, H: tl.tensor, turn: tl.tensor, TILES: tl.constexpr) -> Block:
    ROWS: tl.constexpr = TILES.rows
    block, blocks = tl.program_id(0) // H, tl.cdiv(T, ROWS * TILES.turns)
    t = (block % blocks * TILES.turns + turn) * ROWS + tl.arange(0, ROWS)
    return Block(block // blocks, t, tl.program_id(0) % H, tl.arange(0, TILES.BLOCK_D), t < T)


@triton.jit
def _load_weight(weight: tl.tensor, H: tl.tensor, TILES: tl.constexpr) -> tl.tensor:
    weight, d = weight + tl.program_id(0) % H * TILES.weight_stride, tl.arange(0, TILES.BLOCK_D)
    return tl.load(weight + d, d < TILES.size, 0.0).to(tl.float32)[None, :]


@triton.jit
def _activate(gate: tl.tensor, TILES: tl.constexpr) -> tl.tensor:
    return sigmoid(gate) if TILES.sigmoid else silu(gate)


@triton.jit
def _slope(gate: tl.tensor, TILES: tl.constexpr) -> tl.tensor:
    return sigmoid(gate) * sigmoid(-gate) if TILES.sigmoid else silu_slope(gate)


# fmt: off
@entry_point
@triton.jit(do_not_specialize=["T", "H"])
def gated_rms_norm_fwd(
    T: tl.tensor, H: tl.tensor, xs: Tokens, gates: Tokens,  # which may be None
    weight: tl.tensor, ys: Tokens, eps: tl.float32, TILES: tl.constexpr,
) -> None:
    # fmt: on
    D: tl.constexpr = TILES.size
    block = _find_block(T, H, 0, TILES)
    x, factor = tile_io.load_block(xs, block, block.h, D), _load_weight(weight, H, TILES)
    if gates is not None:
        gate = _activate(tile_io.load_block(gates, block, block.h, D), TILES)
        if TILES.gate_first:
            x *= gate
        else:
            factor *= gate
    r = inverse_rms(tl.sum(x * x, 1, keep_dims=True), D, eps)
    tile_io.store_block(ys, block, D, x * r * factor)


# fmt: off
@entry_point
@triton.jit(do_not_specialize=["T", "H"])
def gated_rms_norm_bwd(
    T: tl.tensor, H: tl.tensor, xs: Tokens, gates: Tokens, weight: tl.tensor, dys: Tokens,
    dxs: Tokens, d_gates: Tokens, partials: tl.tensor,  # [programs, size], for the weight
    eps: tl.float32, TILES: tl.constexpr,
) -> None:
    # fmt: on
    D: tl.constexpr = TILES.size
    GATE_LAST: tl.constexpr = gates is not None and not TILES.gate_first
    GATE_FIRST: tl.constexpr = gates is not None and TILES.gate_first
    w, d = _load_weight(weight, H, TILES), tl.arange(0, TILES.BLOCK_D)
    d_weight = tl.zeros(d.shape, tl.float32)
    for turn in tl.range(TILES.turns, num_stages=TILES.stages):
        block = _find_block(T, H, turn, TILES)
        x = tile_io.load_block(xs, block, block.h, D)
        dy = tile_io.load_block(dys, block, block.h, D)
        if gates is not None:
            gate = tile_io.load_block(gates, block, block.h, D)
        u = x * _activate(gate, TILES) if GATE_FIRST else x
        r = inverse_rms(tl.sum(u * u, 1, keep_dims=True), D, eps)
        u = tl.where(block.live[:, None], u * r, 0.0)  # eps may be 0
        if GATE_LAST:
            tile_io.store_block(d_gates, block, D, dy * u * w * _slope(gate, TILES))
            dy *= _activate(gate, TILES)
        d_weight += tl.sum(dy * u, 0)
        dy *= w
        dx = r * (dy - u * (tl.sum(dy * u, 1, keep_dims=True) / D))
        if GATE_FIRST:
            tile_io.store_block(d_gates, block, D, dx * x * _slope(gate, TILES))
            dx *= _activate(gate, TILES)
        tile_io.store_block(dxs, block, D, dx)
    tl.store(partials + tl.program_id(0).to(tl.int64) * D + d, d_weight, d < D)
