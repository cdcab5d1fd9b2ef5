"""One decode step of a gated delta layer, from its projections to its gated norm, in one kernel.

    q, k, v = silu(conv(q, k, v))                    a = exp(−exp(log_rate) · softplus(step + bias))
    u = β (v − a Sᵀ k)          S ← a S + k uᵀ          y = norm(scale · Sᵀ q) · silu(gate)

A program takes one head of q and k with all its value heads, so it alone touches their history.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from safeops_kernels.args import DeltaLayerStep, StateRows
from safeops_kernels.cache import configs
from safeops_kernels.common.activations import inverse_rms, sigmoid, silu, softplus
from safeops_kernels.common.gate import split_decay
from safeops_kernels.common.hardware import next_power_of_2
from safeops_kernels.common.l2norm import inverse_norm
from safeops_kernels.common.launch import entry_point
from safeops_kernels.common.primitives import VALID, masked_by_status, narrow, only_if


class Rows(NamedTuple):
    """A tensor with one contiguous row for each sequence."""

    data: Any
    stride: int


class Channels(NamedTuple):
    """Those of q, k or v, for one sequence."""

    x: Any
    weight: Any  # [channels, W]
    history: Any  # [W − 1, channels of q, k and v]


class Sizes(NamedTuple):
    """The compile-time options."""

    H: int
    group: int
    K: int
    V: int
    W: int
    channels: int
    BLOCK_K: int
    BLOCK_V: int
    BLOCK_W: int


@triton.jit
def _window(
    of: Channels, c: tl.tensor, inside: tl.tensor, resumes: tl.tensor, shift: tl.constexpr,
    SIZES: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """[BLOCK_W, channels]: the history from slot `shift` on, the new token, and then zeros."""
    slot = shift + tl.arange(0, SIZES.BLOCK_W)[:, None]
    held = only_if(resumes, (slot < SIZES.W - 1) & inside[None, :])
    old = tl.load(of.history + slot * SIZES.channels + c[None, :], held, 0.0)
    new = tl.load(of.x + c, inside, 0.0).to(tl.float32)
    return tl.where(slot == SIZES.W - 1, new[None, :], old)


@triton.jit
def _convolve(
    of: Channels, c: tl.tensor, inside: tl.tensor, resumes: tl.tensor, SIZES: tl.constexpr
) -> tl.tensor:
    """With its SiLU, and rounded as a prefill's is."""
    slot = tl.arange(0, SIZES.BLOCK_W)[:, None]
    taps = tl.load(of.weight + c[None, :] * SIZES.W + slot, (slot < SIZES.W) & inside[None, :], 0.0)
    z = tl.sum(_window(of, c, inside, resumes, 0, SIZES) * taps.to(tl.float32), 0)
    return narrow(silu(z), of.x.dtype.element_ty).to(tl.float32)


@triton.jit
def _advance(
    of: Channels, c: tl.tensor, inside: tl.tensor, resumes: tl.tensor, SIZES: tl.constexpr
) -> None:
    """Move the history on by one token."""
    slot, window = tl.arange(0, SIZES.BLOCK_W)[:, None], _window(of, c, inside, resumes, 1, SIZES)
    tl.debug_barrier()  # every warp has read the old history
    held = (slot < SIZES.W - 1) & inside[None, :]
    tl.store(of.history + slot * SIZES.channels + c[None, :], window, held)


# fmt: off
@entry_point
@triton.jit
def gated_delta_step(
    qs: Rows, ks: Rows, vs: Rows, q_weight: tl.tensor, k_weight: tl.tensor, v_weight: tl.tensor,
    steps: Rows, log_rate: tl.tensor, step_bias: tl.tensor, logits: Rows, limit: tl.float32,
    gates: Rows, norm_weight: tl.tensor, eps: tl.float32, scale: tl.float32,
    states: tl.tensor, history: tl.tensor, rows: StateRows, y: tl.tensor, SIZES: tl.constexpr,
) -> None:
    # fmt: on
    K: tl.constexpr = SIZES.K
    V: tl.constexpr = SIZES.V
    BLOCK_V: tl.constexpr = SIZES.BLOCK_V
    BLOCKS: tl.constexpr = (V + BLOCK_V - 1) // BLOCK_V
    HV: tl.constexpr = SIZES.H * SIZES.group
    n, key_head = (tl.program_id(0) // SIZES.H).to(tl.int64), tl.program_id(0) % SIZES.H
    row, resumes = tl.load(rows.targets + n), tl.load(rows.sources + n) >= 0
    status, i, d = tl.load(rows.status + n), tl.arange(0, SIZES.BLOCK_K), tl.arange(0, BLOCK_V)
    y += n * (HV * V)
    if status != VALID:
        filler = masked_by_status(tl.zeros([BLOCK_V], tl.float32), status)
        for first in range(0, SIZES.group * V, BLOCK_V):
            at = y + key_head * (SIZES.group * V) + first + d
            tl.store(at, filler.to(y.dtype.element_ty), first + d < SIZES.group * V)
        return

    history += row * ((SIZES.W - 1) * SIZES.channels)
    queries = Channels(qs.data + n * qs.stride, q_weight, history)
    keys = Channels(ks.data + n * ks.stride, k_weight, history + SIZES.H * K)
    values = Channels(vs.data + n * vs.stride, v_weight, history + 2 * SIZES.H * K)
    for h in range(key_head * SIZES.group, (key_head + 1) * SIZES.group):
        state, outs, squares = states + (row * HV + h) * (K * V), (), 0.0
        for block in tl.static_range(BLOCKS):
            # The state's load comes first, so that all else happens while it waits.
            j = block * BLOCK_V + d
            at, inside = state + (i[:, None] * V + j[None, :]), (i < K)[:, None] & (j < V)[None, :]
            S = tl.load(at, only_if(resumes, inside), 0.0)
            step = tl.load(steps.data + n * steps.stride + h).to(tl.float32)
            step += tl.load(step_bias + h).to(tl.float32)
            rate = tl.exp(tl.load(log_rate + h).to(tl.float32))
            logit = tl.load(logits.data + n * logits.stride + h).to(tl.float32)
            gate = tl.load(gates.data + n * gates.stride + h * V + j, j < V, 0.0).to(tl.float32)
            factor = tl.load(norm_weight + j, j < V, 0.0).to(tl.float32)
            q = _convolve(queries, key_head * K + i, i < K, resumes, SIZES)
            k = _convolve(keys, key_head * K + i, i < K, resumes, SIZES)
            v = _convolve(values, h * V + j, j < V, resumes, SIZES)
            q, k = q * inverse_norm(q, 0), k * inverse_norm(k, 0)
            kept, lost = split_decay(-rate * softplus(step))

            u = limit * sigmoid(logit) * (v - (kept + lost) * tl.sum(k[:, None] * S, 0))
            S = S * kept + (S * lost + k[:, None] * u[None, :])
            tl.store(at, S, inside)
            out = narrow(scale * tl.sum(q[:, None] * S, 0), y.dtype.element_ty).to(tl.float32)
            outs, squares = outs + (out * factor * silu(gate),), squares + tl.sum(out * out)
        for block in tl.static_range(BLOCKS):
            j, out = block * BLOCK_V + d, outs[block] * inverse_rms(squares, V, eps)
            tl.store(y + h * V + j, narrow(out, y.dtype.element_ty), j < V)
            _advance(values, h * V + j, j < V, resumes, SIZES)
    _advance(queries, key_head * K + i, i < K, resumes, SIZES)
    _advance(keys, key_head * K + i, i < K, resumes, SIZES)


def _rows(x: Tensor) -> Rows:
    """Of a [B, 1, ...] tensor."""
    x = x.flatten(1)
    x = x if x.stride(1) == 1 else x.contiguous()
    return Rows(x, x.stride(0))


def launch_layer_step(
    rows: StateRows, states: Tensor, history: Tensor, step: DeltaLayerStep, y: Tensor
) -> None:
    (_, value_heads, K, V), (_, held, channels) = states.shape, history.shape
    (q, k, v, q_weight, k_weight, v_weight), gates, norm = step
    assert gates.beta_logit is not None and norm.gate is not None
    heads, block_k = q.shape[2] // K, max(16, next_power_of_2(K))
    block_v = min(configs.LAYER_STEP_TILE // block_k, max(16, next_power_of_2(V)))
    blocks = block_k, block_v, next_power_of_2(held + 1)
    gated_delta_step[(len(y) * heads,)](
        qs=_rows(q),
        ks=_rows(k),
        vs=_rows(v),
        q_weight=q_weight.contiguous(),
        k_weight=k_weight.contiguous(),
        v_weight=v_weight.contiguous(),
        steps=_rows(gates.step),
        log_rate=gates.log_rate.contiguous(),
        step_bias=gates.step_bias.contiguous(),
        logits=_rows(gates.beta_logit),
        limit=float(gates.beta_limit),
        gates=_rows(norm.gate),
        norm_weight=norm.norm_weight.contiguous(),
        eps=norm.eps,
        scale=K**-0.5,
        states=states,
        history=history,
        rows=rows,
        y=y,
        SIZES=Sizes(heads, value_heads // heads, K, V, held + 1, channels, *blocks),
        num_warps=configs.LAYER_STEP_WARPS,
    )
