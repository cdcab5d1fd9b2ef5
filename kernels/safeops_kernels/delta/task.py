"""What one program of a scan works on, and its views of the tensors."""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from safeops_kernels.common import hardware
from safeops_kernels.common.hardware import cdiv
from safeops_kernels.common.tile_io import Tokens, head_of, tile_view
from safeops_kernels.common.varlen import Sequence
from safeops_kernels.delta import configs, layout

SCAN_SIZES = [*layout.CHUNK_SIZES, "L", "R"]  # for do_not_specialize


class Tiles(NamedTuple):
    """A scan's compile-time options."""

    K: int
    V: int
    C: int
    BLOCK_K: int
    BLOCK_V: int
    blocks: int  # of V
    stages: int
    tma: bool
    normalizes: bool  # each tile of q and k, because the gates don't hold their norms
    by_channel: bool
    erases: bool  # there is a beta


def tiles_for(chunked: layout.Chunked, scan: configs.Scan) -> Tiles:
    inputs, chunk = chunked.inputs, chunked.config.chunk
    (K, V, _), v, gpu = inputs.state_shape, inputs.v, hardware.describe(inputs.v.device)
    if inputs.decays_by_channel:
        scan = configs.fit_decayed_tiles(gpu, scan, inputs, chunk)
    return Tiles(
        K=K,
        V=V,
        C=chunk,
        BLOCK_K=configs.block_k_for(K),
        BLOCK_V=scan.block_v,
        blocks=cdiv(V, scan.block_v),
        stages=scan.stages,
        tma=gpu.uses_tma and v.dtype.itemsize == 2,
        normalizes=inputs.qk_l2norm and v.dtype == torch.float16,
        by_channel=inputs.decays_by_channel,
        erases=inputs.beta is not None,
    )


class Task(NamedTuple):
    """What one program scans: some chunks of one head, and a block of the state's columns."""

    tokens: Sequence
    h: Any
    key_head: Any
    column: Any
    first_slot: Any
    qs: Tokens
    ks: Tokens
    erasers: Tokens
    gates: Any
    totals: Any
    matrices: Any


# fmt: off
@triton.jit
def make_task(
    tokens: Sequence, h: tl.tensor, column: tl.tensor, chunks: tl.tensor, group: tl.tensor,
    qs: Tokens, ks: Tokens, erasers: Tokens, gates: tl.tensor, totals: tl.tensor,
    matrices: tl.tensor,
) -> Task:
    # fmt: on
    first_slot = h.to(tl.int64) * chunks + tokens.first_chunk
    return Task(tokens, h, h // group, column, first_slot, qs, ks, erasers, gates, totals, matrices)


@triton.jit
def key_view(task: Task, xs: Tokens, TILES: tl.constexpr) -> tl.core.base_value:
    head = head_of(xs, task.tokens.b, task.key_head, TILES.K)
    return tile_view(head, task.tokens, TILES.C, TILES.BLOCK_K, TILES.tma)


@triton.jit
def value_view(task: Task, xs: Tokens, TILES: tl.constexpr) -> tl.core.base_value:
    head = head_of(xs, task.tokens.b, task.h, TILES.V)
    return tile_view(head, task.tokens, TILES.C, TILES.BLOCK_V, TILES.tma)


# fmt: off
@triton.jit
def slots_view(
    task: Task, x: tl.tensor, ROWS: tl.constexpr, TILE: tl.constexpr, WIDTH: tl.constexpr,
    TILES: tl.constexpr,
) -> tl.core.base_value:
    # fmt: on
    """The task's slots of a contiguous [slots, ROWS, WIDTH] tensor, for tiles of TILE rows."""
    rows = Sequence(0, task.first_slot * ROWS, tl.cdiv(task.tokens.length, TILES.C) * ROWS, 0)
    matrix = x, tl.cast(WIDTH, tl.int64), tl.cast(WIDTH, tl.int32)
    return tile_view(matrix, rows, TILE, WIDTH, TILES.tma)
