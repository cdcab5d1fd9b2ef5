"""The fused recurrent kernel, for decoding: a forward pass over a few tokens, one at a time.

    S ← a_t S       u = v_t, or β_t (v_t − Sᵀ k_t)       S ← S + k_t uᵀ       o_t = scale · Sᵀ q_t

Such a call does little but read and write the state. Every option is served here, on tensors as
they come, because another launch or a copy would cost as much again.
"""

import triton
import triton.language as tl

from safeops_kernels.args import LinearInputs, LinearOutputs
from safeops_kernels.common import state_io
from safeops_kernels.common.gate import split_decay
from safeops_kernels.common.hardware import cdiv, next_power_of_2
from safeops_kernels.common.l2norm import inverse_norm
from safeops_kernels.common.launch import entry_point, launcher
from safeops_kernels.common.primitives import VALID, masked_by_status, narrow, only_if, or_absent
from safeops_kernels.common.tile_io import stride_names, strided

MOST_TOKENS = 8
_TILE = 4096  # elements of the state that one program holds
_AXES = {"q": "bthd", "k": "bthd", "v": "bthd", "o": "bthd", "g": "bthd", "beta": "bth"}


# fmt: off
@entry_point
@triton.jit(do_not_specialize=["T", "H", "group", *_AXES, *stride_names(**_AXES)])
def fused_recurrent_fwd(
    q: tl.tensor, q_b: tl.int64, q_t: tl.int64, q_h: tl.int64, q_d: tl.int64,
    k: tl.tensor, k_b: tl.int64, k_t: tl.int64, k_h: tl.int64, k_d: tl.int64,
    v: tl.tensor, v_b: tl.int64, v_t: tl.int64, v_h: tl.int64, v_d: tl.int64,
    o: tl.tensor, o_b: tl.int64, o_t: tl.int64, o_h: tl.int64, o_d: tl.int64,
    g: tl.tensor, g_b: tl.int64, g_t: tl.int64, g_h: tl.int64, g_d: tl.int64,  # log_decay, or None
    beta: tl.tensor, beta_b: tl.int64, beta_t: tl.int64, beta_h: tl.int64,  # or None
    initial: tl.tensor, final: tl.tensor, denominators: tl.tensor,
    sources: tl.tensor, targets: tl.tensor, statuses: tl.tensor,  # see `StateRows`; may be None
    scale: tl.float32, eps: tl.float32, T: tl.tensor, H: tl.tensor, group: tl.tensor,
    SHAPE: tl.constexpr, L2NORM: tl.constexpr, BLOCK_K: tl.constexpr, BLOCK_V: tl.constexpr,
    BY_CHANNEL: tl.constexpr,  # g has an entry for each row of the state
    SERIAL: tl.constexpr,  # the blocks of a head that one program takes in turn: 1, or all
) -> None:
    # fmt: on
    blocks: tl.constexpr = (SHAPE.V + BLOCK_V - 1) // BLOCK_V // SERIAL
    SIZE: tl.constexpr = SHAPE.K * SHAPE.columns
    head, block = (tl.program_id(0) // blocks).to(tl.int64), tl.program_id(0) % blocks
    b, h, i = head // H, head % H, tl.arange(0, BLOCK_K)
    q += b * q_b + h // group * q_h + i.to(tl.int64) * q_d
    k += b * k_b + h // group * k_h + i.to(tl.int64) * k_d
    stride = H.to(tl.int64) * SIZE
    initial = state_io.redirect(initial, sources, b, stride)
    final = state_io.redirect(final, targets, b, stride)
    initial, final = state_io.nth_state(initial, head, SIZE), state_io.nth_state(final, head, SIZE)

    for turn in range(SERIAL):
        column = (block + SERIAL - 1 - turn) * BLOCK_V  # column 0 stores z, so it goes last
        j = column + tl.arange(0, BLOCK_V)
        v_j = v + (b * v_b + h * v_h + j.to(tl.int64) * v_d)
        o_j = o + (b * o_b + h * o_h + j.to(tl.int64) * o_d)
        S = state_io.load_state(initial, i, j, SHAPE, False)
        if denominators is not None:
            z = state_io.load_key_sum(initial, i, SHAPE)
        for n in range(T):
            t = tl.cast(n, tl.int64)
            status = VALID if statuses is None else tl.load(statuses + b * T + t)
            real = tl.cast(status == VALID, tl.int1)  # other tokens are read as zeros
            query = tl.load(q + t * q_t, only_if(real, i < SHAPE.K), 0.0).to(tl.float32)
            key = tl.load(k + t * k_t, only_if(real, i < SHAPE.K), 0.0).to(tl.float32)
            value = tl.load(v_j + t * v_t, only_if(real, j < SHAPE.V), 0.0).to(tl.float32)
            if beta is not None:  # all loads come before any sum, so that they wait together
                at = beta + b * beta_b + t * beta_t + h * beta_h
                rate = tl.load(at, real, 0.0).to(tl.float32)
            kept, lost = 1.0, 0.0
            if g is not None:
                at, live = g + b * g_b + t * g_t + h * g_h, real
                if BY_CHANNEL:
                    at, live = at + i.to(tl.int64) * g_d, only_if(real, i < SHAPE.K)
                kept, lost = split_decay(tl.load(at, live, 0.0).to(tl.float32))
            if L2NORM:
                query, key = query * inverse_norm(query, 0), key * inverse_norm(key, 0)
            if beta is not None and BY_CHANNEL:
                value = rate * (value - tl.sum(((kept + lost) * key)[:, None] * S, 0))
            elif beta is not None:
                value = rate * (value - (kept + lost) * tl.sum(key[:, None] * S, 0))
            if BY_CHANNEL:
                update = S * tl.expand_dims(lost, 1) + key[:, None] * value[None, :]
                S = S * tl.expand_dims(kept, 1) + update
            else:
                S = S * kept + (S * lost + key[:, None] * value[None, :])
            out = scale * tl.sum(query[:, None] * S, 0)
            if denominators is not None:
                z = z * kept + (z * lost + key)
                denominator = scale * tl.sum(query * z) + eps
                tl.store(denominators + head * T + t, denominator, column == 0)
                out /= denominator
            if statuses is not None:
                out = masked_by_status(out, status)
            tl.store(o_j + t * o_t, narrow(out, o.dtype.element_ty), j < SHAPE.V)

        if statuses is not None:
            tl.debug_barrier()  # every warp has read what is now overwritten
        state_io.store_state(final, i, j, SHAPE, False, S)
        if denominators is not None and column == 0:
            state_io.store_key_sum(final, i, SHAPE, z)


def suits(inputs: LinearInputs) -> bool:
    return inputs.cu_seqlens is None and inputs.v.shape[1] <= MOST_TOKENS


@launcher
def forward(inputs: LinearInputs, outputs: LinearOutputs) -> None:
    (batch, length, heads, _), shape = inputs.v.shape, inputs.state_shape
    block_k = max(16, next_power_of_2(shape.K))
    block_v = min(_TILE // block_k, max(16, next_power_of_2(shape.V)))
    blocks = cdiv(shape.V, block_v)
    # In place, every block must read the sum of keys before one overwrites it.
    serial = blocks if inputs.normalize and inputs.state_rows is not None else 1
    g = inputs.log_decay
    g = g if g is None or inputs.decays_by_channel else g[..., None]
    fused_recurrent_fwd[(batch * heads * blocks // serial,)](
        **strided("bthd", q=inputs.q, k=inputs.k, v=inputs.v, o=outputs.out, g=g),
        **strided("bth", beta=inputs.beta),
        **state_io.row_arguments(inputs),
        statuses=None if inputs.state_rows is None else inputs.state_rows.status,
        initial=or_absent(inputs.initial_state),
        final=or_absent(outputs.final_state),
        denominators=outputs.denominator,
        scale=inputs.scale,
        eps=inputs.eps,
        T=length,
        H=heads,
        group=inputs.group,
        SHAPE=shape,
        L2NORM=inputs.qk_l2norm,
        BLOCK_K=block_k,
        BLOCK_V=block_v,
        BY_CHANNEL=inputs.decays_by_channel,
        SERIAL=serial,
        num_warps=1,  # so that no sum waits at a barrier
    )
