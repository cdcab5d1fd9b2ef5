"""The delta rule's chunked forward pass: a scan over time, with the state held on chip.

    R = V − lead · K S          E = M R          with M and A M from `wy`
    O = scale · lead · Q S + A M R
    S ← total · S + Kᵀ (tail · β E)

Each product waits for the one before. So all of these are held transposed, with a row for each
value column: a result is then the next product's left operand, which stays in registers. A right
operand would have to pass through shared memory.
"""

import triton
import triton.language as tl

from safeops_kernels.common import hardware
from safeops_kernels.common.gate import split_decay
from safeops_kernels.common.hardware import cdiv
from safeops_kernels.common.launch import entry_point
from safeops_kernels.common.primitives import LOG2_E, dot, narrow
from safeops_kernels.common.state_io import load_state, nth_state, redirect, store_state
from safeops_kernels.common.tile_io import Tokens, head_of, load_tile, store_tile, tile_view
from safeops_kernels.common.varlen import Sequence, find_sequence
from safeops_kernels.delta import wy
from safeops_kernels.delta.configs import block_k_for


@triton.jit
def slots_view(
    x: tl.tensor,
    first: tl.tensor,
    count: tl.tensor,
    ROWS: tl.constexpr,
    TILE: tl.constexpr,
    C: tl.constexpr,
    TMA: tl.constexpr,
) -> tl.core.base_value:
    """A view of some slots of a contiguous [slots, ROWS, C] tensor, for tiles of TILE rows."""
    rows = Sequence(0, first * ROWS, count * ROWS, 0)
    return tile_view((x, tl.cast(C, tl.int64), tl.cast(C, tl.int32)), rows, TILE, C, TMA)


@triton.jit
def load_gate(gate_view: tl.core.base_value, n: tl.tensor, GATE: tl.constexpr) -> tl.tensor:
    """One gate of chunk n, as [1, C]."""
    return load_tile(gate_view, n * wy.GATES + GATE, 0).to(tl.float32)


@triton.jit
def update_state(
    S: tl.tensor, gates: tl.tensor, slot: tl.tensor, x: tl.tensor, y: tl.tensor
) -> tl.tensor:
    """total · S + X Y."""
    if y.dtype == tl.float32:
        kept, lost = split_decay(wy.load_log_total(gates, slot, y.shape[0]).to(tl.float32) / LOG2_E)
        S = S * kept + dot(x, y, S * lost)
    else:
        S = dot(narrow(x, y.dtype), y, S * tl.exp2(wy.load_log_total(gates, slot, y.shape[0])))
    return S


# fmt: off
@entry_point
@triton.jit(do_not_specialize=wy.CHUNK_SIZES)
def delta_chunk_fwd(
    plan: tl.tensor, T: tl.tensor, N: tl.tensor, H: tl.tensor, chunks: tl.tensor, group: tl.tensor,
    qs: Tokens, ks: Tokens, vs: Tokens,
    outs: Tokens,  # for O; or with states, for E
    gates: tl.tensor, matrices: tl.tensor,
    initial: tl.tensor, final: tl.tensor,  # either may be absent
    sources: tl.tensor, targets: tl.tensor,  # see `StateRows`; may be None
    states: tl.tensor,  # [slots, V in whole blocks, BLOCK_K] for Sᵀ before each chunk, or None
    scale: tl.float32, SHAPE: tl.constexpr, C: tl.constexpr,
    BLOCK_K: tl.constexpr, BLOCK_V: tl.constexpr, STAGES: tl.constexpr, TMA: tl.constexpr,
) -> None:
    # fmt: on
    blocks: tl.constexpr = (SHAPE.V + BLOCK_V - 1) // BLOCK_V
    SIZE: tl.constexpr = SHAPE.K * SHAPE.columns
    head, block = tl.program_id(0) // blocks, tl.program_id(0) % blocks
    sequence, h, column = find_sequence(plan, T, head // H, C), head % H, block * BLOCK_V
    b, i, j = sequence.b, tl.arange(0, BLOCK_K), column + tl.arange(0, BLOCK_V)
    stride = H.to(tl.int64) * SIZE
    initial = redirect(initial, sources, head // H, stride)
    S = load_state(nth_state(initial, head, SIZE), j, i, SHAPE, True)

    if sequence.length > 0:
        if states is None:
            q_view = tile_view(head_of(qs, b, h // group, SHAPE.K), sequence, C, BLOCK_K, TMA)
        k_view = tile_view(head_of(ks, b, h // group, SHAPE.K), sequence, C, BLOCK_K, TMA)
        v_view = tile_view(head_of(vs, b, h, SHAPE.V), sequence, C, BLOCK_V, TMA)
        out_view = tile_view(head_of(outs, b, h, SHAPE.V), sequence, C, BLOCK_V, TMA)
        count, first = tl.cdiv(sequence.length, C), h.to(tl.int64) * chunks + sequence.first_chunk
        gate_view = slots_view(gates, first, count, wy.GATES, 1, C, TMA)
        matrix_view = slots_view(matrices, first, count, 2 * C, C, C, TMA)
        for step in tl.range(count, num_stages=STAGES):
            n = tl.cast(step, tl.int32)
            k, v = load_tile(k_view, n * C, 0), load_tile(v_view, n * C, column)
            M, lead = load_tile(matrix_view, 2 * n * C, 0), load_gate(gate_view, n, wy.LEAD)
            before = narrow(S, k.dtype)
            R = narrow(tl.trans(v).to(tl.float32) - dot(before, tl.trans(k)) * lead, k.dtype)
            E = dot(R, tl.trans(M))
            if states is None:
                q, AM = load_tile(q_view, n * C, 0), load_tile(matrix_view, (2 * n + 1) * C, 0)
                unit = wy.unit_of(load_gate(gate_view, n, wy.BETA), k.dtype)
                out = dot(before, tl.trans(q)) * (lead * (scale / unit))
                out = dot(R, tl.trans(AM), out) * unit
            else:
                out = E
                at = wy.matrix_at(states, (first + n) * blocks + block, BLOCK_V, BLOCK_K)
                tl.store(at, before)
            S = update_state(S, gates, first + n, E * load_gate(gate_view, n, wy.WRITE), k)
            store_tile(out_view, n * C, column, tl.trans(narrow(out, k.dtype)))
    final = redirect(final, targets, head // H, stride)
    store_state(nth_state(final, head, SIZE), j, i, SHAPE, True, S)


def run_scan(kernel: entry_point, chunked: wy.Chunked, **arguments: object) -> None:
    """Launch `delta_chunk_fwd` or `delta_chunk_bwd_state`."""
    v, shape, scan = chunked.inputs.v, chunked.inputs.state_shape, chunked.config.scan
    kernel[(chunked.sequences * chunked.segments.heads * cdiv(shape.V, scan.block_v),)](
        **chunked.arguments,
        **arguments,
        matrices=chunked.matrices,
        SHAPE=shape,
        BLOCK_K=block_k_for(shape.K),
        BLOCK_V=scan.block_v,
        STAGES=scan.stages,
        TMA=hardware.describe(v.device).uses_tma and v.dtype.itemsize == 2,
        num_warps=scan.warps,
    )
