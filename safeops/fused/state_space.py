"""Mamba-2's mixer before its norm: the state-space dual (SSD), which is linear attention.

    y = linear_attention(q=C, k=B, v=dt · x, log_decay, scale=1) + skip · x

As with the delta rule, the op's backward pass convolves again, and so saves neither x nor v.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import silu, softplus

from safeops._backend import Backend
from safeops._compat import constant
from safeops._ops import define_op, no_second_derivative, save_records, saved_records
from safeops._plans import planned
from safeops.cache import CacheIndex, StateCache
from safeops.cache.index import find_padding
from safeops.conv import ops as conv_ops
from safeops.conv.api import check_inputs, convolve
from safeops.fused.choice import check_shape, on_kernels
from safeops.fused.convolved import TOKENS, ConvBiases, convolutions, keeps_dtype, rule_inputs
from safeops.fused.gates import check_gates
from safeops.linear import linear_attention
from safeops.linear import ops as linear_ops
from safeops.linear.api import check_call
from safeops_kernels.args import ConvInputs, Gates, Unconvolved, state_dtype

_INPUTS = (
    f"{TOKENS}, Tensor? q_bias, Tensor? k_bias, Tensor? v_bias, Tensor dt, Tensor log_decay, "
    "Tensor skip, SymInt state_dim, Tensor? cu_seqlens, Tensor? positions"
)


class SSM(NamedTuple):
    dt: Tensor  # [batch, time, heads], like log_decay
    log_decay: Tensor
    skip: Tensor  # [heads]: the paper's D
    state_dim: int  # of B and C in each group


class Packing(NamedTuple):
    cu_seqlens: Tensor | None
    positions: Tensor | None  # if given, the convolutions restart by these alone


def discretize(gates: Gates, limits: tuple[float, float] = (0, math.inf)) -> tuple[Tensor, Tensor]:
    """dt, which is the gates' softplus within the limits, and log_decay. In float32, or float64."""
    check_gates(gates, *gates.step.shape[:3])
    wide, (least, most) = state_dtype(gates.step), limits
    dt = softplus(gates.step.to(wide) + gates.step_bias.to(wide))
    if least > 0 or most < math.inf:
        dt = dt.clamp(constant(least), constant(most))
    return dt, -gates.log_rate.to(wide).exp() * dt


def ssd(attend: Callable[..., Tensor], C: Tensor, B: Tensor, x: Tensor, ssm: SSM) -> Tensor:
    """`[batch, time, heads, head_dim]`, from convolved tokens of `[batch, time, channels]`.

    `attend` takes `linear_attention`'s arguments, and returns its `out`.
    """
    q, k, x = rule_inputs([C, B, x], ssm.state_dim, ssm.dt.shape[2])
    _check(x, ssm)
    out = attend(q, k, (ssm.dt[..., None] * x).to(x.dtype), log_decay=ssm.log_decay, scale=1.0)
    skip = ssm.skip.to(state_dtype(x))[:, None].expand(x.shape[2:])  # as in `compute_gates`
    return (out + skip * x).to(out.dtype)


def ssd_on_cache(
    cache: StateCache,
    index: CacheIndex | Tensor,
    xbc: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    ssm: SSM,
) -> Tensor:
    """`ssd` of x, B and C joined and not yet convolved. Padding gives zeros."""
    mixed = cache.convolve(xbc, weight, index)
    if bias is not None:
        check_shape("convolution bias", bias, xbc.shape[2])
        mixed = (mixed + bias).to(mixed.dtype).masked_fill(find_padding(index)[..., None], 0)
    width = cache.states.shape[1] * cache.states.shape[3]
    x, bc = silu(mixed).split([width, xbc.shape[2] - width], 2)
    B, C = bc.chunk(2, 2)
    return ssd(lambda *qkv, **options: cache(*qkv, index, **options), C, B, x, ssm)


def convolved_ssd(
    tokens: Unconvolved,
    biases: ConvBiases,
    ssm: SSM,
    *,
    cu_seqlens: Tensor | None,
    positions: Tensor | None = None,
    backend: Backend,
) -> Tensor:
    """`ssd` of C, B and x, as the tokens' q, k and v, after `causal_conv1d` with SiLU."""
    packing, head_dim = Packing(cu_seqlens, positions), tokens.v.shape[2] // ssm.dt.shape[2]
    convs = convolutions(tokens, *packing, biases)
    if not (keeps_dtype(tokens) and on_kernels(backend, tokens.v, ssm.state_dim, head_dim)):
        attend = partial(linear_attention, cu_seqlens=cu_seqlens, backend=backend)
        C, B, x = (convolve(inputs, backend) for inputs in convs)
        return ssd(lambda *qkv, **options: attend(*qkv, **options)[0], C, B, x, ssm)
    for inputs in convs:
        check_inputs(inputs)
    qkv = rule_inputs([x.detach() for x in tokens[:3]], ssm.state_dim, ssm.dt.shape[2])
    _check(qkv[2], ssm)
    check_call(_call(qkv, ssm, cu_seqlens))
    return _forward(tokens, biases, ssm, packing)


def _check(x: Tensor, ssm: SSM) -> None:
    check_shape("step projection", ssm.dt, *x.shape[:3])
    check_shape("skip", ssm.skip, x.shape[2])


def _call(qkv: list[Tensor], ssm: SSM, cu_seqlens: Tensor | None) -> linear_ops.Call:
    q, k, v = qkv
    return linear_ops.Call(
        q, k, v, log_decay=ssm.log_decay, cu_seqlens=cu_seqlens, scale=1.0, backend="triton"
    )


def _convolved_call(
    convs: list[ConvInputs], ssm: SSM, cu_seqlens: Tensor | None
) -> tuple[linear_ops.Call, Tensor]:
    """And x."""
    from safeops_kernels.gating.launch import ssd_values

    mixed = [conv_ops.forward(inputs, "triton") for inputs in convs]
    q, k, x = rule_inputs(mixed, ssm.state_dim, ssm.dt.shape[2])
    ssd_values(x, ssm.dt, v := torch.empty_like(x))
    return _call([q, k, v], ssm, cu_seqlens), x


@planned
def _ssd_gradients(
    d_y: Tensor, call: linear_ops.Call, x: Tensor, dt: Tensor, skip: Tensor
) -> tuple[Tensor, ...]:
    """Of C, B, x, dt, log_decay and the skip."""
    from safeops_kernels.gating.launch import ssd_backward

    found = linear_ops.find_gradients(d_y, None, call, linear_ops.Saved(), True)
    d_dt, d_skip = dt.new_empty(dt.shape), skip.new_empty(skip.shape)
    ssd_backward(x, dt, skip, d_y, found[2], d_dt, d_skip)
    return *found[:3], d_dt, found[4], d_skip


def _new_gradients(
    d_y: Tensor, tokens: Unconvolved, biases: ConvBiases, ssm: SSM, packing: Packing
) -> tuple[Tensor, ...]:
    d_biases = [
        weight.new_empty(0) if bias is None else bias.new_empty(bias.shape)
        for weight, bias in zip(tokens[3:], biases, strict=True)
    ]
    d_tokens, d_ssm = ([x.new_empty(x.shape) for x in part] for part in (tokens, ssm[:3]))
    return *d_tokens, *d_biases, *d_ssm


@define_op(
    f"convolved_ssd_backward(Tensor d_y, {_INPUTS}) -> ({', '.join(['Tensor'] * 12)})",
    fake=_new_gradients,
    backward=no_second_derivative("A recurrent layer"),
)
def _backward(
    d_y: Tensor, tokens: Unconvolved, biases: ConvBiases, ssm: SSM, packing: Packing
) -> tuple[Tensor, ...]:
    """The gradients of the first three records' tensors."""
    convs = convolutions(tokens, *packing, biases)
    *d_mixed, d_dt, d_log_decay, d_skip = _ssd_gradients(
        d_y, *_convolved_call(convs, ssm, packing.cu_seqlens), ssm.dt, ssm.skip
    )
    found = [conv_ops.backward(d_mixed.pop(0).flatten(2), inputs, "triton") for inputs in convs]
    return *(x[part] for part in range(3) for x in found), d_dt, d_log_decay, d_skip


def _differentiate(ctx: Any, d_y: Tensor) -> dict[str, Tensor]:
    tokens, biases, ssm, packing = saved_records(ctx)
    names = *tokens._fields, *biases._fields, *ssm._fields
    gradients = _backward(d_y, tokens, biases, ssm, packing)
    found = zip(names, (*tokens, *biases, *ssm), gradients, strict=False)
    return {name: gradient for name, x, gradient in found if x is not None}


def _new_result(tokens: Unconvolved, biases: ConvBiases, ssm: SSM, packing: Packing) -> Tensor:
    return tokens.v.new_empty(*ssm.dt.shape, tokens.v.shape[2] // ssm.dt.shape[2])


@define_op(
    f"convolved_ssd({_INPUTS}) -> Tensor",
    fake=_new_result,
    setup_context=lambda ctx, y, *records: save_records(ctx, *records),
    backward=_differentiate,
)
@planned
def _forward(tokens: Unconvolved, biases: ConvBiases, ssm: SSM, packing: Packing) -> Tensor:
    from safeops_kernels.gating.launch import ssd_add_skip

    call, x = _convolved_call(convolutions(tokens, *packing, biases), ssm, packing.cu_seqlens)
    y = linear_ops.forward(call, False)[0]
    ssd_add_skip(x, ssm.skip, y)
    return y
