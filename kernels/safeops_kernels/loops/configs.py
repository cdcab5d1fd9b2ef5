"""What fits in a kernel, how many lanes a program takes, and where to split time."""

from typing import NamedTuple

from safeops_kernels.common.hardware import Hardware, next_power_of_2

MAX_NODES = 2000
MAX_TILE = 128 * 128  # numbers of one tensor that a program holds in registers
MAX_HELD = 4 * MAX_TILE  # and of all its carries
DOT_LANES = 16  # No side of a product on the tensor cores is shorter.
SPARE_SHARED_MEMORY = 48 * 1024  # for all but the weights

_ROUNDS_AHEAD, _STEPS_AHEAD, _BYTES_AHEAD = 6, 32, 24 * 1024  # of one program's loads
_MAX_UNROLL = 8
_UNROLLED_NODES = 150  # Triton's compile time grows with their cube, as with
_UNROLLED_ACCESSES = 80  # the loads and stores
_MIN_SEGMENT, _MAX_SEGMENTS = 128, 1024


class Config(NamedTuple):
    lanes: int  # of one program
    warps: int
    unroll: int  # the steps of one round of the loop
    stages: int  # rounds whose loads are under way together


class Job(NamedTuple):
    """What a config depends on. Sizes are one lane's."""

    inner_lanes: int
    tile: int  # its largest tensor
    loads: list[int]  # the bytes of each, at each step
    stores: int
    nodes: int
    weights: int  # the bytes of its matrix products' shared operands
    looks_up: bool  # Triton can't load ahead in a loop that checks indices.


def choose(gpu: Hardware, job: Job) -> Config:
    """Steps run in order, so a GPU is kept busy by many small programs and by loads far ahead."""
    config = _with_products(gpu, job) if job.weights else _without_products(job)
    return config._replace(stages=1) if job.looks_up else config


def _with_products(gpu: Hardware, job: Job) -> Config:
    """Half of a product's rows stay empty, while that spreads the rest of the step more widely."""
    half = DOT_LANES // 2
    lanes = half if job.inner_lanes <= half * gpu.multiprocessors else DOT_LANES
    fits = job.weights + 2 * lanes * sum(job.loads) + _BYTES_AHEAD <= gpu.shared_memory
    return Config(lanes, max(4, min(8, job.tile // 8)), 1, 3 if fits else 1)


def _without_products(job: Job) -> Config:
    """A warp of its own for each program, where that holds it, spares every barrier."""
    lanes = max(1, min(32, 128 // job.tile, next_power_of_2(job.inner_lanes)))
    warps = max(1, min(8, job.tile // 128))
    room = _BYTES_AHEAD // max(lanes * sum(job.loads), 1)  # in steps
    longer = 1 + job.looks_up  # since each round then waits for its loads
    most = min(
        longer * min(_MAX_UNROLL, _UNROLLED_NODES // job.nodes),
        _UNROLLED_ACCESSES // max(len(job.loads) + job.stores, 1),
        room // 2,
    )
    unroll = next_power_of_2(most + 1) // 2 or 1
    return Config(lanes, warps, unroll, 1 + min(min(_STEPS_AHEAD, room) // unroll, _ROUNDS_AHEAD))


def segments(gpu: Hardware, warps: int, length: int) -> int:
    """Into how many parts to split time, given the warps that one part keeps busy.

    Splitting reads the inputs twice, so it pays only while multiprocessors stand idle.
    """
    if warps >= gpu.multiprocessors or length < 4 * _MIN_SEGMENT:
        return 1
    return min(length // _MIN_SEGMENT, 8 * gpu.multiprocessors // warps, _MAX_SEGMENTS)
