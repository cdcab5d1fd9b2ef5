"""The cache kernels' tile sizes, and the number of splits for split-KV."""

from typing import NamedTuple

from safeops_kernels.common.hardware import Hardware, next_power_of_2

HEAD_SIZES = 64, 128, 192, 256, 576
MAX_SPLITS = 64
COMBINE_TILE = 512  # numbers that a program of one warp combines
WARPS_PER_MULTIPROCESSOR = 8
APPEND_TILE = 4096  # numbers
APPEND_PROGRAMS_PER_MULTIPROCESSOR = 8
CONV_DECODE_TILE = 1, 512  # tokens, channels
CONV_PREFILL_TILE = 32, 64
LAYER_STEP_TILE = 16384  # elements of a state that a program holds at once
LEAST_PAGES, MOST_PAGES, PAGES_PER_WARP = 512, 2048, 128  # that a program validates at a time


class Config(NamedTuple):
    """Of the attention kernel: queries and keys in a tile, warps, and pipeline stages."""

    block_m: int
    block_n: int
    warps: int
    stages: int
    registers: int | None = None  # With 128 a thread, two programs of 8 warps fit at once.
    tma: bool = False


class Widths(NamedTuple):
    """Of a tile's parts. Each is a power of two, or 0 if there is no such part."""

    key: int
    rest: int  # of a key that is taken in two parts
    value: int  # 0 in a latent cache, where the key's first part serves

    @property
    def result(self) -> int:
        return self.value or self.key

    @property
    def head_size(self) -> int:
        """The least of those that the tables below have tiles for."""
        return next(x for x in HEAD_SIZES if x >= max(self.key + self.rest, self.value))


def choose_widths(head_dim: int, value_dim: int, *, latent: bool) -> Widths:
    """A key is taken in two parts if that pads it less, and the first is as wide as a value."""
    key, value = max(next_power_of_2(head_dim), 64), max(next_power_of_2(value_dim), 64)
    rest = next_power_of_2(max(head_dim - key // 2, 16))
    if key <= value or rest == key // 2:
        return Widths(key, 0, 0 if latent else value)
    return Widths(key // 2, rest, 0 if latent else value)


# By (bytes per element of q, head size): one for decode, one for prefill.
LARGE_TILES = {
    (2, 64): (Config(16, 64, 4, 3), Config(128, 64, 4, 3)),
    (2, 128): (Config(16, 64, 4, 3), Config(128, 64, 8, 3)),
    (2, 192): (Config(16, 64, 4, 3), Config(128, 64, 8, 3)),
    (2, 256): (Config(16, 32, 4, 3), Config(64, 32, 4, 2)),
    (2, 576): (Config(16, 32, 4, 2), Config(64, 32, 8, 2)),
    (4, 64): (Config(16, 32, 4, 2), Config(32, 32, 4, 2)),
    (4, 128): (Config(16, 32, 4, 2), Config(32, 32, 4, 2)),
    (4, 192): (Config(16, 16, 4, 2), Config(16, 16, 4, 2)),
    (4, 256): (Config(16, 16, 4, 2), Config(16, 16, 4, 2)),
    (4, 576): (Config(16, 16, 8, 1, 255), Config(16, 16, 8, 1, 255)),  # or ptxas takes 32
}
SMALL_TILES = LARGE_TILES | {
    (2, 128): (Config(16, 64, 4, 2), Config(64, 32, 4, 3)),
    (2, 192): (Config(16, 32, 4, 3), Config(64, 32, 4, 2)),
    (2, 256): (Config(16, 32, 4, 2), Config(32, 32, 4, 2)),
    (2, 576): (Config(16, 32, 4, 2), Config(32, 16, 8, 2)),
    (4, 256): (Config(16, 16, 4, 1), Config(16, 16, 4, 1)),
}
# On Hopper, for a latent cache, whose stages hold no values. A decode step has a row for each of
# 16 to 128 heads, so it takes the first tile that holds them all, or else the last.
LATENT_TILES = {(2, 576): (Config(16, 32, 4, 3), Config(32, 32, 4, 3), Config(64, 64, 8, 2))}
# Decoding from fp8 is bound by instructions. Programs of one warp have no barriers to wait at.
FP8_DECODE_TILES = {
    (2, 64): Config(16, 32, 1, 3),
    (2, 128): Config(16, 32, 1, 3),
    (2, 192): Config(16, 16, 1, 3),
    (2, 256): Config(16, 16, 1, 3),
}
# On Hopper, for a 16-bit prefill that fills the GPU: one with pointers, and one with TMA.
FULL_GPU_TILES = {
    (2, 64): (Config(128, 64, 8, 3, 128), Config(128, 128, 8, 3, 128, tma=True)),
    (2, 128): (Config(128, 64, 8, 2, 128), Config(128, 128, 8, 3, tma=True)),
    (2, 256): (Config(128, 64, 8, 2), Config(128, 64, 8, 2, tma=True)),
}
FULL_GPU_ROWS = 256  # for each multiprocessor
TMA_KEYS = 2048  # Making descriptors takes microseconds, which so many keys repay.


class Workload(NamedTuple):
    """What an attention's tile depends on. A row is a (token, query head) pair."""

    element_size: int
    widths: Widths
    rows: int  # for one KV head, in the average sequence
    all_rows: int
    consecutive_keys: int  # that its last token is known to see, and that TMA could copy
    paged: bool
    fp8: bool


def choose_attention(gpu: Hardware, work: Workload) -> Config:
    size = work.element_size, work.widths.head_size
    is_full = work.all_rows >= FULL_GPU_ROWS * gpu.multiprocessors
    decode, prefill = (LARGE_TILES if gpu.fits_large_tiles else SMALL_TILES)[size]
    if work.fp8:
        decode = FP8_DECODE_TILES.get(size, decode)
    elif gpu.generation == 9 and not work.widths.value and size in LATENT_TILES:
        *smaller, prefill = LATENT_TILES[size]
        decode = next((x for x in smaller if work.rows <= x.block_m), prefill)
    elif gpu.uses_tma and is_full and size in FULL_GPU_TILES:
        prefill = FULL_GPU_TILES[size][work.consecutive_keys >= TMA_KEYS]
    config = decode if work.rows <= 2 * decode.block_m else prefill
    # Triton divides the stages between the loads of pages and the loads that depend on them.
    return config._replace(stages=2 * config.stages - 1) if work.paged else config


def count_splits(gpu: Hardware, config: Config, programs: int, slots: int) -> int:
    """The largest power of two that neither overfills the GPU nor leaves a split too little."""
    room = max(WARPS_PER_MULTIPROCESSOR // config.warps, 2) * gpu.multiprocessors
    most = min(room // programs, slots // (2 * config.block_n), MAX_SPLITS)
    return 1 << (max(most, 1).bit_length() - 1)


def validation_options(pages: int) -> dict[str, int]:
    """For a kernel whose programs each validate this many entries of a page table.

    Each round of that waits for two loads in turn, so a long table gets more warps.
    """
    block = min(max(next_power_of_2(pages), LEAST_PAGES), MOST_PAGES)
    return {"BLOCK_P": block, "num_warps": max(block // PAGES_PER_WARP, 4)}
