"""The delta rule's sweeps over time, with the state held on chip.

    R = V − lead · K S          E = M R          with M and A M from `solve`
    O = scale · lead · Q S + A M R
    S ← total · S + Kᵀ (tail · β E)

Backward, with G the gradient of S:

    dV = Mᵀ (tail · β K G) + (A M)ᵀ dO
    G ← total · G + Qᵀ (scale · lead · dO) − Kᵀ (lead · dV)

Each product waits for the one before. So all of these are held transposed, with a row for each
value column: a result is then the next product's left operand, which stays in registers. A right
operand would have to pass through shared memory.
"""

import triton
import triton.language as tl

from safeops_kernels.common.primitives import dot, given, narrow
from safeops_kernels.delta.chunks import (
    BETA,
    GATES,
    LEAD,
    NUMBERING_SIZES,
    WRITE,
    load_log_total,
    matrix_at,
    rows_of,
    span_of,
    split_total,
    unit_of,
)
from safeops_kernels.linear.states import load_state, rehomed, store_state
from safeops_kernels.linear.tokens import Tokens, head_of, load_chunk, store_chunk, window


@triton.jit
def _state_at(states: tl.tensor, head: tl.tensor, SHAPE: tl.constexpr) -> tl.tensor:
    return states + tl.where(given(states), head, 0).to(tl.int64) * (SHAPE[0] * SHAPE[2])


@triton.jit
def _gate(gate_window: tl.core.base_value, n: tl.tensor, GATE: tl.constexpr) -> tl.tensor:
    """[1, C]"""
    return load_chunk(gate_window, n * GATES + GATE, 0).to(tl.float32)


@triton.jit
def _decayed(
    S: tl.tensor, gates: tl.tensor, slot: tl.tensor, x: tl.tensor, y: tl.tensor
) -> tl.tensor:
    """total · S + x y"""
    if y.dtype == tl.float32:
        kept, lost = split_total(gates, slot, y.shape[0])
        S = S * kept + dot(x, y, S * lost)
    else:
        S = dot(narrow(x, y.dtype), y, S * tl.exp2(load_log_total(gates, slot, y.shape[0])))
    return S


@triton.jit(do_not_specialize=NUMBERING_SIZES)
def sweep_forward(
    plan: tl.tensor,
    T: tl.tensor,
    N: tl.tensor,
    H: tl.tensor,
    chunks: tl.tensor,
    group: tl.tensor,
    qs: Tokens,
    ks: Tokens,
    vs: Tokens,
    outs: Tokens,  # for O; or with a history, for E
    gates: tl.tensor,
    matrices: tl.tensor,
    initial: tl.tensor,  # may be absent, like final
    final: tl.tensor,
    sources: tl.tensor,  # see `Homes`; may be None, like targets
    targets: tl.tensor,
    history: tl.tensor,  # [H · chunks, V in whole blocks, BLOCK_K] for Sᵀ before each, or None
    scale: tl.float32,
    SHAPE: tl.constexpr,
    C: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BLOCK_V: tl.constexpr,
    STAGES: tl.constexpr,
    TMA: tl.constexpr,
) -> None:
    blocks: tl.constexpr = (SHAPE[1] + BLOCK_V - 1) // BLOCK_V
    head, block = tl.program_id(0) // blocks, tl.program_id(0) % blocks
    span, h, column = span_of(plan, T, head // H, C), head % H, block * BLOCK_V
    i, j = tl.arange(0, BLOCK_K), column + tl.arange(0, BLOCK_V)
    stride = H.to(tl.int64) * (SHAPE[0] * SHAPE[2])
    initial = rehomed(initial, sources, head // H, stride)
    S = load_state(_state_at(initial, head, SHAPE), j, i, SHAPE, True)

    if span.length > 0:
        if history is None:
            q_window = window(head_of(qs, span.b, h // group, SHAPE[0]), span, C, BLOCK_K, TMA)
        k_window = window(head_of(ks, span.b, h // group, SHAPE[0]), span, C, BLOCK_K, TMA)
        v_window = window(head_of(vs, span.b, h, SHAPE[1]), span, C, BLOCK_V, TMA)
        out_window = window(head_of(outs, span.b, h, SHAPE[1]), span, C, BLOCK_V, TMA)
        count, first = tl.cdiv(span.length, C), h.to(tl.int64) * chunks + span.first_chunk
        gate_window = rows_of(gates, first, count, GATES, 1, C, TMA)
        matrix_window = rows_of(matrices, first, count, 2 * C, C, C, TMA)
        for step in tl.range(count, num_stages=STAGES):
            n = tl.cast(step, tl.int32)
            k, v = load_chunk(k_window, n * C, 0), load_chunk(v_window, n * C, column)
            M, lead = load_chunk(matrix_window, 2 * n * C, 0), _gate(gate_window, n, LEAD)
            before = narrow(S, k.dtype)
            R = narrow(tl.trans(v).to(tl.float32) - dot(before, tl.trans(k)) * lead, k.dtype)
            E = dot(R, tl.trans(M))
            if history is None:
                q, AM = (
                    load_chunk(q_window, n * C, 0),
                    load_chunk(matrix_window, (2 * n + 1) * C, 0),
                )
                unit = unit_of(_gate(gate_window, n, BETA), k.dtype)
                out = dot(before, tl.trans(q)) * (lead * (scale / unit))
                out = dot(R, tl.trans(AM), out) * unit
            else:
                out = E
                tl.store(matrix_at(history, (first + n) * blocks + block, BLOCK_V, BLOCK_K), before)
            S = _decayed(S, gates, first + n, E * _gate(gate_window, n, WRITE), k)
            store_chunk(out_window, n * C, column, tl.trans(narrow(out, k.dtype)))
    final = rehomed(final, targets, head // H, stride)
    store_state(_state_at(final, head, SHAPE), j, i, SHAPE, True, S)


@triton.jit(do_not_specialize=NUMBERING_SIZES)
def sweep_backward(
    plan: tl.tensor,
    T: tl.tensor,
    N: tl.tensor,
    H: tl.tensor,
    chunks: tl.tensor,
    group: tl.tensor,
    qs: Tokens,
    ks: Tokens,
    dos: Tokens,
    dvs: Tokens,
    gates: tl.tensor,
    matrices: tl.tensor,
    d_final: tl.tensor,  # may be absent, like d_initial
    d_initial: tl.tensor,
    history: tl.tensor,  # for Gᵀ at each chunk's end
    scale: tl.float32,
    SHAPE: tl.constexpr,
    C: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BLOCK_V: tl.constexpr,
    STAGES: tl.constexpr,
    TMA: tl.constexpr,
) -> None:
    blocks: tl.constexpr = (SHAPE[1] + BLOCK_V - 1) // BLOCK_V
    head, block = tl.program_id(0) // blocks, tl.program_id(0) % blocks
    span, h, column = span_of(plan, T, head // H, C), head % H, block * BLOCK_V
    i, j = tl.arange(0, BLOCK_K), column + tl.arange(0, BLOCK_V)
    G = load_state(_state_at(d_final, head, SHAPE), j, i, SHAPE, True)

    if span.length > 0:
        q_window = window(head_of(qs, span.b, h // group, SHAPE[0]), span, C, BLOCK_K, TMA)
        k_window = window(head_of(ks, span.b, h // group, SHAPE[0]), span, C, BLOCK_K, TMA)
        do_window = window(head_of(dos, span.b, h, SHAPE[1]), span, C, BLOCK_V, TMA)
        out_window = window(head_of(dvs, span.b, h, SHAPE[1]), span, C, BLOCK_V, TMA)
        count, first = tl.cdiv(span.length, C), h.to(tl.int64) * chunks + span.first_chunk
        gate_window = rows_of(gates, first, count, GATES, 1, C, TMA)
        matrix_window = rows_of(matrices, first, count, 2 * C, C, C, TMA)
        for step in tl.range(count, num_stages=STAGES):
            n = count - 1 - step
            q, k = load_chunk(q_window, n * C, 0), load_chunk(k_window, n * C, 0)
            do = tl.trans(load_chunk(do_window, n * C, column))
            M = load_chunk(matrix_window, 2 * n * C, 0)
            AM = load_chunk(matrix_window, (2 * n + 1) * C, 0)
            after, lead = narrow(G, k.dtype), _gate(gate_window, n, LEAD)
            tl.store(matrix_at(history, (first + n) * blocks + block, BLOCK_V, BLOCK_K), after)

            dE = narrow(dot(after, tl.trans(k)) * _gate(gate_window, n, WRITE), k.dtype)
            dv = dot(dE, M, dot(do, AM) * unit_of(_gate(gate_window, n, BETA), k.dtype))
            erased = narrow(dv * -lead, k.dtype)
            G = _decayed(G, gates, first + n, do.to(tl.float32) * (lead * scale), q)
            G = dot(erased, k, G)
            store_chunk(out_window, n * C, column, tl.trans(narrow(dv, k.dtype)))
    store_state(_state_at(d_initial, head, SHAPE), j, i, SHAPE, True, G)
