"""Tile sizes from a fixed table, and where to split time. Nothing is tuned at run time."""

from functools import cache, lru_cache
from typing import NamedTuple

import torch

from safeops_kernels.args import LinearInputs
from safeops_kernels.common.hardware import Hardware, cdiv, next_power_of_2
from safeops_kernels.common.varlen import BLOCK

NARROWEST_BLOCK_V = 32  # narrower ones only read q and k more often
CHECKPOINT_INTERVAL = 1024  # tokens; see `decay_bwd`


class Config(NamedTuple):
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
        }


class Configs(NamedTuple):
    """A row of the tables below."""

    plain: Config  # for a scan that holds just the state
    with_accumulators: Config  # for one that also holds the normalizer's, or the decay gradient's
    two_states: Config  # for `linear_decay_bwd_per_head`
    segment_state: Config  # for `linear_segment_state`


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
def choose(gpu: Hardware, dtype: torch.dtype, rows: int, columns: int) -> Configs:
    """The table's configs for a [rows, columns] state, no wider than it needs."""
    block_k = max(64, next_power_of_2(rows))
    widest = max(NARROWEST_BLOCK_V, next_power_of_2(columns))
    row = (LARGE_TILES if gpu.fits_large_tiles else SMALL_TILES)[dtype.itemsize, block_k]
    found = Configs._make(
        Config(chunk, min(width, widest), stages, block_k, gpu.uses_tma)
        for chunk, width, stages in row
    )
    if gpu.generation > 9 and block_k == 256:  # For sm_100, ptxas runs out of registers otherwise.
        crowded = found.with_accumulators
        found = found._replace(with_accumulators=crowded._replace(block_v=min(crowded.block_v, 32)))
    # A small state alone leaves registers for addresses, and descriptors take microseconds to make.
    return found._replace(plain=found.plain._replace(tma=gpu.uses_tma and block_k > 64))


def for_scan(
    gpu: Hardware, inputs: LinearInputs, *, transposed: bool, accumulators: bool
) -> Config:
    (K, V, _), dtype = inputs.state_shape, inputs.v.dtype
    found = choose(gpu, dtype, V, K) if transposed else choose(gpu, dtype, K, V)
    # Keeping float16 in range takes the registers that decay needs.
    crowded = accumulators or (inputs.log_decay is not None and dtype == torch.float16)
    return found.with_accumulators if crowded else found.plain


def checkpoint_interval(inputs: LinearInputs) -> int:
    """bfloat16's steps are so much finer than its tolerance that it needs fewer checkpoints."""
    sparse = inputs.v.dtype == torch.bfloat16 and not inputs.normalize
    return CHECKPOINT_INTERVAL * (4 if sparse else 1)


def narrowed(gpu: Hardware, config: Config, scans: int, columns: int) -> Config:
    """With the state's columns shared among more programs, while multiprocessors stand idle."""
    while (half := config.block_v // 2) >= NARROWEST_BLOCK_V and (
        scans * cdiv(columns, half) <= gpu.multiprocessors
    ):
        config = config._replace(block_v=half)
    return config


class Schedule(NamedTuple):
    config: Config
    segment_length: int


# Times, in units of one chunk of a scan with the table's tiles.
_SPAN_START = 3  # making descriptors, loading the state and filling the pipeline
_PASSING_LAUNCHES = 8
_SUMMED_CHUNK = 0.45  # a chunk of `linear_segment_state`
_PASSING_STEP = 0.2  # a step of `linear_state_passing`
_SHARED_WORK = 0.55  # the part of a chunk that a narrower state doesn't shorten
_SPLIT_MARGIN = 1.1  # splitting also takes memory and host time, so it must win clearly


@lru_cache(maxsize=4096)
def schedule(
    gpu: Hardware, config: Config, scans: int, length: int, columns: int, packed: int
) -> Schedule:
    """The quicker of two ways to fill the GPU: narrower states, or time split into segments.

    `scans` counts rows, heads and roles. `packed` is the number of packed sequences, or 0.
    """
    narrow = narrowed(gpu, config, scans, columns)
    programs = scans * cdiv(columns, config.block_v)
    # With three stages, one program keeps its multiprocessor busy. With two it waits for each
    # load, and a second program runs meanwhile if it fits.
    slots = gpu.multiprocessors * (2 if config.stages < 3 and config.block_k < 256 else 1)
    chunks, spans = cdiv(length, config.chunk), max(packed, 1)

    def time(count: int) -> float:
        own = chunks / count + _SPAN_START * (1 + (spans - 1) / count)
        scanning = cdiv(programs * count, slots) * own
        if count == 1:
            return scanning * (_SHARED_WORK + (1 - _SHARED_WORK) * narrow.block_v / config.block_v)
        summed = chunks / max(count, spans) * max(1, programs * (count - 1) / slots)
        passing = _PASSING_LAUNCHES + _SUMMED_CHUNK * summed + _PASSING_STEP * count
        return (scanning + passing) * _SPLIT_MARGIN

    most = min(max(chunks, spans), cdiv(4 * slots, programs))
    filling = {max(1, min(most, waves * slots // programs)) for waves in range(1, 5)}
    count = min(sorted({1, *filling, *(2**n for n in range(most.bit_length()))}), key=time)
    if count == 1:
        return Schedule(narrow, length)
    unit = 1 if packed else BLOCK.value
    return Schedule(config, cdiv(length, count * unit) * unit)
