"""`delta_wy_fwd` for Hopper. `delta.wy` has the formulas.

Each multiprocessor runs a few programs, which take many chunks in turn. A program finds the
products of q and k once for all the value heads that share them. It then starts to copy the next
q and k into the same tiles, while it inverts each head's system.
"""

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper

from safeops_kernels.common.l2norm import inverse_norm_of
from safeops_kernels.common.launch import entry_point
from safeops_kernels.common.tile_io import Tokens
from safeops_kernels.delta import configs, inverse, layout
from safeops_kernels.delta.hopper import shared
from safeops_kernels.delta.hopper.shared import C, Sizes, by_column, by_row, product_layout

PROGRAMS, REGISTERS = 3, 168  # for each multiprocessor, and for each thread
_PRODUCT = gl.constexpr(product_layout(64, 1))
_ROWS = gl.constexpr(gl.SliceLayout(1, product_layout(64, 1)))
_COLUMNS = gl.constexpr(gl.SliceLayout(0, product_layout(64, 1)))
_MEMBERS = gl.constexpr(configs.MOST_MEMBERS)
_A_RANGE = gl.constexpr(2.0**14)  # A's largest entry in float16, so that small ones keep digits


@gluon.jit
def _product(x: gl.shared_memory_descriptor, y: gl.shared_memory_descriptor) -> gl.tensor:
    """X Yᵀ."""
    zeros = gl.zeros([C, C], gl.float32, _PRODUCT)
    return hopper.warpgroup_mma(x, y.permute((1, 0)), zeros, use_acc=False)


@gluon.jit
def _times(
    x: gl.tensor, y: gl.tensor, tile: gl.shared_memory_descriptor, total: gl.tensor
) -> gl.tensor:
    """total + X Y. A right operand must pass through shared memory."""
    tile.store(y)
    x = gl.convert_layout(x, gl.DotOperandLayout(0, _PRODUCT, 2), assert_trivial=True)
    hopper.fence_async_shared()
    shared.barrier()
    return hopper.warpgroup_mma(x, tile, total)


# fmt: off
@gluon.jit
def _start_loading(
    tiles: gl.tuple, sizes: Sizes, task: gl.tensor, qs: Tokens, ks: Tokens, gates: gl.tensor,
    K: gl.constexpr,
) -> None:
    # fmt: on
    """A task's q and k, and its members' first gates. Those are kept for two tasks."""
    q, k, first_gates = tiles
    number, team, at = shared.find_task(sizes, task)
    shared.load_tokens(q, qs, at, team * sizes.members // sizes.group, K)
    shared.load_tokens(k, ks, at, team * sizes.members // sizes.group, K)
    for member in tl.range(sizes.members, loop_unroll_factor=1, disable_licm=True):
        slot = (team * sizes.members + member).to(gl.int64) * sizes.chunks + number
        vector = first_gates.index(task // gl.num_programs(0) % 2 * _MEMBERS + member)
        shared.load_vector(vector, layout.gate_at(gates, slot, 0, C))


# fmt: off
@entry_point
@gluon.jit(do_not_specialize=[*layout.CHUNK_SIZES, "members"])
def delta_wy_fwd_hopper(
    plan: gl.tensor, T: gl.tensor, N: gl.tensor, H: gl.tensor, chunks: gl.tensor, group: gl.tensor,
    members: gl.tensor, qs: Tokens, ks: Tokens, gates: gl.tensor, matrices: gl.tensor,
    scale: gl.float32, L2NORM: gl.constexpr, K: gl.constexpr, BLOCK_K: gl.constexpr,
) -> None:
    # fmt: on
    q, k = shared.new_tile(C, BLOCK_K, gl.bfloat16), shared.new_tile(C, BLOCK_K, gl.bfloat16)
    first_gates = shared.new_vectors(2 * _MEMBERS, 4 * C)
    # Products take turns with two tiles, so that each needs one barrier.
    right = shared.new_tile(C, C, gl.float16), shared.new_tile(C, C, gl.float16)
    results = shared.new_tile(C, C, gl.bfloat16), shared.new_tile(C, C, gl.bfloat16)
    stored = hopper.tma.make_tensor_descriptor(
        matrices, [H * chunks * (2 * C), C], [C, 1], [C, C], results[0].layout
    )
    sizes, teams = Sizes(plan, T, N, H, chunks, group, members), H // members
    row, column = gl.arange(0, C, _ROWS), gl.arange(0, C, _COLUMNS)
    block_sizes = inverse.block_sizes(row, column).to(gl.float16)

    _start_loading((q, k, first_gates), sizes, gl.program_id(0), qs, ks, gates, K)
    for task in tl.range(gl.program_id(0), teams * chunks, gl.num_programs(0), disable_licm=True):
        own, ordered = shared.diagonal_masks(_PRODUCT)
        shared.finish_loading()
        hopper.fence_async_shared()
        shared.barrier()
        KK = _product(k, k)
        squares, q_norm = gl.sum(gl.where(own, KK, 0.0), 1), gl.full([C], 1, gl.float32, _ROWS)
        k_norm, writer_norm = q_norm, gl.full([C], 1, gl.float32, _COLUMNS)
        if L2NORM:
            q_norm = inverse_norm_of(gl.sum(gl.where(own, _product(q, q), 0.0), 1))
            k_norm = inverse_norm_of(squares)
            writer_norm = gl.convert_layout(k_norm, _COLUMNS)
        QK = gl.where(ordered, _product(q, k) * writer_norm[None, :], 0.0)
        KK = gl.where(ordered, KK * -k_norm[:, None] * writer_norm[None, :], 0.0)
        largest = gl.maximum(gl.max(gl.abs(QK), 1), 2.0**-100)
        QK = (QK * (1 / largest)[:, None]).to(gl.float16)
        shared.barrier()
        if task + gl.num_programs(0) < teams * chunks:
            _start_loading((q, k, first_gates), sizes, task + gl.num_programs(0), qs, ks, gates, K)

        for member in tl.range(members, disable_licm=True):
            slot = (task % teams * members + member) * chunks + task // teams
            at = layout.gate_at(gates, slot.to(gl.int64), 0, C) + row
            gl.store(at + layout.Q_NORM * C, q_norm)
            gl.store(at + layout.K_NORM * C, k_norm)
            gl.store(at + layout.K_SQUARES * C, squares * k_norm * k_norm)
            its = first_gates.index(task // gl.num_programs(0) % 2 * _MEMBERS + member)

            # As in `inverse.invert`.
            X = gl.where(own, -2.0, KK * by_column(its, layout.BETA, KK)[None, :])
            for level in gl.static_range(6):
                rounded, size = X.to(gl.float16), gl.full([C, C], 1 << level, gl.float16, _PRODUCT)
                pairs = inverse.mask_pairs(rounded, block_sizes, size)
                X = _times(pairs, rounded, right[level % 2], X)
            M, unit = gl.where(own, 1.0, -X), gl.max(its.slice(layout.UNIT * C, 1).load(_ROWS), 0)
            hopper.tma.store_wait(0)
            A = QK * (by_column(its, layout.BETA, X) * (_A_RANGE / unit)).to(gl.float16)[None, :]
            AM = _times(A, M.to(gl.float16), right[0], gl.zeros([C, C], gl.float32, _PRODUCT))
            AM *= (largest * q_norm * (scale * unit / _A_RANGE))[:, None]
            lead = by_row(its, layout.LOG_LEAD, X)
            gap = lead[:, None] - by_column(its, layout.LOG_LEAD, X)[None, :]
            decay = gl.exp2(gl.minimum(gap, 126.0))
            results[0].store((M * decay).to(gl.bfloat16))
            results[1].store((AM * decay).to(gl.bfloat16))
            hopper.fence_async_shared()
            shared.barrier()
            shared.start_store(stored, [2 * slot * C, 0], results[0])
            shared.start_store(stored, [(2 * slot + 1) * C, 0], results[1])
    hopper.tma.store_wait(0)
