"""The attention kernel's tile sizes, and how many programs share a tile's slots."""

from typing import NamedTuple

from safeops_kernels.hardware import Hardware

MAX_SPLITS = 64
PROGRAMS_PER_MULTIPROCESSOR = 2


class Tiles(NamedTuple):
    block_m: int
    block_n: int
    warps: int
    stages: int


# By (bytes per element of q, BLOCK_D): one for decode, one for prefill.
LARGE_TILES = {
    (2, 64): (Tiles(16, 64, 4, 3), Tiles(128, 64, 4, 3)),
    (2, 128): (Tiles(16, 64, 4, 3), Tiles(128, 128, 8, 3)),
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


def choose(
    gpu: Hardware, element_size: int, block_d: int, rows: int, *, paged: bool, fp8: bool
) -> Tiles:
    """For sequences that have, on average, this many (token, query head) pairs a KV head."""
    decode, prefill = (LARGE_TILES if gpu.fits_large_tiles else SMALL_TILES)[element_size, block_d]
    tiles = decode if rows <= 2 * decode.block_m else prefill
    if fp8:  # the scales and the widened tiles need registers too
        tiles = tiles._replace(block_n=min(tiles.block_n, 64))
    # Triton divides the stages between the loads of pages and the loads that depend on them.
    return tiles._replace(stages=2 * tiles.stages - 1) if paged else tiles


def count_splits(gpu: Hardware, tiles: int, slot_blocks: int) -> int:
    """The largest power of two that neither overfills the GPU nor leaves a split too little."""
    programs = PROGRAMS_PER_MULTIPROCESSOR * gpu.multiprocessors
    most = min(programs // tiles, slot_blocks // 2, MAX_SPLITS)
    return 1 << (max(most, 1).bit_length() - 1)
