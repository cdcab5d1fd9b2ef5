"""Tile sizes from a fixed table, and where to cut time. Nothing is tuned at run time."""

from functools import cache, lru_cache
from typing import NamedTuple

import torch

from safeops_kernels.common.hardware import Hardware, cdiv, next_power_of_2
from safeops_kernels.common.primitives import LAUNCH_OPTIONS
from safeops_kernels.common.varlen import BLOCK

NARROWEST_BLOCK_V = 32  # narrower ones only read q and k more often


class Tiles(NamedTuple):
    chunk: int
    block_v: int
    stages: int
    block_k: int
    tma: bool

    @property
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
    laden: Tiles  # for one that also normalizes, or finds terms of the decay's gradient
    paired: Tiles  # for one that holds two states
    summing: Tiles  # for `carry`


# By (bytes per element, BLOCK_K). Each entry is (chunk, block_v, stages).
LARGE_TILES = {
    (2, 64): [(64, 64, 3), (64, 64, 3), (64, 64, 3), (64, 64, 4)],
    (2, 128): [(64, 128, 3), (64, 64, 2), (64, 32, 2), (64, 64, 4)],
    (2, 256): [(64, 64, 2), (64, 64, 2), (64, 32, 2), (64, 64, 3)],
    (4, 64): [(32, 32, 2)] * 4,
    (4, 128): [(16, 32, 2)] * 4,
    (4, 256): [(16, 32, 2), (16, 16, 2), (16, 16, 2), (16, 32, 2)],
}
SMALL_TILES = {
    (2, 64): [(64, 64, 2), (32, 64, 2), (32, 64, 2), (64, 64, 3)],
    (2, 128): [(32, 64, 3), (32, 64, 2), (32, 32, 2), (32, 64, 3)],
    (2, 256): [(32, 32, 2)] * 4,
    (4, 64): [(32, 32, 2)] * 4,
    (4, 128): [(16, 32, 2)] * 4,
    (4, 256): [(16, 16, 1)] * 4,
}


@cache
def choices(gpu: Hardware, dtype: torch.dtype, key_dim: int, value_dim: int) -> Choices:
    """The table's tiles for a [key_dim, value_dim] state, no wider than it needs."""
    block_k = max(64, next_power_of_2(key_dim))
    widest = max(NARROWEST_BLOCK_V, next_power_of_2(value_dim))
    row = (LARGE_TILES if gpu.fits_large_tiles else SMALL_TILES)[dtype.itemsize, block_k]
    lean, *others = (
        Tiles(chunk, min(width, widest), stages, block_k, gpu.uses_tma)
        for chunk, width, stages in row
    )
    # A small state alone leaves registers for addresses, and descriptors take microseconds to make.
    return Choices(lean._replace(tma=lean.tma and block_k > 64), *others)


def for_sweep(choices: Choices, dtype: torch.dtype, *, decays: bool, laden: bool) -> Tiles:
    # Keeping float16 in range takes the registers that decay needs.
    return choices.laden if laden or (decays and dtype == torch.float16) else choices.lean


def for_carry(
    gpu: Hardware, dtype: torch.dtype, shape: tuple[int, int, int], like: Tiles | None
) -> Tiles:
    """With the chunks of the sweep whose tiles are `like`, if one is given."""
    summing = choices(gpu, dtype, *shape[:2]).summing
    return summing if like is None else summing._replace(chunk=like.chunk)


def narrowed(gpu: Hardware, tiles: Tiles, sweeps: int, value_dim: int) -> Tiles:
    """With the state's columns shared among more programs, while multiprocessors stand idle."""
    while (half := tiles.block_v // 2) >= NARROWEST_BLOCK_V and (
        sweeps * cdiv(value_dim, half) <= gpu.multiprocessors
    ):
        tiles = tiles._replace(block_v=half)
    return tiles


class Schedule(NamedTuple):
    tiles: Tiles
    segment_length: int


# Times, in units of one chunk of a sweep with the table's tiles.
_PIECE = 3  # making descriptors, loading the state and filling the pipeline
_CARRY_LAUNCHES = 8
_CARRY_CHUNK = 0.45  # summing a chunk, rather than sweeping it
_CHAIN_STEP = 0.2
_SHARED_WORK = 0.55  # the part of a chunk that a narrower state doesn't shorten
_CUT_MARGIN = 1.1  # cutting also takes memory and host time, so it must win clearly


@lru_cache(maxsize=4096)
def schedule(
    gpu: Hardware, tiles: Tiles, sweeps: int, length: int, value_dim: int, packed: int
) -> Schedule:
    """The quicker of two ways to fill the GPU: narrower states, or time cut into segments.

    `sweeps` counts rows, heads and roles. `packed` is the number of packed sequences, or 0.
    """
    narrow = narrowed(gpu, tiles, sweeps, value_dim)
    programs = sweeps * cdiv(value_dim, tiles.block_v)
    # With three stages, one program keeps its multiprocessor busy. With two it waits for each
    # load, and a second program runs meanwhile if it fits.
    slots = gpu.multiprocessors * (2 if tiles.stages < 3 and tiles.block_k < 256 else 1)
    chunks, pieces = cdiv(length, tiles.chunk), max(packed, 1)

    def time(count: int) -> float:
        own = chunks / count + _PIECE * (1 + (pieces - 1) / count)
        sweeping = cdiv(programs * count, slots) * own
        if count == 1:
            return sweeping * (_SHARED_WORK + (1 - _SHARED_WORK) * narrow.block_v / tiles.block_v)
        summed = chunks / max(count, pieces) * max(1, programs * (count - 1) / slots)
        carrying = _CARRY_LAUNCHES + _CARRY_CHUNK * summed + _CHAIN_STEP * count
        return (sweeping + carrying) * _CUT_MARGIN

    most = min(max(chunks, pieces), cdiv(4 * slots, programs))
    filling = {max(1, min(most, waves * slots // programs)) for waves in range(1, 5)}
    count = min(sorted({1, *filling, *(2**n for n in range(most.bit_length()))}), key=time)
    if count == 1:
        return Schedule(narrow, length)
    unit = 1 if packed else BLOCK.value
    return Schedule(tiles, cdiv(length, count * unit) * unit)
