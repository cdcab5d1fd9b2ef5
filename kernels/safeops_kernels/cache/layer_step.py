"""One decode step of a gated delta layer, from its projections to its gated norm.

    q, k, v = silu(conv(q, k, v))                    a = exp(−exp(log_rate) · softplus(step + bias))
    u = β (v − Sᵀ a k)          S ← a S + k uᵀ          y = norm(scale · Sᵀ q) · silu(gate)

The decay a is one number, or one for each row of S. `Gates` and `GatedNorm` have the other options.
The convolution is a kernel of its own. Value heads share q and k, so in one kernel a program would
have to take them in turn, and its waits for their history would leave the memory idle.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from safeops_kernels.args import DeltaLayerStep, StateRows
from safeops_kernels.cache import configs
from safeops_kernels.common.activations import inverse_rms, sigmoid, silu
from safeops_kernels.common.gate import split_decay
from safeops_kernels.common.hardware import cdiv, next_power_of_2
from safeops_kernels.common.l2norm import inverse_norm_of
from safeops_kernels.common.launch import entry_point
from safeops_kernels.common.log_decay import log_decay_of
from safeops_kernels.common.primitives import VALID, masked_by_status, narrow, only_if


class Rows(NamedTuple):
    """A tensor with one contiguous row for each sequence."""

    data: Any
    stride: int


# fmt: off
@triton.jit
def _convolve(
    x: Rows, weight: tl.tensor, history: tl.tensor, rows: StateRows, y: tl.tensor, c: tl.tensor,
    SIZE: tl.constexpr, CHANNELS: tl.constexpr, W: tl.constexpr,
) -> None:
    # fmt: on
    """Channels c of x, which has SIZE of the CHANNELS in `history` and y."""
    n = tl.program_id(0).to(tl.int64)
    row, resumes = tl.load(rows.targets + n), tl.load(rows.sources + n) >= 0
    history, inside = history + row * ((W - 1) * CHANNELS) + c, only_if(row >= 0, c < SIZE)
    window, z = (), 0.0
    for slot in tl.static_range(W):
        if slot < W - 1:
            window += (tl.load(history + slot * CHANNELS, only_if(resumes, inside), 0.0),)
        else:
            window += (tl.load(x.data + n * x.stride + c, inside, 0.0).to(tl.float32),)
        z += window[slot] * tl.load(weight + c * W + slot, c < SIZE, 0.0).to(tl.float32)
    tl.store(y + n * CHANNELS + c, narrow(silu(z), y.dtype.element_ty), c < SIZE)
    tl.debug_barrier()  # every warp has read the old history
    for slot in tl.static_range(W - 1):
        tl.store(history + slot * CHANNELS, window[slot + 1], inside)


# fmt: off
@entry_point
@triton.jit
def qkv_conv_step(
    qs: Rows, ks: Rows, vs: Rows, q_weight: tl.tensor, k_weight: tl.tensor, v_weight: tl.tensor,
    history: tl.tensor, rows: StateRows, y: tl.tensor,  # [B, channels of q, k and v] to fill
    KEYS: tl.constexpr, VALUES: tl.constexpr, W: tl.constexpr, BLOCK: tl.constexpr,
) -> None:
    # fmt: on
    CHANNELS: tl.constexpr = 2 * KEYS + VALUES
    blocks: tl.constexpr = (KEYS + BLOCK - 1) // BLOCK
    source = tl.minimum(tl.program_id(1) // blocks, 2)
    c = (tl.program_id(1) - source * blocks) * BLOCK + tl.arange(0, BLOCK)
    history, y = history + source * KEYS, y + source * KEYS
    if source == 0:
        _convolve(qs, q_weight, history, rows, y, c, KEYS, CHANNELS, W)
    elif source == 1:
        _convolve(ks, k_weight, history, rows, y, c, KEYS, CHANNELS, W)
    else:
        _convolve(vs, v_weight, history, rows, y, c, VALUES, CHANNELS, W)


# fmt: off
@entry_point
@triton.jit
def gated_delta_step(
    qkv: tl.tensor, steps: Rows, log_rate: tl.tensor, step_bias: tl.tensor, logits: Rows,
    limit: tl.float32, floor: tl.tensor,  # which may be None
    gates: Rows, norm_weight: tl.tensor, eps: tl.float32, scale: tl.float32,
    states: tl.tensor, rows: StateRows, y: tl.tensor, H: tl.constexpr, HV: tl.constexpr,
    K: tl.constexpr, V: tl.constexpr, BLOCK_K: tl.constexpr, BLOCK_V: tl.constexpr,
    BY_CHANNEL: tl.constexpr, SIGMOID: tl.constexpr,
) -> None:
    # fmt: on
    BLOCKS: tl.constexpr = (V + BLOCK_V - 1) // BLOCK_V
    n, h = (tl.program_id(0) // HV).to(tl.int64), tl.program_id(0) % HV
    row, resumes = tl.load(rows.targets + n), tl.load(rows.sources + n) >= 0
    status, i, d = tl.load(rows.status + n), tl.arange(0, BLOCK_K), tl.arange(0, BLOCK_V)
    qkv += n * (2 * H * K + HV * V)
    q = tl.load(qkv + h // (HV // H) * K + i, i < K, 0.0).to(tl.float32)
    k = tl.load(qkv + (H + h // (HV // H)) * K + i, i < K, 0.0).to(tl.float32)
    place = h * K + tl.minimum(i, K - 1)[:, None] if BY_CHANNEL else h
    step = tl.load(steps.data + n * steps.stride + place).to(tl.float32)
    step += tl.load(step_bias + place).to(tl.float32)
    rate, logit = tl.load(log_rate + h), tl.load(logits.data + n * logits.stride + h)

    outs, squares = (), 0.0
    for block in tl.static_range(BLOCKS):
        # All loads come before any sum, so that they wait together.
        j = block * BLOCK_V + d
        at = states + (row * HV + h) * (K * V) + (i[:, None] * V + j[None, :])
        inside = (i < K)[:, None] & (j < V)[None, :]
        S = tl.load(at, only_if(resumes, inside), 0.0)
        v = tl.load(qkv + 2 * H * K + h * V + j, j < V, 0.0).to(tl.float32)
        gate = tl.load(gates.data + n * gates.stride + h * V + j, j < V, 0.0).to(tl.float32)
        weight = tl.load(norm_weight + j, j < V, 0.0).to(tl.float32)

        kept, lost = split_decay(log_decay_of(step, tl.exp(rate.to(tl.float32)), floor))
        k_norm = inverse_norm_of(tl.sum(k * k))
        held = k_norm * tl.sum((kept + lost) * k[:, None] * S, 0)
        u = limit * sigmoid(logit.to(tl.float32)) * k_norm * (v - held)
        S = S * kept + (S * lost + k[:, None] * u[None, :])
        tl.store(at, S, only_if(status == VALID, inside))
        out = scale * inverse_norm_of(tl.sum(q * q)) * tl.sum(q[:, None] * S, 0)
        out = narrow(out, y.dtype.element_ty).to(tl.float32)  # as a prefill rounds it
        outs += (out * weight * (sigmoid(gate) if SIGMOID else silu(gate)),)
        squares += tl.sum(out * out)
    for block in tl.static_range(BLOCKS):
        j, out = block * BLOCK_V + d, outs[block] * inverse_rms(squares, V, eps)
        out = narrow(masked_by_status(out, status), y.dtype.element_ty)
        tl.store(y + (n * HV + h) * V + j, out, j < V)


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
    assert gates.beta_logit is not None
    assert norm.gate is not None
    keys, values, block = q.shape[2], v.shape[2], configs.CONV_DECODE_TILE[1]
    qkv = y.new_empty(len(y), channels)
    qkv_conv_step[(len(y), 2 * cdiv(keys, block) + cdiv(values, block))](
        qs=_rows(q),
        ks=_rows(k),
        vs=_rows(v),
        q_weight=q_weight.contiguous(),
        k_weight=k_weight.contiguous(),
        v_weight=v_weight.contiguous(),
        history=history,
        rows=rows,
        y=qkv,
        KEYS=keys,
        VALUES=values,
        W=held + 1,
        BLOCK=block,
    )
    block_k = max(16, next_power_of_2(K))
    gated_delta_step[(len(y) * value_heads,)](
        qkv=qkv,
        steps=_rows(gates.step),
        log_rate=gates.log_rate.contiguous(),
        step_bias=gates.step_bias.contiguous(),
        logits=_rows(gates.beta_logit),
        limit=float(gates.beta_limit),
        floor=gates.floor,
        gates=_rows(norm.gate),
        norm_weight=norm.norm_weight.contiguous(),
        eps=norm.eps,
        scale=K**-0.5,
        states=states,
        rows=rows,
        y=y,
        H=keys // K,
        HV=value_heads,
        K=K,
        V=V,
        BLOCK_K=block_k,
        BLOCK_V=min(configs.LAYER_STEP_TILE // block_k, max(16, next_power_of_2(V))),
        BY_CHANNEL=gates.step.ndim == 4,
        SIGMOID=norm.sigmoid,
    )
