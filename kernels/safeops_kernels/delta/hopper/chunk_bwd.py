"""`delta_chunk_bwd` for Hopper. `delta.chunk_bwd` has the formulas.

Each multiprocessor runs one program, which takes many chunks in turn. Its two warp groups of
*workers* share each product by columns. They first run every product that reads dO, dV, E, S or G.
The *loaders* then fetch the next of those into the same tiles, while the workers do all the rest.
The workers leave dq and dk in the tiles of q and k, and the loaders store them.
"""

from typing import Any, NamedTuple

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper

from safeops_kernels.common.launch import entry_point
from safeops_kernels.common.primitives import settled
from safeops_kernels.common.tile_io import Tokens
from safeops_kernels.delta import gates_bwd, layout
from safeops_kernels.delta.hopper import shared
from safeops_kernels.delta.hopper.shared import LOADERS, C, Channel, Sizes, by_column, by_row

WORKERS, _LOADER_REGISTERS = 8, gl.constexpr(40)
# Each warp stores its own part of a sum: two of them share a row, and four a column.
PARTS = gates_bwd.Parts(room=4, others=2, spanning=16)
_ROOM, _SPANNING = gl.constexpr(PARTS.room), gl.constexpr(PARTS.spanning)


class Stage(NamedTuple):
    """Shared memory."""

    inputs: Channel  # for the next six
    do: Any
    dv: Any
    e: Any
    S: Any
    G: Any
    gates: Any  # two turns' worth, because they are read to the end
    keys: Channel  # for the next two
    q: Any
    k: Any
    P: Any
    W: Any


@gluon.jit
def _store_results(
    sizes: Sizes, stage: Stage, dqs: Tokens, dks: Tokens, task: gl.tensor, K: gl.constexpr
) -> None:
    if task >= 0:
        _, team, at = shared.find_task(sizes, task)
        shared.store_tokens(stage.q, dqs, at, team, K)
        shared.store_tokens(stage.k, dks, at, team, K)


# fmt: off
@gluon.jit
def _load(
    sizes: Sizes, stage: Stage, qs: Tokens, ks: Tokens, dos: Tokens, dvs: Tokens, es: Tokens,
    gates: gl.tensor, states: gl.tensor, d_states: gl.tensor, dqs: Tokens, dks: Tokens,
    TILES: gl.constexpr,
) -> None:
    # fmt: on
    WIDTH: gl.constexpr = TILES.state_columns
    turn, last, tasks = gl.to_tensor(0), gl.to_tensor(-1), sizes.H // sizes.members * sizes.chunks
    for task in tl.range(gl.program_id(0), tasks, gl.num_programs(0), disable_licm=True):
        number, team, at = shared.find_task(sizes, task)
        for member in tl.range(gl.where(at[2] > 0, sizes.members, 0), disable_licm=True):
            h = team * sizes.members + member
            slot = h.to(gl.int64) * sizes.chunks + number
            state = slot * (TILES.state_rows * WIDTH)
            shared.wait_until_free(stage.inputs, turn)
            shared.load_tokens(stage.do, dos, at, h, TILES.V)
            shared.load_tokens(stage.dv, dvs, at, h, TILES.V)
            shared.load_tokens(stage.e, es, at, h, TILES.V)
            shared.load_matrix(stage.S, states + state, WIDTH, TILES.state_rows, WIDTH)
            shared.load_matrix(stage.G, d_states + state, WIDTH, TILES.state_rows, WIDTH)
            shared.load_vector(stage.gates.index(turn & 1), layout.gate_at(gates, slot, 0, C))
            shared.send(stage.inputs)
            if member == 0:
                shared.wait_until_free(stage.keys, turn // sizes.members)
                _store_results(sizes, stage, dqs, dks, last, TILES.K)
                shared.barrier()
                shared.load_tokens(stage.q, qs, at, h // sizes.group, TILES.K)
                shared.load_tokens(stage.k, ks, at, h // sizes.group, TILES.K)
                shared.send(stage.keys)
                last = task
            turn += 1
    shared.wait_until_free(stage.keys, turn // sizes.members)
    _store_results(sizes, stage, dqs, dks, last, TILES.K)


@gluon.jit
def _start_product(a: gl.shared_memory_descriptor, b: gl.shared_memory_descriptor) -> gl.base_value:
    N: gl.constexpr = b.shape[1]
    zeros = gl.zeros([C, N], gl.float32, shared.product_layout(N, 2))
    return hopper.warpgroup_mma(a, b, zeros, use_acc=False, is_async=True)


@gluon.jit
def _row_sums(x: gl.tensor) -> gl.tensor:
    """[C, 2], with a part for each warp group."""
    HALF: gl.constexpr = x.shape[1] // 2
    return gl.sum(gl.reshape(x, [C, 2, HALF]), 2)


@gluon.jit
def _store_parts(sums: gl.tensor, KIND: gl.constexpr, parts: gl.tensor) -> None:
    token = gl.arange(0, C, gl.SliceLayout(1, parts.type.layout))[:, None]
    part = gl.arange(0, 2, gl.SliceLayout(0, parts.type.layout))[None, :]
    gl.store(sums + KIND * _ROOM * C + (part * C + token), parts)


@gluon.jit
def _store_column_sums(sums: gl.tensor, KIND: gl.constexpr, x: gl.tensor) -> None:
    parts = gl.sum(gl.reshape(x, [4, C // 4, C]), 1)
    part = gl.arange(0, 4, gl.SliceLayout(1, parts.type.layout))[:, None]
    token = gl.arange(0, C, gl.SliceLayout(0, parts.type.layout))[None, :]
    gl.store(sums + KIND * _ROOM * C + (part * C + token), parts)


@gluon.jit
def _store_inner_product(
    sums: gl.tensor, S: gl.shared_memory_descriptor, G: gl.shared_memory_descriptor
) -> None:
    """⟨S, G⟩, a few rows at a time, because the products hold most of the registers."""
    V: gl.constexpr = S.shape[0]
    K: gl.constexpr = S.shape[1]
    ROWS: gl.constexpr = _SPANNING
    rows: gl.constexpr = gl.BlockedLayout([1, K // 16], [2, 16], [8, 1], [1, 0])
    total = gl.zeros([ROWS, K], gl.float32, rows)
    for row in gl.static_range(0, V, ROWS):
        total += S.slice(row, ROWS).load(rows).to(gl.float32) * G.slice(row, ROWS).load(rows)
    at = sums + gates_bwd.SPANNING * _ROOM * C + gl.arange(0, ROWS, gl.SliceLayout(1, rows))
    gl.store(at, gl.sum(total, 1))


@gluon.jit
def _write(gates: gl.shared_memory_descriptor, like: gl.tensor) -> gl.tensor:
    """The factors of each column's token, as a writer."""
    return (by_column(gates, layout.BETA, like) * by_column(gates, layout.K_NORM, like))[None, :]


# fmt: off
@gluon.jit
def _add_member(
    dq: gl.tensor, dk: gl.tensor, stage: Stage, turn: gl.tensor, key_turn: gl.tensor,
    sums: gl.tensor, scale: gl.tensor,
) -> gl.tuple:
    # fmt: on
    """dq and dk with one more value head's part. It stores the sums for that head's gates."""
    errors, keys = stage.e.permute((1, 0)), stage.k.permute((1, 0))
    gates = stage.gates.index(turn & 1)
    shared.receive(stage.inputs, turn)
    P, W = _start_product(stage.do, errors), _start_product(stage.dv, errors)
    read = _start_product(stage.do, stage.S)
    _store_inner_product(sums, stage.S, stage.G)
    shared.barrier()  # Here and below, ptxas would otherwise put a sum off, and spill its terms.
    P, W = hopper.warpgroup_mma_wait(1, (P, W))
    erased = _start_product(stage.dv, stage.S)

    # The terms within the chunk, with a row for each token that reads.
    own, ordered = shared.diagonal_masks(shared.product_layout(C, 2))
    _store_parts(sums, gates_bwd.ALONG_ERROR, _row_sums(gl.where(own, W, 0.0)))
    gap = by_row(gates, layout.LOG_LEAD, P)[:, None] - by_column(gates, layout.LOG_LEAD, P)[None, :]
    decay = gl.exp2(gl.where(ordered, gap, float("-inf")))
    P *= decay * (scale * by_row(gates, layout.Q_NORM, P))[:, None]
    W = gl.where(own, 0.0, W * decay) * -by_row(gates, layout.K_NORM, P)[:, None]
    write = _write(gates, P)
    stage.P.store((P * write).to(gl.bfloat16))
    stage.W.store((W * write).to(gl.bfloat16))
    P, W = settled(P.to(gl.bfloat16)), settled(W.to(gl.bfloat16))
    written = _start_product(stage.e, stage.G)
    hopper.fence_async_shared()
    read, erased, written = hopper.warpgroup_mma_wait(0, (read, erased, written))
    shared.release(stage.inputs)

    # The terms that pass through a state.
    shared.receive(stage.keys, key_turn)
    k = stage.k.load(dk.type.layout).to(gl.float32)
    erased *= by_row(gates, layout.ERASE, dk)[:, None]
    dk = settled(dk + erased + written * by_row(gates, layout.WRITE, dk)[:, None])
    _store_parts(sums, gates_bwd.BEYOND, _row_sums(written * k))
    along_k = settled(_row_sums(erased * k))
    read *= by_row(gates, layout.READ, dq)[:, None]
    dq = settled(dq + read)
    along_q = _row_sums(read * stage.q.load(dq.type.layout))
    _store_parts(sums, gates_bwd.READ_BEFORE, along_k + along_q)
    shared.barrier()

    QK, KK = _start_product(stage.q, keys), _start_product(stage.k, keys)
    dq = hopper.warpgroup_mma(stage.P, stage.k, dq, is_async=True)
    dk = hopper.warpgroup_mma(stage.P.permute((1, 0)), stage.q, dk, is_async=True)
    dk = hopper.warpgroup_mma(stage.W, stage.k, dk, is_async=True)
    dk = hopper.warpgroup_mma(stage.W.permute((1, 0)), stage.k, dk, is_async=True)

    QK, KK = hopper.warpgroup_mma_wait(4, (QK, KK))
    terms = P * QK + W * KK
    _store_parts(sums, gates_bwd.OWN, _row_sums(gl.where(own, terms, 0.0)))
    terms = gl.where(own, 0.0, terms)
    _store_parts(sums, gates_bwd.READ_WITHIN, _row_sums(terms * _write(gates, terms)))
    _store_column_sums(sums, gates_bwd.WITHIN, terms)
    return hopper.warpgroup_mma_wait(0, (dq, dk))


@gluon.jit
def _add_pairs(a: gl.tensor, b: gl.tensor, c: gl.tensor, d: gl.tensor) -> gl.tuple:
    return a + c, b + d


@gluon.jit
def _through_norms(
    dq: gl.tensor, dk: gl.tensor, stage: Stage, gates: gl.shared_memory_descriptor
) -> gl.tuple:
    """Each has its norm's factor. Take away its part along q or k."""
    q, k = stage.q.load(dq.type.layout).to(gl.float32), stage.k.load(dk.type.layout).to(gl.float32)
    q_norm, k_norm = by_row(gates, layout.Q_NORM, dq), by_row(gates, layout.K_NORM, dk)
    along_q, along_k = gl.reduce((dq * q, dk * k), 1, _add_pairs)
    along_q, along_k = along_q * q_norm * q_norm, along_k * k_norm * k_norm
    return dq - q * along_q[:, None], dk - k * along_k[:, None]


@gluon.jit
def _work(
    sizes: Sizes, stage: Stage, partials: gl.tensor, scale: gl.tensor, TILES: gl.constexpr
) -> None:
    WIDTH: gl.constexpr = TILES.state_columns
    turn, key_turn = gl.to_tensor(0), gl.to_tensor(0)
    tasks = sizes.H // sizes.members * sizes.chunks
    for task in tl.range(gl.program_id(0), tasks, gl.num_programs(0), disable_licm=True):
        number, team, at = shared.find_task(sizes, task)
        if at[2] > 0:
            dq = gl.zeros([C, WIDTH], gl.float32, shared.product_layout(WIDTH, 2))
            dk, slot = dq, team * sizes.members * sizes.chunks + number
            for _ in tl.range(sizes.members, disable_licm=True):
                sums = partials + slot.to(gl.int64) * (gates_bwd.PARTIALS * _ROOM * C)
                dq, dk = _add_member(dq, dk, stage, turn, key_turn, sums, scale)
                turn, slot = turn + 1, slot + sizes.chunks
            if TILES.l2norm:
                dq, dk = _through_norms(dq, dk, stage, stage.gates.index((turn - 1) & 1))
            shared.barrier()  # every product has read q and k
            stage.q.store(dq.to(gl.bfloat16))
            stage.k.store(dk.to(gl.bfloat16))
            shared.release(stage.keys)
            key_turn += 1


# fmt: off
@entry_point
@gluon.jit(do_not_specialize=[*layout.CHUNK_SIZES, "members"])
def delta_chunk_bwd_hopper(
    plan: gl.tensor, T: gl.tensor, N: gl.tensor, H: gl.tensor, chunks: gl.tensor, group: gl.tensor,
    members: gl.tensor, qs: Tokens, ks: Tokens, dos: Tokens, es: Tokens, dvs: Tokens,
    gates: gl.tensor, states: gl.tensor, d_states: gl.tensor, dqs: Tokens, dks: Tokens,
    partials: gl.tensor, scale: gl.float32, TILES: gl.constexpr,
) -> None:
    # fmt: on
    K: gl.constexpr = TILES.state_columns
    V: gl.constexpr = TILES.BLOCK_V
    new: gl.constexpr = shared.new_tile
    dtype: gl.constexpr = gl.bfloat16
    stage = Stage(
        shared.new_channel(), new(C, V, dtype), new(C, V, dtype), new(C, V, dtype),
        new(V, K, dtype), new(V, K, dtype),
        shared.new_vectors(2, layout.GATES * C),
        shared.new_channel(), new(C, K, dtype), new(C, K, dtype),
        new(C, C, dtype), new(C, C, dtype),
    )  # fmt: skip
    sizes = Sizes(plan, T, N, H, chunks, group, members)
    gl.warp_specialize(
        [
            (_work, (sizes, stage, partials, scale, TILES)),
            (_load, (sizes, stage, qs, ks, dos, dvs, es, gates, states, d_states, dqs, dks, TILES)),
        ],
        [LOADERS],
        [_LOADER_REGISTERS],
    )
