"""The delta rule's tile sizes, from a fixed table, and the size of its WY buffer.

This file imports without Triton, because a graph sizes that buffer without knowing the GPU.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from safeops_kernels.common.hardware import Hardware, cdiv, next_power_of_2

NARROWEST_BLOCK_V = 16
GATES = 4  # numbers that the WY buffer holds for each token


class Scan(NamedTuple):
    """For `delta_chunk_fwd` and `delta_chunk_bwd_state`."""

    block_v: int
    stages: int
    warps: int = 4


class Blocks(NamedTuple):
    """For `delta_chunk_bwd`. In 16 bits, Triton 3.6 miscompiled a block_k of 32."""

    block_k: int
    block_v: int


class Config(NamedTuple):
    chunk: int
    scan: Scan
    gradients: Blocks
    wy_registers: int | None = None  # a cap, so that more programs share a multiprocessor


_FLOAT32, _SMALL, _LARGE = Blocks(32, 32), Blocks(64, 64), Blocks(64, 128)
# By (bytes per element, BLOCK_K).
LARGE_TILES = {
    (2, 64): Config(64, Scan(64, 3), _LARGE, 128),
    (2, 128): Config(64, Scan(64, 3), _LARGE, 128),
    (2, 256): Config(64, Scan(64, 2), _LARGE),
    (4, 64): Config(32, Scan(32, 2), _FLOAT32),
    (4, 128): Config(32, Scan(32, 2), _FLOAT32),
    (4, 256): Config(16, Scan(32, 2), _FLOAT32),
}
SMALL_TILES = LARGE_TILES | {
    (2, 64): Config(32, Scan(64, 2), _SMALL),
    (2, 128): Config(32, Scan(64, 2), _SMALL),
    (2, 256): Config(32, Scan(32, 2), _SMALL),
    (4, 128): Config(16, Scan(32, 2), _FLOAT32),
    (4, 256): Config(16, Scan(16, 1), _FLOAT32),
}
WIDE_SCAN = Scan(128, 3, warps=8)  # two warp groups, which read q and k once for both


def block_k_for(key_dim: int) -> int:
    return max(64, next_power_of_2(key_dim))


def choose(gpu: Hardware, dtype: torch.dtype, key_dim: int, value_dim: int, heads: int) -> Config:
    """`heads` counts those of all sequences.

    Time can't be split as it is without beta, so only the state's width can fill the GPU.
    """
    row = dtype.itemsize, block_k_for(key_dim)
    config = (LARGE_TILES if gpu.fits_large_tiles else SMALL_TILES)[row]
    if config.gradients == _LARGE and value_dim <= _SMALL.block_v:
        config = config._replace(gradients=_SMALL)
    width = config.scan.block_v

    def fits(block_v: int) -> bool:
        return heads * cdiv(value_dim, block_v) <= gpu.multiprocessors

    if gpu.fits_large_tiles and row == (2, 128) and value_dim > width and not fits(width):
        return config._replace(scan=WIDE_SCAN)
    while dtype.itemsize == 2 and width > NARROWEST_BLOCK_V and fits(width // 2):
        width //= 2
    return config._replace(scan=config.scan._replace(block_v=width))


def count_chunks(v: Tensor, packed: int, chunk: int) -> int:
    """Of one head, in all sequences. `varlen.Sequence` says how packed ones are numbered."""
    batch, length, _, _ = v.shape
    return length // chunk + packed if packed else batch * cdiv(length, chunk)


def wy_bytes(v: Tensor, packed: int, chunk: int | None = None) -> int:
    """By default for the longest chunks of any table, which is enough for shorter ones."""
    chunk = chunk or 128 // v.dtype.itemsize
    tokens = v.shape[2] * count_chunks(v, packed, chunk) * chunk
    # A token has a row in each of two matrices, and its gates are twice as wide as the inputs.
    return tokens * (2 * chunk + 2 * GATES) * v.dtype.itemsize
