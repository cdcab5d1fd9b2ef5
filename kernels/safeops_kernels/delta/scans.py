"""The delta rule's two scans over time, with the state held on chip. M and A M come from `wy`.

Forward, with the state S:

    R = V − lead · K S          E = M R
    O = scale · lead · Q S + A M R
    S ← total · S + Kᵀ (tail · β E)

Backward, with G, the gradient of S:

    dV = Mᵀ (tail · β K G) + (A M)ᵀ dO
    G ← total · G + Qᵀ (scale · lead · dO) − Kᵀ (lead · dV)

With a decay for each channel, lead and tail are in the tiles of Q and K already, and total is a
vector. Those scans also serve GLA, which has no beta: there R and E are V, and nothing erases.

Each product waits for the one before. So all of these are held transposed, with a row for each
value column: a result is then the next product's left operand, which stays in registers. A right
operand would have to pass through shared memory.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from safeops_kernels.common import hardware
from safeops_kernels.common.gate import split_decay
from safeops_kernels.common.hardware import cdiv
from safeops_kernels.common.primitives import LOG2_E, dot, narrow
from safeops_kernels.common.tile_io import Tokens, head_of, load_tile, store_tile, tile_view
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
def _key_view(task: Task, xs: Tokens, TILES: tl.constexpr) -> tl.core.base_value:
    head = head_of(xs, task.tokens.b, task.key_head, TILES.K)
    return tile_view(head, task.tokens, TILES.C, TILES.BLOCK_K, TILES.tma)


@triton.jit
def _value_view(task: Task, xs: Tokens, TILES: tl.constexpr) -> tl.core.base_value:
    head = head_of(xs, task.tokens.b, task.h, TILES.V)
    return tile_view(head, task.tokens, TILES.C, TILES.BLOCK_V, TILES.tma)


# fmt: off
@triton.jit
def _slots_view(
    task: Task, x: tl.tensor, ROWS: tl.constexpr, TILE: tl.constexpr, WIDTH: tl.constexpr,
    TILES: tl.constexpr,
) -> tl.core.base_value:
    # fmt: on
    """The task's slots of a contiguous [slots, ROWS, WIDTH] tensor, for tiles of TILE rows."""
    rows = Sequence(0, task.first_slot * ROWS, tl.cdiv(task.tokens.length, TILES.C) * ROWS, 0)
    matrix = x, tl.cast(WIDTH, tl.int64), tl.cast(WIDTH, tl.int32)
    return tile_view(matrix, rows, TILE, WIDTH, TILES.tma)


@triton.jit
def _gate(view: tl.core.base_value, n: tl.tensor, GATE: tl.constexpr) -> tl.tensor:
    """One gate of chunk n, as [1, C]."""
    return load_tile(view, n * layout.GATES + GATE, 0).to(tl.float32)


@triton.jit
def _keys(
    task: Task, view: tl.core.base_value, n: tl.tensor, NORM: tl.constexpr, TILES: tl.constexpr
) -> tl.tensor:
    """Chunk n of q or k."""
    x = load_tile(view, n * TILES.C, 0)
    if TILES.normalizes:
        norms = layout.gate_at(task.gates, task.first_slot + n, NORM, TILES.C)
        x = (x * tl.load(norms + tl.arange(0, TILES.C))[:, None]).to(x.dtype)
    return x


@triton.jit
def _unit(task: Task, n: tl.tensor, like: tl.tensor) -> tl.tensor:
    unit = 1.0
    if like.dtype == tl.float16:
        unit = tl.load(layout.gate_at(task.gates, task.first_slot + n, layout.UNIT, like.shape[0]))
    return unit


# fmt: off
@triton.jit
def _update(
    S: tl.tensor, task: Task, totals: tl.core.base_value, n: tl.tensor, x: tl.tensor, y: tl.tensor
) -> tl.tensor:
    # fmt: on
    """total · S + X Y. `totals` is None unless each channel has its own."""
    if totals is None:
        log_total = layout.load_log_total(task.gates, task.first_slot + n, y.shape[0])
    if y.dtype == tl.float32:
        if totals is None:
            kept, lost = split_decay(log_total.to(tl.float32) / LOG2_E)
        else:
            kept, lost = load_tile(totals, 2 * n, 0), load_tile(totals, 2 * n + 1, 0)
        S = S * kept + dot(x, y, S * lost)
    else:
        x = narrow(x, y.dtype)
        S = dot(x, y, S * (tl.exp2(log_total) if totals is None else load_tile(totals, 2 * n, 0)))
    return S


@triton.jit
def scan_forward(
    S: tl.tensor, task: Task, vs: Tokens, outs: Tokens, states: tl.tensor, TILES: tl.constexpr
) -> tl.tensor:
    """Sᵀ after the task's tokens. Columns past V's read values of zero.

    It stores O in `outs`. Given `states`, it stores E there instead, and each chunk's first Sᵀ in
    `states`. With neither, it stores nothing.
    """
    C: tl.constexpr = TILES.C
    ROWS: tl.constexpr = TILES.blocks * TILES.BLOCK_V
    if task.tokens.length > 0:
        k_view, v_view = _key_view(task, task.ks, TILES), _value_view(task, vs, TILES)
        gate_view = _slots_view(task, task.gates, layout.GATES, 1, C, TILES)
        matrix_view = _slots_view(task, task.matrices, 2 * C, C, C, TILES)
        totals = None
        if TILES.by_channel:
            totals = _slots_view(task, task.totals, 2, 1, TILES.BLOCK_K, TILES)
            if TILES.erases:
                eraser_view = _key_view(task, task.erasers, TILES)
        if outs is not None:
            out_view = _value_view(task, outs, TILES)
        if states is not None:
            state_view = _slots_view(task, states, ROWS, TILES.BLOCK_V, TILES.BLOCK_K, TILES)
        elif outs is not None:
            q_view = _key_view(task, task.qs, TILES)
        for step in tl.range(tl.cdiv(task.tokens.length, C), num_stages=TILES.stages):
            n = tl.cast(step, tl.int32)
            k = _keys(task, k_view, n, layout.K_NORM, TILES)
            v = load_tile(v_view, n * C, task.column)
            before = narrow(S, k.dtype)
            if states is not None:
                store_tile(state_view, n * ROWS + task.column, 0, before)
            if TILES.erases:
                erasers = load_tile(eraser_view, n * C, 0) if TILES.by_channel else k
                R = dot(before, tl.trans(erasers)) * _gate(gate_view, n, layout.ERASE)
                R = narrow(R + tl.trans(v).to(tl.float32), k.dtype)
                E = dot(R, tl.trans(load_tile(matrix_view, 2 * n * C, 0)))
            else:
                R = tl.trans(v)
                E = R.to(tl.float32)
            out = E
            if states is None and outs is not None:
                q, unit = _keys(task, q_view, n, layout.Q_NORM, TILES), _unit(task, n, k)
                out = dot(before, tl.trans(q)) * (_gate(gate_view, n, layout.READ) * (1 / unit))
                out = dot(R, tl.trans(load_tile(matrix_view, (2 * n + 1) * C, 0)), out) * unit
            S = _update(S, task, totals, n, E * _gate(gate_view, n, layout.WRITE), k)
            if outs is not None:
                store_tile(out_view, n * C, task.column, tl.trans(narrow(out, k.dtype)))
    return S


@triton.jit
def scan_backward(
    G: tl.tensor, task: Task, dos: Tokens, dvs: Tokens, d_states: tl.tensor, TILES: tl.constexpr
) -> tl.tensor:
    """Gᵀ before the task's tokens. Unless they are None, it fills dV and each chunk's last Gᵀ."""
    C: tl.constexpr = TILES.C
    ROWS: tl.constexpr = TILES.blocks * TILES.BLOCK_V
    if task.tokens.length > 0:
        q_view, k_view = _key_view(task, task.qs, TILES), _key_view(task, task.ks, TILES)
        do_view, count = _value_view(task, dos, TILES), tl.cdiv(task.tokens.length, C)
        gate_view = _slots_view(task, task.gates, layout.GATES, 1, C, TILES)
        matrix_view = _slots_view(task, task.matrices, 2 * C, C, C, TILES)
        totals = None
        if TILES.by_channel:
            totals = _slots_view(task, task.totals, 2, 1, TILES.BLOCK_K, TILES)
            if TILES.erases:
                eraser_view = _key_view(task, task.erasers, TILES)
        if dvs is not None:
            dv_view = _value_view(task, dvs, TILES)
            state_view = _slots_view(task, d_states, ROWS, TILES.BLOCK_V, TILES.BLOCK_K, TILES)
        for step in tl.range(count, num_stages=TILES.stages):
            n = count - 1 - step
            q = _keys(task, q_view, n, layout.Q_NORM, TILES)
            k = _keys(task, k_view, n, layout.K_NORM, TILES)
            do = tl.trans(load_tile(do_view, n * C, task.column))
            M = load_tile(matrix_view, 2 * n * C, 0) if TILES.erases else None
            AM = load_tile(matrix_view, (2 * n + 1) * C, 0)
            after = narrow(G, k.dtype)
            if dvs is not None:
                store_tile(state_view, n * ROWS + task.column, 0, after)
            dE = dot(after, tl.trans(k)) * _gate(gate_view, n, layout.WRITE)
            # The term of zero gives this the layout of a product's result. Without it, the compiler
            # takes dO through shared memory twice.
            read = do.to(tl.float32) * _gate(gate_view, n, layout.READ) + 0 * dE
            if TILES.erases:
                dv = dot(narrow(dE, k.dtype), M, dot(do, AM) * _unit(task, n, k))
                erased = dv * _gate(gate_view, n, layout.ERASE)
            else:
                dv = dot(do, AM, dE)
            if k.dtype == tl.float16:
                # Every term has the first token's decay, which could take it out of range.
                at = layout.gate_at(task.gates, task.first_slot + n, layout.LOG_LEAD, C)
                first = tl.exp2(tl.ceil(tl.minimum(tl.maximum(tl.load(at), -100.0), 0.0)))
                G, read, erased = G * (1 / first), read * (1 / first), erased * (1 / first)
            if TILES.erases:
                erasers = load_tile(eraser_view, n * C, 0) if TILES.by_channel else k
                G = dot(narrow(erased, k.dtype), erasers, _update(G, task, totals, n, read, q))
            else:
                G = _update(G, task, totals, n, read, q)
            if k.dtype == tl.float16:
                G *= first
            if dvs is not None:
                store_tile(dv_view, n * C, task.column, tl.trans(narrow(dv, k.dtype)))
    return G
