"""The two scans of `scans` for a decay for each channel, which `channel.wy` has put in the tiles.

With its readers Q, erasers K and writers W, and a total for each row of the state:

    R = V + K S                     dV = W G + (A M)ᵀ dO
    O = Q S + A M R                 G ← total · G + Qᵀ dO + Kᵀ dV
    S ← total · S + Wᵀ R

GLA has no beta, and so no erasers.
"""

import triton
import triton.language as tl

from safeops_kernels.common.primitives import dot, narrow
from safeops_kernels.common.tile_io import Tokens, load_tile, store_tile
from safeops_kernels.delta.task import Task, key_view, slots_view, value_view


@triton.jit
def _update(
    S: tl.tensor, totals: tl.core.base_value, n: tl.tensor, x: tl.tensor, y: tl.tensor
) -> tl.tensor:
    """total · S + X Y."""
    kept = S * load_tile(totals, 2 * n, 0)
    if y.dtype == tl.float32:
        S = kept + dot(x, y, S * load_tile(totals, 2 * n + 1, 0))
    else:
        S = dot(x, y, kept)
    return S


@triton.jit
def forward(
    S: tl.tensor, task: Task, vs: Tokens, outs: Tokens, states: tl.tensor, TILES: tl.constexpr
) -> tl.tensor:
    C: tl.constexpr = TILES.C
    ROWS: tl.constexpr = TILES.blocks * TILES.BLOCK_V
    if task.tokens.length > 0:
        writers, values = key_view(task, task.ks, TILES), value_view(task, vs, TILES)
        totals = slots_view(task, task.totals, 2, 1, TILES.BLOCK_K, TILES)
        if TILES.erases:
            erasers = key_view(task, task.erasers, TILES)
        if outs is not None:
            results = value_view(task, outs, TILES)
            matrices = slots_view(task, task.matrices, 2 * C, C, C, TILES)
        if states is not None:
            state_view = slots_view(task, states, ROWS, TILES.BLOCK_V, TILES.BLOCK_K, TILES)
        elif outs is not None:
            readers = key_view(task, task.qs, TILES)
        for step in tl.range(tl.cdiv(task.tokens.length, C), num_stages=TILES.stages):
            n = tl.cast(step, tl.int32)
            R = tl.trans(load_tile(values, n * C, task.column))
            before = narrow(S, R.dtype)
            if states is not None:
                store_tile(state_view, n * ROWS + task.column, 0, before)
            if TILES.erases:
                R = dot(before, tl.trans(load_tile(erasers, n * C, 0))) + R.to(tl.float32)
                R = narrow(R, before.dtype)
            if outs is not None and states is not None:
                out = dot(R, tl.trans(load_tile(matrices, 2 * n * C, 0)))
            elif outs is not None:
                out = dot(before, tl.trans(load_tile(readers, n * C, 0)))
                out = dot(R, tl.trans(load_tile(matrices, (2 * n + 1) * C, 0)), out)
            S = _update(S, totals, n, R, load_tile(writers, n * C, 0))
            if outs is not None:
                store_tile(results, n * C, task.column, tl.trans(narrow(out, R.dtype)))
    return S


@triton.jit
def backward(
    G: tl.tensor, task: Task, dos: Tokens, dvs: Tokens, d_states: tl.tensor, TILES: tl.constexpr
) -> tl.tensor:
    C: tl.constexpr = TILES.C
    ROWS: tl.constexpr = TILES.blocks * TILES.BLOCK_V
    if task.tokens.length > 0:
        readers, do_view = key_view(task, task.qs, TILES), value_view(task, dos, TILES)
        totals = slots_view(task, task.totals, 2, 1, TILES.BLOCK_K, TILES)
        if TILES.erases:
            erasers = key_view(task, task.erasers, TILES)
        if TILES.erases or dvs is not None:
            writers = key_view(task, task.ks, TILES)
            matrices = slots_view(task, task.matrices, 2 * C, C, C, TILES)
        if dvs is not None:
            dv_view = value_view(task, dvs, TILES)
            state_view = slots_view(task, d_states, ROWS, TILES.BLOCK_V, TILES.BLOCK_K, TILES)
        count = tl.cdiv(task.tokens.length, C)
        for step in tl.range(count, num_stages=TILES.stages):
            n = count - 1 - step
            do = tl.trans(load_tile(do_view, n * C, task.column))
            after = narrow(G, do.dtype)
            if dvs is not None:
                store_tile(state_view, n * ROWS + task.column, 0, after)
            if TILES.erases or dvs is not None:
                dv = dot(after, tl.trans(load_tile(writers, n * C, 0)))
                dv = narrow(dot(do, load_tile(matrices, (2 * n + 1) * C, 0), dv), do.dtype)
            G = _update(G, totals, n, do, load_tile(readers, n * C, 0))
            if TILES.erases:
                G = dot(dv, load_tile(erasers, n * C, 0), G)
            if dvs is not None:
                store_tile(dv_view, n * C, task.column, tl.trans(dv))
    return G
