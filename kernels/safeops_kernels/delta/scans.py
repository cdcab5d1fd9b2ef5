"""The delta rule's two scans over time, with the state held on chip. M and A M come from `wy`.

Forward, with the state S:

    R = V − lead · K S          E = M R
    O = scale · lead · Q S + A M R
    S ← total · S + Kᵀ (tail · β E)

Backward, with G, the gradient of S:

    dV = Mᵀ (tail · β K G) + (A M)ᵀ dO
    G ← total · G + Qᵀ (scale · lead · dO) − Kᵀ (lead · dV)

Each product waits for the one before. So all of these are held transposed, with a row for each
value column: a result is then the next product's left operand, which stays in registers. A right
operand would have to pass through shared memory.
"""

import triton
import triton.language as tl

from safeops_kernels.common.gate import split_decay
from safeops_kernels.common.primitives import LOG2_E, dot, narrow
from safeops_kernels.common.tile_io import Tokens, load_tile, store_tile
from safeops_kernels.delta import decayed_scans, layout
from safeops_kernels.delta.task import Task, key_view, slots_view, value_view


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


@triton.jit
def _update(S: tl.tensor, task: Task, n: tl.tensor, x: tl.tensor, y: tl.tensor) -> tl.tensor:
    """total · S + X Y."""
    log_total = layout.load_log_total(task.gates, task.first_slot + n, y.shape[0])
    if y.dtype == tl.float32:
        kept, lost = split_decay(log_total.to(tl.float32) / LOG2_E)
        S = S * kept + dot(x, y, S * lost)
    else:
        S = dot(narrow(x, y.dtype), y, S * tl.exp2(log_total))
    return S


@triton.jit
def _forward(
    S: tl.tensor, task: Task, vs: Tokens, outs: Tokens, states: tl.tensor, TILES: tl.constexpr
) -> tl.tensor:
    C: tl.constexpr = TILES.C
    ROWS: tl.constexpr = TILES.blocks * TILES.BLOCK_V
    if task.tokens.length > 0:
        k_view, v_view = key_view(task, task.ks, TILES), value_view(task, vs, TILES)
        gate_view = slots_view(task, task.gates, layout.GATES, 1, C, TILES)
        matrix_view = slots_view(task, task.matrices, 2 * C, C, C, TILES)
        if outs is not None:
            out_view = value_view(task, outs, TILES)
        if states is not None:
            state_view = slots_view(task, states, ROWS, TILES.BLOCK_V, TILES.BLOCK_K, TILES)
        elif outs is not None:
            q_view = key_view(task, task.qs, TILES)
        for step in tl.range(tl.cdiv(task.tokens.length, C), num_stages=TILES.stages):
            n = tl.cast(step, tl.int32)
            k = _keys(task, k_view, n, layout.K_NORM, TILES)
            v = load_tile(v_view, n * C, task.column)
            before = narrow(S, k.dtype)
            if states is not None:
                store_tile(state_view, n * ROWS + task.column, 0, before)
            R = dot(before, tl.trans(k)) * _gate(gate_view, n, layout.ERASE)
            R = narrow(R + tl.trans(v).to(tl.float32), k.dtype)
            E = dot(R, tl.trans(load_tile(matrix_view, 2 * n * C, 0)))
            out = E
            if states is None and outs is not None:
                q, unit = _keys(task, q_view, n, layout.Q_NORM, TILES), _unit(task, n, k)
                out = dot(before, tl.trans(q)) * (_gate(gate_view, n, layout.READ) * (1 / unit))
                out = dot(R, tl.trans(load_tile(matrix_view, (2 * n + 1) * C, 0)), out) * unit
            S = _update(S, task, n, E * _gate(gate_view, n, layout.WRITE), k)
            if outs is not None:
                store_tile(out_view, n * C, task.column, tl.trans(narrow(out, k.dtype)))
    return S


@triton.jit
def _backward(
    G: tl.tensor, task: Task, dos: Tokens, dvs: Tokens, d_states: tl.tensor, TILES: tl.constexpr
) -> tl.tensor:
    C: tl.constexpr = TILES.C
    ROWS: tl.constexpr = TILES.blocks * TILES.BLOCK_V
    if task.tokens.length > 0:
        q_view, k_view = key_view(task, task.qs, TILES), key_view(task, task.ks, TILES)
        do_view, count = value_view(task, dos, TILES), tl.cdiv(task.tokens.length, C)
        gate_view = slots_view(task, task.gates, layout.GATES, 1, C, TILES)
        matrix_view = slots_view(task, task.matrices, 2 * C, C, C, TILES)
        if dvs is not None:
            dv_view = value_view(task, dvs, TILES)
            state_view = slots_view(task, d_states, ROWS, TILES.BLOCK_V, TILES.BLOCK_K, TILES)
        for step in tl.range(count, num_stages=TILES.stages):
            n = count - 1 - step
            q = _keys(task, q_view, n, layout.Q_NORM, TILES)
            k = _keys(task, k_view, n, layout.K_NORM, TILES)
            do = tl.trans(load_tile(do_view, n * C, task.column))
            M, AM = load_tile(matrix_view, 2 * n * C, 0), load_tile(matrix_view, (2 * n + 1) * C, 0)
            after = narrow(G, k.dtype)
            if dvs is not None:
                store_tile(state_view, n * ROWS + task.column, 0, after)
            dE = dot(after, tl.trans(k)) * _gate(gate_view, n, layout.WRITE)
            # The term of zero gives this the layout of a product's result. Without it, the compiler
            # takes dO through shared memory twice.
            read = do.to(tl.float32) * _gate(gate_view, n, layout.READ) + 0 * dE
            dv = dot(narrow(dE, k.dtype), M, dot(do, AM) * _unit(task, n, k))
            erased = dv * _gate(gate_view, n, layout.ERASE)
            if k.dtype == tl.float16:
                # Every term has the first token's decay, which could take it out of range.
                at = layout.gate_at(task.gates, task.first_slot + n, layout.LOG_LEAD, C)
                first = tl.exp2(tl.ceil(tl.minimum(tl.maximum(tl.load(at), -100.0), 0.0)))
                G, read, erased = G * (1 / first), read * (1 / first), erased * (1 / first)
            G = dot(narrow(erased, k.dtype), k, _update(G, task, n, read, q))
            if k.dtype == tl.float16:
                G *= first
            if dvs is not None:
                store_tile(dv_view, n * C, task.column, tl.trans(narrow(dv, k.dtype)))
    return G


@triton.jit
def scan_forward(
    S: tl.tensor, task: Task, vs: Tokens, outs: Tokens, states: tl.tensor, TILES: tl.constexpr
) -> tl.tensor:
    """Sᵀ after the task's tokens. Columns past V's read values of zero.

    It stores O in `outs`. Given `states`, it stores E there instead, and each chunk's first Sᵀ in
    `states`. With neither, it stores nothing.
    """
    scan: tl.constexpr = decayed_scans.forward if TILES.by_channel else _forward
    return scan(S, task, vs, outs, states, TILES)


@triton.jit
def scan_backward(
    G: tl.tensor, task: Task, dos: Tokens, dvs: Tokens, d_states: tl.tensor, TILES: tl.constexpr
) -> tl.tensor:
    """Gᵀ before the task's tokens. Unless they are None, it fills dV and each chunk's last Gᵀ."""
    scan: tl.constexpr = decayed_scans.backward if TILES.by_channel else _backward
    return scan(G, task, dos, dvs, d_states, TILES)
