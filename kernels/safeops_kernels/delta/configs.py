"""The delta rule's tile sizes, from a fixed table; where to split time; the size of its WY buffer.

This file imports without Triton, because a graph sizes that buffer without knowing the GPU.
"""

from functools import lru_cache
from typing import NamedTuple

import torch
from torch import Tensor

from safeops_kernels.args import LinearInputs
from safeops_kernels.common.hardware import Hardware, cdiv, next_power_of_2

NARROWEST_BLOCK_V = 16
GATES = 8  # numbers that the WY buffer holds for each token
MOST_MEMBERS = 4


class Scan(NamedTuple):
    """For the kernels that carry a state through time."""

    block_v: int
    stages: int
    warps: int = 4


class Blocks(NamedTuple):
    """For gradients. Triton 3.6 miscompiled `delta_chunk_bwd` in 16 bits at a block_k of 32."""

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
    (2, 64): Config(64, Scan(64, 3), _LARGE, 168),
    (2, 128): Config(64, Scan(64, 3), _LARGE, 168),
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


def choose(gpu: Hardware, dtype: torch.dtype, key_dim: int) -> Config:
    table = LARGE_TILES if gpu.fits_large_tiles else SMALL_TILES
    return table[dtype.itemsize, block_k_for(key_dim)]


def fit_decayed_tiles(gpu: Hardware, scan: Scan, inputs: LinearInputs, chunk: int) -> Scan:
    """With a decay for each channel a scan loads more, so fewer stages fit in shared memory."""
    block_k, size = block_k_for(inputs.state_shape.K), inputs.v.dtype.itemsize
    keys = 2 if inputs.beta is None else 3
    stage = chunk * (keys * block_k + scan.block_v + chunk) * size + 8 * block_k
    stored = scan.block_v * (chunk + block_k) * size + 1024
    return scan._replace(stages=min(scan.stages, max((gpu.shared_memory - stored) // stage, 1)))


def members_of(group: int) -> int:
    """How many of a GQA group's value heads one program of a chunk takes in turn."""
    return max(count for count in range(1, MOST_MEMBERS + 1) if group % count == 0)


class Job(NamedTuple):
    """What a schedule depends on."""

    dtype: torch.dtype
    key_dim: int
    value_dim: int
    length: int
    heads: int
    directions: int  # in time: 1, or in a backward pass 2
    rows: int
    packed: int  # the number of packed sequences, or 0
    decays: bool


class Schedule(NamedTuple):
    scan: Scan
    segment_length: int  # the whole length if time isn't split
    parts: int = 1  # of each segment, in state passing


# Times, in units of one chunk of a forward scan with the table's tiles.
_WIDE_CHUNK = 1.5
_SCAN_START = 4  # making descriptors, loading the state and filling the pipeline
_MAPPED_CHUNK = 0.45  # a chunk of `delta_segment_map`, for each direction
_PASSING_LAUNCHES = 8
_PASSING_STEP = 0.8  # a step of `delta_state_passing`
_SPLIT_MARGIN = 1.1  # splitting also takes memory and host time, so it must win clearly
_PART_CHUNKS, _MOST_PARTS = 32, 8
_MOST_SPLIT_KEY_DIM = 128  # a wider transition matrix doesn't fit on chip


def _unsplit_scan(gpu: Hardware, job: Job, table: Scan, widest: Scan) -> Scan:
    """With the state's columns shared among more programs, while multiprocessors stand idle."""
    scans = (job.packed or job.rows) * job.heads * job.directions

    def fits(block_v: int) -> bool:
        return scans * cdiv(job.value_dim, block_v) <= gpu.multiprocessors

    if not fits(width := table.block_v):
        return widest
    while job.dtype.itemsize == 2 and width > NARROWEST_BLOCK_V and fits(width // 2):
        width //= 2
    return table._replace(block_v=width)


@lru_cache(maxsize=4096)
def schedule(gpu: Hardware, job: Job) -> Schedule:
    """The quicker of two ways to fill the GPU: narrower states, or time split into segments.

    The host doesn't know how long packed sequences are, so it allows for one that fills the row.
    But they may well fill the GPU as they are, so it never cuts them short.
    """
    config, slots = choose(gpu, job.dtype, job.key_dim), gpu.multiprocessors
    table, chunks = config.scan, cdiv(job.length, config.chunk)
    row = job.dtype.itemsize, block_k_for(job.key_dim)
    is_wide = gpu.fits_large_tiles and row == (2, 128) and job.value_dim > table.block_v
    widest, scans = WIDE_SCAN if is_wide else table, job.rows * job.heads * job.directions

    def time(found: Schedule) -> float:
        count, each = cdiv(job.length, found.segment_length), found.segment_length / config.chunk
        waves = cdiv(scans * count * cdiv(job.value_dim, found.scan.block_v), slots)
        scanning = waves * (each * (_WIDE_CHUNK if found.scan == WIDE_SCAN else 1) + _SCAN_START)
        if count == 1:
            return scanning
        # Heads that decay spare about half of the maps' work.
        blocks = (job.value_dim + job.key_dim) / table.block_v / (2 if job.decays else 1)
        mapping = _MAPPED_CHUNK * job.directions * scans * blocks * each * (count - 1) / slots
        chaining = _PASSING_STEP * (count - 1) * found.parts
        passing = _PASSING_LAUNCHES + max(mapping, each / found.parts) + chaining
        return (scanning + passing) * _SPLIT_MARGIN

    choices = [Schedule(_unsplit_scan(gpu, job, table, widest), job.length)]
    for scan in (widest, table) if job.key_dim <= _MOST_SPLIT_KEY_DIM else ():
        most = slots // (scans * cdiv(job.value_dim, scan.block_v))
        most = min(most, chunks // (_PART_CHUNKS if job.packed > 1 else 1))
        for count in sorted({most, *(2**n for n in range(most.bit_length()))} - {0, 1}):
            each = cdiv(chunks, count)
            parts = min(cdiv(each, _PART_CHUNKS), _MOST_PARTS)
            choices.append(Schedule(scan, each * config.chunk, parts))
    return min(choices, key=time)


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
