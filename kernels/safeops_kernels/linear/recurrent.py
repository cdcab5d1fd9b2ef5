"""The recurrence itself, token by token: a forward pass over a few tokens in one launch.

    S ← a_t S       u = v_t, or β_t (v_t − Sᵀ k_t)       S ← S + k_t uᵀ       o_t = scale · Sᵀ q_t

Such a call does little but read and write the state. Every option is served here, on tensors as
they come, because another launch or a copy would cost as much again.
"""

import triton
import triton.language as tl

from safeops_kernels.args import LinearInputs, LinearOutputs
from safeops_kernels.common.hardware import cdiv, next_power_of_2
from safeops_kernels.common.primitives import (
    LAUNCH_OPTIONS,
    VALID,
    given,
    masked_by_status,
    narrow,
    only_if,
    or_absent,
)
from safeops_kernels.linear.decay import split_decay
from safeops_kernels.linear.rows import inverse_norm
from safeops_kernels.linear.states import (
    load_key_sum,
    load_state,
    rehomed,
    store_key_sum,
    store_state,
)

MOST_TOKENS = 8
_TILE = 4096  # elements of the state that one program holds
_STRIDES = [f"{x}_{axis}" for x in "qkvo" for axis in "bthd"]
_STRIDES += [f"{x}_{axis}" for x in "gb" for axis in "bth"]


# fmt: off
@triton.jit(do_not_specialize=["T", "H", "group", *"qkvog", "beta", *_STRIDES])
def _recur(
    q: tl.tensor, q_b: tl.int64, q_t: tl.int64, q_h: tl.int64, q_d: tl.int64,
    k: tl.tensor, k_b: tl.int64, k_t: tl.int64, k_h: tl.int64, k_d: tl.int64,
    v: tl.tensor, v_b: tl.int64, v_t: tl.int64, v_h: tl.int64, v_d: tl.int64,
    o: tl.tensor, o_b: tl.int64, o_t: tl.int64, o_h: tl.int64, o_d: tl.int64,
    g: tl.tensor, g_b: tl.int64, g_t: tl.int64, g_h: tl.int64,
    beta: tl.tensor, b_b: tl.int64, b_t: tl.int64, b_h: tl.int64,
    initial: tl.tensor, final: tl.tensor, denominators: tl.tensor,
    sources: tl.tensor, targets: tl.tensor, marks: tl.tensor,
    scale: tl.float32, eps: tl.float32, T: tl.tensor, H: tl.tensor, group: tl.tensor,
    SHAPE: tl.constexpr, L2NORM: tl.constexpr, BLOCK_K: tl.constexpr, BLOCK_V: tl.constexpr,
    SERIAL: tl.constexpr,  # the blocks of a head that one program takes in turn: 1, or all
) -> None:
    # fmt: on
    blocks: tl.constexpr = (SHAPE[1] + BLOCK_V - 1) // BLOCK_V // SERIAL
    head, block = (tl.program_id(0) // blocks).to(tl.int64), tl.program_id(0) % blocks
    b, h, i = head // H, head % H, tl.arange(0, BLOCK_K)
    q += b * q_b + h // group * q_h + i.to(tl.int64) * q_d
    k += b * k_b + h // group * k_h + i.to(tl.int64) * k_d
    stride = H.to(tl.int64) * SHAPE[0] * SHAPE[2]
    initial, final = rehomed(initial, sources, b, stride), rehomed(final, targets, b, stride)
    initial += tl.where(given(initial), head, 0) * SHAPE[0] * SHAPE[2]
    final += tl.where(given(final), head, 0) * SHAPE[0] * SHAPE[2]

    for turn in range(SERIAL):
        column = (block + SERIAL - 1 - turn) * BLOCK_V  # column 0 stores z, so it goes last
        j = column + tl.arange(0, BLOCK_V)
        v_j = v + (b * v_b + h * v_h + j.to(tl.int64) * v_d)
        o_j = o + (b * o_b + h * o_h + j.to(tl.int64) * o_d)
        S = load_state(initial, i, j, SHAPE, False)
        if denominators is not None:
            z = load_key_sum(initial, i, SHAPE)
        for n in range(T):
            t = tl.cast(n, tl.int64)
            mark = VALID if marks is None else tl.load(marks + b * T + t)
            real = tl.cast(mark == VALID, tl.int1)  # other tokens are read as zeros
            query = tl.load(q + t * q_t, only_if(real, i < SHAPE[0]), 0.0).to(tl.float32)
            key = tl.load(k + t * k_t, only_if(real, i < SHAPE[0]), 0.0).to(tl.float32)
            value = tl.load(v_j + t * v_t, only_if(real, j < SHAPE[1]), 0.0).to(tl.float32)
            if beta is not None:  # all loads come before any sum, so that they wait together
                rate = tl.load(beta + b * b_b + t * b_t + h * b_h, real, 0.0).to(tl.float32)
            kept, lost = 1.0, 0.0
            if g is not None:
                log_decay = tl.load(g + b * g_b + t * g_t + h * g_h, real, 0.0)
                kept, lost = split_decay(log_decay.to(tl.float32))
            if L2NORM:
                query, key = query * inverse_norm(query, 0), key * inverse_norm(key, 0)
            if beta is not None:
                value = rate * (value - (kept + lost) * tl.sum(key[:, None] * S, 0))
            S = S * kept + (S * lost + key[:, None] * value[None, :])
            out = scale * tl.sum(query[:, None] * S, 0)
            if denominators is not None:
                z = z * kept + (z * lost + key)
                denominator = scale * tl.sum(query * z) + eps
                tl.store(denominators + head * T + t, denominator, column == 0)
                out /= denominator
            if marks is not None:
                out = masked_by_status(out, mark)
            tl.store(o_j + t * o_t, narrow(out, o.dtype.element_ty), j < SHAPE[1])

        if marks is not None:
            tl.debug_barrier()  # every warp has read what is now overwritten
        store_state(final, i, j, SHAPE, False, S)
        if denominators is not None:  # noqa: SIM102  (Triton decides this one as it compiles)
            if column == 0:
                store_key_sum(final, i, SHAPE, z)


def suits(problem: LinearInputs) -> bool:
    return problem.cu_seqlens is None and problem.v.shape[1] <= MOST_TOKENS


def forward(problem: LinearInputs, outputs: LinearOutputs) -> None:
    q, k, v, initial_state, log_decay = problem[:5]
    batch, length, heads, value_dim = v.shape
    key_dim = q.shape[3]
    block_k = max(16, next_power_of_2(key_dim))
    block_v = min(_TILE // block_k, max(16, next_power_of_2(value_dim)))
    blocks = cdiv(value_dim, block_v)
    # In place, every block must read the sum of keys before one overwrites it.
    serial = blocks if problem.normalize and problem.state_rows is not None else 1
    _recur[(batch * heads * blocks // serial,)](
        *(argument for x in (q, k, v, outputs.out) for argument in (x, *x.stride())),
        log_decay,
        *((0, 0, 0) if log_decay is None else log_decay.stride()),
        problem.beta,
        *((0, 0, 0) if problem.beta is None else problem.beta.stride()),
        or_absent(initial_state),
        or_absent(outputs.final_state),
        outputs.denominator,
        *(problem.state_rows or (None,) * 3),
        problem.scale,
        problem.eps,
        length,
        heads,
        heads // q.shape[2],
        SHAPE=problem.state_shape,
        L2NORM=problem.qk_l2norm,
        BLOCK_K=block_k,
        BLOCK_V=block_v,
        SERIAL=serial,
        num_warps=1,  # so that no sum waits at a barrier
        **LAUNCH_OPTIONS,
    )
