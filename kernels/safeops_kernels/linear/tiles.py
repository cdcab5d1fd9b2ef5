"""Tile sizes from a fixed table, and where to cut time. Nothing is tuned at run time."""

from dataclasses import dataclass, replace
from functools import cache, cached_property, lru_cache
from typing import NamedTuple

import torch

from safeops_kernels.hardware import Hardware, cdiv, next_power_of_2
from safeops_kernels.linear.segments import BLOCK
from safeops_kernels.primitives import LAUNCH_OPTIONS

NARROWEST_BLOCK_V = 32  # narrower ones only read q and k more often


@dataclass(frozen=True, eq=False)  # `choices` makes each once, so identity is a quick hash
class Tiles:
    chunk: int
    block_v: int
    stages: int
    residents: int  # programs that fit on one multiprocessor
    block_k: int = 0
    tma: bool = False

    @cached_property
    def arguments(self) -> dict[str, object]:
        return {
            "C": self.chunk,
            "BLOCK_K": self.block_k,
            "BLOCK_V": self.block_v,
            "STAGES": self.stages,
            "TMA": self.tma,
            "num_warps": 4,
            **LAUNCH_OPTIONS,
        }


class Choices(NamedTuple):
    lean: Tiles  # for a sweep that holds just the state
    laden: Tiles  # for one that holds more: a second state, or terms of the decay's gradient
    summing: Tiles  # for `carry`


# By (bytes per element, BLOCK_K).
LARGE_TILES = {
    (2, 64): Choices(Tiles(64, 64, 3, 2), Tiles(64, 64, 3, 2), Tiles(64, 64, 4, 3)),
    (2, 128): Choices(Tiles(64, 128, 3, 1), Tiles(64, 64, 2, 2), Tiles(64, 64, 4, 2)),
    (2, 256): Choices(Tiles(64, 64, 2, 1), Tiles(64, 32, 2, 1), Tiles(64, 64, 3, 1)),
    (4, 64): Choices(Tiles(32, 32, 2, 2), Tiles(32, 32, 2, 2), Tiles(32, 32, 2, 2)),
    (4, 128): Choices(Tiles(16, 32, 2, 2), Tiles(16, 32, 2, 2), Tiles(16, 32, 2, 2)),
    (4, 256): Choices(Tiles(16, 32, 2, 1), Tiles(16, 16, 2, 2), Tiles(16, 32, 2, 2)),
}
SMALL_TILES = {
    (2, 64): Choices(Tiles(64, 64, 2, 1), Tiles(32, 64, 2, 2), Tiles(64, 64, 3, 2)),
    (2, 128): Choices(Tiles(32, 64, 3, 1), Tiles(32, 64, 2, 1), Tiles(32, 64, 3, 2)),
    (2, 256): Choices(Tiles(32, 32, 2, 1), Tiles(32, 32, 2, 1), Tiles(32, 32, 3, 1)),
    (4, 64): Choices(Tiles(32, 32, 2, 2), Tiles(32, 32, 2, 2), Tiles(32, 32, 2, 2)),
    (4, 128): Choices(Tiles(16, 32, 2, 1), Tiles(16, 32, 2, 1), Tiles(16, 32, 2, 2)),
    (4, 256): Choices(Tiles(16, 16, 1, 1), Tiles(16, 16, 1, 1), Tiles(16, 16, 2, 1)),
}


@cache
def choices(gpu: Hardware, dtype: torch.dtype, key_dim: int, value_dim: int) -> Choices:
    """The table's tiles for a [key_dim, value_dim] state, no wider than it needs."""
    block_k = max(64, next_power_of_2(key_dim))
    widest = max(NARROWEST_BLOCK_V, next_power_of_2(value_dim))
    row = (LARGE_TILES if gpu.fits_large_tiles else SMALL_TILES)[dtype.itemsize, block_k]
    return Choices(
        *(
            replace(x, block_v=min(x.block_v, widest), block_k=block_k, tma=gpu.uses_tma)
            for x in row
        )
    )


class Schedule(NamedTuple):
    tiles: Tiles
    segment_length: int


# Times, in units of one chunk of a sweep with the table's tiles.
_PIECE = 3  # making descriptors, loading the state and filling the pipeline
_CARRY_LAUNCHES = 8
_CARRY_CHUNK = 0.45  # summing a chunk, rather than sweeping it
_CHAIN_STEP = 0.2
_SHARED_WORK = 0.55  # the part of a chunk that a narrower state doesn't shorten


@lru_cache(maxsize=4096)
def schedule(
    gpu: Hardware, tiles: Tiles, sweeps: int, length: int, value_dim: int, packed: int
) -> Schedule:
    """The quicker of two ways to fill the GPU: narrower states, or time cut into segments.

    `sweeps` counts rows, heads and roles. `packed` is the number of packed sequences, or 0.
    """
    narrow = tiles
    while (half := narrow.block_v // 2) >= NARROWEST_BLOCK_V and (
        sweeps * cdiv(value_dim, half) <= gpu.multiprocessors
    ):
        narrow = replace(narrow, block_v=half)
    programs = sweeps * cdiv(value_dim, tiles.block_v)
    slots = gpu.multiprocessors * tiles.residents
    chunks, pieces = cdiv(length, tiles.chunk), max(packed, 1)

    def time(count: int) -> float:
        own = chunks / count + _PIECE * (1 + (pieces - 1) / count)
        sweeping = cdiv(programs * count, slots) * own
        if count == 1:
            return sweeping * (_SHARED_WORK + (1 - _SHARED_WORK) * narrow.block_v / tiles.block_v)
        summed = chunks / max(count, pieces) * max(1, programs * (count - 1) / slots)
        return sweeping + _CARRY_LAUNCHES + _CARRY_CHUNK * summed + _CHAIN_STEP * count

    most = min(max(chunks, pieces), cdiv(4 * slots, programs))
    filling = {max(1, min(most, waves * slots // programs)) for waves in range(1, 5)}
    count = min(sorted({1, *filling, *(2**n for n in range(most.bit_length()))}), key=time)
    if count == 1:
        return Schedule(narrow, length)
    unit = 1 if packed else BLOCK.value
    return Schedule(tiles, cdiv(length, count * unit) * unit)
