"""The convolution's tile sizes. Nothing is tuned at run time."""

from typing import NamedTuple

from safeops_kernels.common.hardware import Hardware, cdiv, next_power_of_2


class Config(NamedTuple):
    block_c: int
    rows: int
    warps: int
    longest: int  # stretch of tokens that one program takes


FORWARD, BACKWARD = Config(512, 8, 4, 64), Config(256, 8, 2, 128)
WIDEST_WINDOW = 4  # that those tiles have registers for
_PROGRAMS = 8  # for each multiprocessor, to hide the time that a load takes


def choose(config: Config, channels: int, width: int) -> Config:
    threads = 32 * config.warps
    block_c = config.block_c if width <= WIDEST_WINDOW else threads
    block_c = min(block_c, max(32, next_power_of_2(channels)))
    return config._replace(block_c=block_c, warps=min(config.warps, block_c // 32))


def stretch(gpu: Hardware, config: Config, tokens: int, channels: int, overlap: int) -> int:
    """The tokens that one program takes. With the `overlap` after them, they are whole loads."""
    filling = tokens * cdiv(channels, config.block_c) // (_PROGRAMS * gpu.multiprocessors)
    wanted = max(min(filling, config.longest), 2 * config.rows, 4 * overlap)
    return cdiv(wanted, config.rows) * config.rows - overlap
