"""What fits in a kernel, how many lanes a program takes, and where to split time."""

from typing import NamedTuple

from safeops_kernels.common.hardware import Hardware, cdiv, next_power_of_2

MAX_NODES = 2000
MAX_TILE = 128 * 128  # numbers of one tensor that a program holds in registers
MAX_HELD = 4 * MAX_TILE  # and of all its carries
DOT_LANES = 16  # No side of a product on the tensor cores is shorter.
SPARE_SHARED_MEMORY = 48 * 1024  # for all but the weights

_MAX_UNROLL = 16
_PREFETCH_REGISTERS = 64
_UNROLLED_NODES = 600
_UNROLLED_ACCESSES = 80  # loads and stores. Triton's compile time grows with their cube
_MIN_SEGMENT, _MAX_SEGMENTS = 128, 1024


class Config(NamedTuple):
    lanes: int  # of one program
    warps: int
    unroll: int  # steps whose inputs are loaded while the ones before them run


def choose(
    inner_lanes: int, tile: int, loads: list[int], stores: int, nodes: int, *, dots: bool
) -> Config:
    """`tile` is a lane's largest tensor, and `loads` has a lane's bytes for each step's loads.

    Steps run in order, so a GPU is kept busy by many small programs and by loads far ahead.
    """
    lanes = DOT_LANES if dots else max(1, min(32, 1024 // tile, next_power_of_2(inner_lanes)))
    warps = max(4 if dots else 1, min(8, lanes * tile // 128))
    registers = sum(cdiv(lanes * size, 128 * warps) for size in loads)
    most = min(_MAX_UNROLL, _PREFETCH_REGISTERS // max(registers, 1), _UNROLLED_NODES // nodes)
    most = min(most, _UNROLLED_ACCESSES // max(len(loads) + stores, 1))
    return Config(lanes, warps, 1 if dots else next_power_of_2(most + 1) // 2 or 1)


def segments(gpu: Hardware, warps: int, length: int) -> int:
    """Into how many parts to split time, given the warps that one part keeps busy.

    Splitting reads the inputs twice, so it pays only while multiprocessors stand idle.
    """
    if warps >= gpu.multiprocessors or length < 4 * _MIN_SEGMENT:
        return 1
    return min(length // _MIN_SEGMENT, 8 * gpu.multiprocessors // warps, _MAX_SEGMENTS)
