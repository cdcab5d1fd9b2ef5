"""The delta rule's tile sizes, from a fixed table."""

from typing import NamedTuple

import torch

from safeops_kernels.common.hardware import Hardware, cdiv, next_power_of_2

NARROWEST_BLOCK_V = 16


class Sweep(NamedTuple):
    block_v: int
    stages: int
    warps: int = 4


class Blocks(NamedTuple):
    """For `differentiate`. In 16 bits, Triton 3.6 miscompiled a block_k of 32."""

    block_k: int
    block_v: int


class Tiles(NamedTuple):
    chunk: int
    sweep: Sweep
    gradients: Blocks
    solving_registers: int | None = None  # a cap, so that more programs share a multiprocessor


_FLOAT32, _SMALL, _LARGE = Blocks(32, 32), Blocks(64, 64), Blocks(64, 128)
# By (bytes per element, BLOCK_K).
LARGE_TILES = {
    (2, 64): Tiles(64, Sweep(64, 3), _LARGE, 128),
    (2, 128): Tiles(64, Sweep(64, 3), _LARGE, 128),
    (2, 256): Tiles(64, Sweep(64, 2), _LARGE),
    (4, 64): Tiles(32, Sweep(32, 2), _FLOAT32),
    (4, 128): Tiles(32, Sweep(32, 2), _FLOAT32),
    (4, 256): Tiles(16, Sweep(32, 2), _FLOAT32),
}
SMALL_TILES = LARGE_TILES | {
    (2, 64): Tiles(32, Sweep(64, 2), _SMALL),
    (2, 128): Tiles(32, Sweep(64, 2), _SMALL),
    (2, 256): Tiles(32, Sweep(32, 2), _SMALL),
    (4, 128): Tiles(16, Sweep(32, 2), _FLOAT32),
    (4, 256): Tiles(16, Sweep(16, 1), _FLOAT32),
}
WIDE_SWEEP = Sweep(128, 3, warps=8)  # two warp groups, which read q and k once for both


def block_k_for(key_dim: int) -> int:
    return max(64, next_power_of_2(key_dim))


def choose(gpu: Hardware, dtype: torch.dtype, key_dim: int, value_dim: int, heads: int) -> Tiles:
    """`heads` counts those of all sequences.

    Time can't be cut as it is without beta, so only the state's width can fill the GPU.
    """
    row = dtype.itemsize, block_k_for(key_dim)
    tiles = (LARGE_TILES if gpu.fits_large_tiles else SMALL_TILES)[row]
    if tiles.gradients == _LARGE and value_dim <= _SMALL.block_v:
        tiles = tiles._replace(gradients=_SMALL)
    width = tiles.sweep.block_v

    def fits(block_v: int) -> bool:
        return heads * cdiv(value_dim, block_v) <= gpu.multiprocessors

    if gpu.fits_large_tiles and row == (2, 128) and value_dim > width and not fits(width):
        return tiles._replace(sweep=WIDE_SWEEP)
    while dtype.itemsize == 2 and width > NARROWEST_BLOCK_V and fits(width // 2):
        width //= 2
    return tiles._replace(sweep=tiles.sweep._replace(block_v=width))
