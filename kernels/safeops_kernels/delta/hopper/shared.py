"""Shared memory and its barriers. What differs between Triton's versions is named here."""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import async_copy, mbarrier, tma

from safeops_kernels.common.tile_io import Tokens, head_of
from safeops_kernels.common.varlen import find_chunk

barrier = getattr(gl, "barrier", None) or gl.thread_barrier
_copy = getattr(async_copy, "async_load", None) or async_copy.async_copy_global_to_shared
start_store = getattr(tma, "async_store", None) or tma.async_copy_shared_to_global

C = gl.constexpr(64)
LOADERS = gl.constexpr(4)  # warps


@gluon.constexpr_function
def product_layout(columns: int, groups: int) -> gl.NVMMADistributedLayout:
    """Of 64 rows, whose columns are shared among so many warp groups."""
    return gl.NVMMADistributedLayout([3, 0], [4, groups], [16, columns // groups, 16])


@gluon.constexpr_function
def row_layout(columns: int, warps: int) -> gl.BlockedLayout:
    """Each thread has 16 bytes of a row."""
    return gl.BlockedLayout([1, 8], [256 // columns, columns // 8], [warps, 1], [1, 0])


@gluon.jit
def new_tile(ROWS: gl.constexpr, COLUMNS: gl.constexpr, dtype: gl.constexpr) -> gl.base_value:
    layout: gl.constexpr = gl.NVMMASharedLayout(128, element_bitwidth=16, rank=2)
    return gl.allocate_shared_memory(dtype, [ROWS, COLUMNS], layout)


@gluon.jit
def new_vectors(COUNT: gl.constexpr, SIZE: gl.constexpr) -> gl.shared_memory_descriptor:
    return gl.allocate_shared_memory(
        gl.float32, [COUNT, SIZE], gl.SwizzledSharedLayout(1, 1, 1, [0])
    )


@gluon.jit
def by_row(gates: gl.shared_memory_descriptor, GATE: gl.constexpr, like: gl.tensor) -> gl.tensor:
    """One of a chunk's gates, with an entry for each row of `like`."""
    return gates.slice(GATE * C, C).load(gl.SliceLayout(1, like.type.layout))


@gluon.jit
def by_column(gates: gl.shared_memory_descriptor, GATE: gl.constexpr, like: gl.tensor) -> gl.tensor:
    return gates.slice(GATE * C, C).load(gl.SliceLayout(0, like.type.layout))


@gluon.jit
def diagonal_masks(LAYOUT: gl.constexpr) -> gl.tuple:
    """Where row == column, and where row >= column."""
    row = gl.arange(0, C, gl.SliceLayout(1, LAYOUT))[:, None]
    column = gl.arange(0, C, gl.SliceLayout(0, LAYOUT))[None, :]
    # Their difference in two parts, so that each thread compares one number with constants.
    LANES: gl.constexpr = 6 + C - LAYOUT.instr_shape[1]
    by_thread, by_register = (row & ~8) - (column & LANES), (column & ~LANES) - (row & 8)
    return by_thread == by_register, by_thread >= by_register


class Sizes(NamedTuple):
    plan: Any
    T: Any
    N: Any
    H: Any
    chunks: Any
    group: Any
    members: Any


@gluon.jit
def find_task(sizes: Sizes, task: gl.tensor) -> gl.tuple:
    """A task's chunk's number, its team of value heads, and where its tokens are."""
    teams = sizes.H // sizes.members
    sequence, t = find_chunk(sizes.plan, sizes.T, sizes.N, task // teams, C)
    return task // teams, task % teams, (sequence.b, sequence.start + t, sequence.length - t)


class Channel(NamedTuple):
    """Hands some tiles from the loaders to the workers and back, once in each turn."""

    full: Any
    free: Any


@gluon.jit
def new_channel() -> Channel:
    full = gl.allocate_shared_memory(gl.int64, [1], mbarrier.MBarrierLayout())
    free = gl.allocate_shared_memory(gl.int64, [1], mbarrier.MBarrierLayout())
    mbarrier.init(full, count=32 * LOADERS)
    mbarrier.init(free, count=1)
    return Channel(full, free)


@gluon.jit
def wait_until_free(channel: Channel, turn: gl.tensor) -> None:
    mbarrier.wait(channel.free, (turn & 1) ^ 1)


@gluon.jit
def send(channel: Channel) -> None:
    """The channel is full once every loader's copies so far have landed."""
    async_copy.mbarrier_arrive(channel.full, increment_count=False)


@gluon.jit
def finish_loading() -> None:
    async_copy.commit_group()
    async_copy.wait_group(0)


@gluon.jit
def receive(channel: Channel, turn: gl.tensor) -> None:
    mbarrier.wait(channel.full, turn & 1)
    hopper.fence_async_shared()  # the tensor cores read through another proxy than copies write


@gluon.jit
def release(channel: Channel) -> None:
    barrier()  # a warp group's wait for its products says nothing of the other's
    mbarrier.arrive(channel.free, count=1)


@gluon.jit
def load_matrix(
    tile: gl.shared_memory_descriptor,
    start: gl.tensor,
    stride: gl.constexpr,
    rows: gl.tensor,
    columns: gl.tensor,
) -> None:
    """Start to copy it, and zeros to the rest of the tile."""
    ROWS: gl.constexpr = tile.shape[0]
    COLUMNS: gl.constexpr = tile.shape[1]
    WARPS: gl.constexpr = gl.num_warps()
    BAND: gl.constexpr = 256 * WARPS // COLUMNS  # the rows that the threads cover at once
    i = gl.arange(0, ROWS, gl.SliceLayout(1, row_layout(COLUMNS, WARPS)))[:, None]
    j = gl.arange(0, COLUMNS, gl.SliceLayout(0, row_layout(COLUMNS, WARPS)))[None, :]
    # Written so, a thread has one address, and each band's offset is part of its instruction.
    pointers = start + (i % BAND * stride + j) + i // BAND * (BAND * stride)
    _copy(tile, pointers, (i < rows) & (j < columns))


@gluon.jit
def load_vector(vector: gl.shared_memory_descriptor, start: gl.tensor) -> None:
    SIZE: gl.constexpr = vector.shape[0]
    WARPS: gl.constexpr = gl.num_warps()
    layout: gl.constexpr = gl.BlockedLayout([SIZE // (32 * WARPS)], [32], [WARPS], [0])
    _copy(vector, start + gl.arange(0, SIZE, layout))


@gluon.jit
def load_tokens(
    tile: gl.shared_memory_descriptor, xs: Tokens, at: gl.tuple, h: gl.tensor, D: gl.constexpr
) -> None:
    """`at` is the row of the batch, the chunk's first token in it, and the tokens from there on."""
    start, stride, width = head_of(xs, at[0], h, D)
    load_matrix(tile, start + at[1] * stride, xs.time_stride, at[2], width)


@gluon.jit
def store_tokens(
    tile: gl.shared_memory_descriptor, xs: Tokens, at: gl.tuple, h: gl.tensor, D: gl.constexpr
) -> None:
    """A band at a time, because loaders have few registers."""
    COLUMNS: gl.constexpr = tile.shape[1]
    BAND: gl.constexpr = 512 * LOADERS // COLUMNS
    rows: gl.constexpr = row_layout(COLUMNS, LOADERS)
    i = gl.arange(0, BAND, gl.SliceLayout(1, rows))[:, None]
    j = gl.arange(0, COLUMNS, gl.SliceLayout(0, rows))[None, :]
    start, stride, width = head_of(xs, at[0], h, D)
    pointers = start + at[1] * stride + (i * xs.time_stride + j)
    for first in gl.static_range(0, C, BAND):
        inside = (i < at[2] - first) & (j < width)
        gl.store(pointers + first * stride, tile.slice(first, BAND).load(rows), inside)
