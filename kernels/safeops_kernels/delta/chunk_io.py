"""Loads and stores for the kernels whose programs each take one chunk."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from safeops_kernels.common.primitives import INTERPRETED, dot, narrow
from safeops_kernels.common.tile_io import Tokens, head_of
from safeops_kernels.common.varlen import find_chunk
from safeops_kernels.delta import layout


class Tiles(NamedTuple):
    """Such a kernel's compile-time options."""

    K: int
    V: int
    C: int
    BLOCK_K: int
    BLOCK_V: int
    state_rows: int  # V and K, padded as the scans stored the states
    state_columns: int
    l2norm: bool
    normalizes: bool  # as in `task.Tiles`


class Chunk(NamedTuple):
    """One chunk of one value head."""

    b: Any
    h: Any
    first: Any  # its first token, in the row
    count: Any  # of its tokens, or more
    slot: Any
    gates: Any


# fmt: off
@triton.jit
def find_own_chunk(
    plan: tl.tensor, T: tl.tensor, N: tl.tensor, H: tl.tensor, chunks: tl.tensor, gates: tl.tensor,
    C: tl.constexpr,
) -> Chunk:
    # fmt: on
    """For a kernel with a program for each slot. The chunk may have no tokens."""
    number, h = tl.program_id(0) // H, tl.program_id(0) % H
    sequence, t = find_chunk(plan, T, N, number, C)
    slot = h.to(tl.int64) * chunks + number
    return Chunk(sequence.b, h, sequence.start + t, sequence.length - t, slot, gates)


@triton.jit
def tile_at(
    xs: Tokens,
    chunk: Chunk,
    h: tl.tensor,
    column: tl.tensor,
    D: tl.constexpr,
    C: tl.constexpr,
    N: tl.constexpr,
) -> tl.tuple:
    """The pointers to a tile of head h, which is D wide, and their mask."""
    start, _, width = head_of(xs, chunk.b, h, D)
    stride = xs.time_stride
    c, d = tl.arange(0, C)[:, None], tl.arange(0, N)[None, :]
    inside = c < chunk.count
    if D % N != 0:
        inside &= d < width - column
    return start + (chunk.first.to(tl.int64) * stride + column) + (c * stride + d), inside


@triton.jit
def load_chunk(
    xs: Tokens,
    chunk: Chunk,
    h: tl.tensor,
    column: tl.tensor,
    D: tl.constexpr,
    C: tl.constexpr,
    N: tl.constexpr,
) -> tl.tensor:
    pointers, inside = tile_at(xs, chunk, h, column, D, C, N)
    return tl.load(pointers, inside, 0.0)


# fmt: off
@triton.jit
def store_chunk(
    xs: Tokens, chunk: Chunk, column: tl.tensor, x: tl.tensor,
    D: tl.constexpr, C: tl.constexpr, N: tl.constexpr,
) -> None:
    # fmt: on
    pointers, inside = tile_at(xs, chunk, chunk.h, column, D, C, N)
    tl.store(pointers, narrow(x, xs.data.dtype.element_ty) if x.dtype == tl.float32 else x, inside)


@triton.jit
def prefetch(at: tl.tensor) -> None:
    """Ask L2 for these addresses' lines."""
    if not INTERPRETED:
        tl.inline_asm_elementwise("prefetch.global.L2 [$1];", "=r,l", [at], tl.int32, False, 1)


@triton.jit
def prefetch_chunk(
    xs: Tokens, chunk: Chunk, h: tl.tensor, D: tl.constexpr, C: tl.constexpr, WHOLE: tl.constexpr
) -> None:
    """For a kernel that will load it in blocks of columns, and wait for each."""
    LINE: tl.constexpr = 512 // xs.data.dtype.element_ty.primitive_bitwidth  # L2's are 64 bytes
    start, stride, _ = head_of(xs, chunk.b, h, D)
    line = tl.arange(0, C * WHOLE // LINE) * LINE
    t, d = chunk.first + tl.minimum(line // WHOLE, chunk.count - 1), tl.minimum(line % WHOLE, D - 1)
    prefetch(start + t * stride + d)


@triton.jit
def gate_of(chunk: Chunk, GATE: tl.constexpr, C: tl.constexpr) -> tl.tensor:
    return tl.load(layout.gate_at(chunk.gates, chunk.slot, GATE, C) + tl.arange(0, C))


@triton.jit
def load_values(
    held: tl.tuple, sources: tl.tuple, chunk: Chunk, column: tl.tensor, TILES: tl.constexpr
) -> tl.tuple:
    """Tiles of dO, dV and E. If V is one block, they are `held` on chip throughout."""
    if held is None:
        do = load_chunk(sources[0], chunk, chunk.h, column, TILES.V, TILES.C, TILES.BLOCK_V)
        dv = load_chunk(sources[1], chunk, chunk.h, column, TILES.V, TILES.C, TILES.BLOCK_V)
        held = (
            do,
            dv,
            load_chunk(sources[2], chunk, chunk.h, column, TILES.V, TILES.C, TILES.BLOCK_V),
        )
    return held


@triton.jit
def state_block(
    states: tl.tensor, chunk: Chunk, row: tl.tensor, column: tl.tensor, TILES: tl.constexpr
) -> tl.tensor:
    ROWS: tl.constexpr = TILES.state_rows
    rows, columns = tl.arange(0, TILES.BLOCK_V)[:, None], tl.arange(0, TILES.BLOCK_K)[None, :]
    states += (chunk.slot * ROWS + row) * TILES.state_columns + column
    at = states + (rows * TILES.state_columns + columns)
    return tl.load(at) if ROWS % TILES.BLOCK_V == 0 else tl.load(at, rows < ROWS - row, 0.0)


@triton.jit
def add_to(target: tl.tuple, x: tl.tensor, is_first: tl.tensor) -> None:
    """Only this program writes there, so the order is fixed. An atomic waits for no load."""
    at, inside = target
    if is_first:
        tl.store(at, x, inside)
    elif INTERPRETED:  # whose atomics don't take bfloat16
        tl.store(at, narrow(tl.load(at, inside).to(tl.float32) + x.to(tl.float32), x.dtype), inside)
    else:
        tl.atomic_add(at, x, inside, sem="relaxed")


@triton.jit
def value_scores(
    held: tl.tuple,
    sources: tl.tuple,
    chunk: Chunk,
    X: tl.constexpr,
    Y: tl.constexpr,
    TILES: tl.constexpr,
) -> tl.tensor:
    """X Yᵀ, for two of dO, dV and E."""
    C: tl.constexpr = TILES.C
    total = tl.zeros([C, C], tl.float32)
    for column in tl.range(0, TILES.V, TILES.BLOCK_V, num_stages=1):
        tiles = load_values(held, sources, chunk, column, TILES)
        total = dot(tiles[X], tl.trans(tiles[Y]), total)
    return total


@triton.jit
def through_norm(
    xs: Tokens, dxs: Tokens, chunk: Chunk, heads: tl.tuple, NORM: tl.constexpr, TILES: tl.constexpr
) -> None:
    """dx has the norm's factor, unless the tiles were normalised. Take away its part along x."""
    x = load_chunk(xs, chunk, heads[0], 0, TILES.K, TILES.C, TILES.state_columns).to(tl.float32)
    at, inside = tile_at(dxs, chunk, heads[1], 0, TILES.K, TILES.C, TILES.state_columns)
    dx = tl.load(at, inside, 0.0, cache_modifier=".cg").to(tl.float32)
    norm = gate_of(chunk, NORM, TILES.C).to(tl.float32)
    dx -= x * (tl.sum(dx * x, 1) * norm * norm)[:, None]
    if TILES.normalizes:
        dx *= norm[:, None]
    tl.store(at, narrow(dx, dxs.data.dtype.element_ty), inside)
