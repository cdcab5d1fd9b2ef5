"""The attention kernel's tile sizes, and how many programs share a tile's slots."""

from typing import NamedTuple

from safeops_kernels.common.hardware import Hardware

MAX_SPLITS = 64
MERGED_AT_ONCE = 512  # numbers, by a program of one warp
WARPS_PER_MULTIPROCESSOR = 8


class Tiles(NamedTuple):
    block_m: int
    block_n: int
    warps: int
    stages: int


# By (bytes per element of q, BLOCK_D): one for decode, one for prefill.
LARGE_TILES = {
    (2, 64): (Tiles(16, 64, 4, 3), Tiles(128, 64, 4, 3)),
    (2, 128): (Tiles(16, 64, 4, 3), Tiles(128, 64, 8, 3)),
    (2, 256): (Tiles(16, 32, 4, 3), Tiles(64, 32, 4, 2)),
    (4, 64): (Tiles(16, 32, 4, 2), Tiles(32, 32, 4, 2)),
    (4, 128): (Tiles(16, 32, 4, 2), Tiles(32, 32, 4, 2)),
    (4, 256): (Tiles(16, 16, 4, 2), Tiles(16, 16, 4, 2)),
}
SMALL_TILES = LARGE_TILES | {
    (2, 128): (Tiles(16, 64, 4, 2), Tiles(64, 32, 4, 3)),
    (2, 256): (Tiles(16, 32, 4, 2), Tiles(32, 32, 4, 2)),
    (4, 256): (Tiles(16, 16, 4, 1), Tiles(16, 16, 4, 1)),
}
# Decoding from fp8 is bound by instructions. Programs of one warp have no barriers to wait at.
FP8_DECODE_TILES = {
    (2, 64): Tiles(16, 32, 1, 3),
    (2, 128): Tiles(16, 32, 1, 3),
    (2, 256): Tiles(16, 16, 1, 3),
}


def choose(
    gpu: Hardware, element_size: int, block_d: int, rows: int, *, paged: bool, fp8: bool
) -> Tiles:
    """For sequences that have, on average, this many (token, query head) pairs a KV head."""
    decode, prefill = (LARGE_TILES if gpu.fits_large_tiles else SMALL_TILES)[element_size, block_d]
    if fp8:
        decode = FP8_DECODE_TILES.get((element_size, block_d), decode)
    tiles = decode if rows <= 2 * decode.block_m else prefill
    # Triton divides the stages between the loads of pages and the loads that depend on them.
    return tiles._replace(stages=2 * tiles.stages - 1) if paged else tiles


def count_splits(gpu: Hardware, tiles: Tiles, programs: int, slots: int) -> int:
    """The largest power of two that neither overfills the GPU nor leaves a split too little."""
    room = max(WARPS_PER_MULTIPROCESSOR // tiles.warps, 2) * gpu.multiprocessors
    most = min(room // programs, slots // (2 * tiles.block_n), MAX_SPLITS)
    return 1 << (max(most, 1).bit_length() - 1)
