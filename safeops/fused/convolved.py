"""The delta rule behind its convolutions, as one op.

The backward pass convolves again. That is one quick pass, and spares saving q, k and v twice.
Its copy of v then serves the kernels as scratch memory.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from safeops._backend import Backend, autocast_dtype
from safeops._ops import define_op, no_second_derivative, save_records, saved_records
from safeops._plans import planned
from safeops.conv import ops as conv_ops
from safeops.conv.api import check_inputs, convolve
from safeops.fused.choice import on_kernels
from safeops.linear import linear_attention
from safeops.linear import ops as linear_ops
from safeops.linear.api import check_call
from safeops_kernels.args import ConvInputs, Unconvolved
from safeops_kernels.delta.configs import GATES, wy_bytes

TOKENS = "Tensor q, Tensor k, Tensor v, Tensor q_weight, Tensor k_weight, Tensor v_weight"
_INPUTS = (
    f"{TOKENS}, Tensor log_decay, Tensor beta, SymInt key_dim, Tensor? cu_seqlens, "
    "Tensor? positions, int wy_gates"
)


class ConvBiases(NamedTuple):
    q_bias: Tensor | None
    k_bias: Tensor | None
    v_bias: Tensor | None


class Rule(NamedTuple):
    log_decay: Tensor
    beta: Tensor
    key_dim: int
    cu_seqlens: Tensor | None
    positions: Tensor | None  # if given, the convolutions restart by these alone
    wy_gates: int = GATES  # as in `linear_ops.Call`

    @property
    def keeps_systems(self) -> bool:
        """With a decay for each channel, the forward pass leaves no WY buffer."""
        return self.log_decay.ndim == 3


def rule_inputs(qkv: list[Tensor], key_dim: int, value_heads: int) -> list[Tensor]:
    """q, k and v with their channels split into heads."""
    sizes = key_dim, key_dim, qkv[2].shape[2] // value_heads
    return [x.reshape(*x.shape[:2], x.shape[2] // n, n) for x, n in zip(qkv, sizes, strict=True)]


def convolutions(
    tokens: Unconvolved,
    cu_seqlens: Tensor | None,
    positions: Tensor | None = None,
    biases: Sequence[Tensor | None] = (None, None, None),
) -> list[ConvInputs]:
    cu_seqlens = cu_seqlens if positions is None else None
    parts = zip(tokens[:3], tokens[3:], biases, strict=True)
    return [ConvInputs(x, weight, bias, True, cu_seqlens, positions) for x, weight, bias in parts]


def keeps_dtype(tokens: Unconvolved) -> bool:
    """Whether `linear_attention` would take q, k and v as they are."""
    q, k, v = tokens[:3]
    return q.dtype == k.dtype == v.dtype == (autocast_dtype(v.device) or v.dtype)


def convolved_delta_rule(
    tokens: Unconvolved,
    log_decay: Tensor,
    beta: Tensor,
    key_dim: int,
    *,
    cu_seqlens: Tensor | None,
    positions: Tensor | None = None,
    backend: Backend,
) -> Tensor:
    """`linear_attention` with `qk_l2norm`, of q, k and v after `causal_conv1d` with SiLU."""
    rule, (q, k, v) = Rule(log_decay, beta, key_dim, cu_seqlens, positions), tokens[:3]
    convs = convolutions(tokens, cu_seqlens, positions)
    if (
        torch.is_grad_enabled()
        and any(x.requires_grad for x in (*tokens, log_decay, beta))
        and keeps_dtype(tokens)
        and on_kernels(backend, v, key_dim, v.shape[2] // beta.shape[2])
    ):
        for inputs in convs:
            check_inputs(inputs)
        check_call(_call([x.detach() for x in (q, k, v)], rule))
        return _forward(tokens, rule)[0]
    qkv = [convolve(inputs, backend) for inputs in convs]
    options: dict[str, Any] = {"cu_seqlens": cu_seqlens, "qk_l2norm": True, "backend": backend}
    qkv = rule_inputs(qkv, key_dim, beta.shape[2])
    return linear_attention(*qkv, log_decay=log_decay, beta=beta, **options)[0]


def _convolved_call(tokens: Unconvolved, rule: Rule) -> linear_ops.Call:
    convs = convolutions(tokens, rule.cu_seqlens, rule.positions)
    return _call([conv_ops.forward(inputs, "triton") for inputs in convs], rule)


def _call(qkv: list[Tensor], rule: Rule) -> linear_ops.Call:
    q, k, v = rule_inputs(qkv, rule.key_dim, rule.beta.shape[2])
    gates: dict[str, Any] = {"log_decay": rule.log_decay, "beta": rule.beta}
    return linear_ops.Call(
        q, k, v, **gates, cu_seqlens=rule.cu_seqlens, qk_l2norm=True, backend="triton"
    )


@planned
def _rule_gradients(
    d_out: Tensor, call: linear_ops.Call, saved: linear_ops.Saved
) -> tuple[Tensor, ...]:
    return linear_ops.find_gradients(d_out, None, call, saved, True, owns_v=True)


def _new_gradients(d_out: Tensor, tokens: Unconvolved, rule: Rule, _: Tensor) -> tuple[Tensor, ...]:
    return tuple(x.new_empty(x.shape) for x in (*tokens, *rule[:2]))


@define_op(
    f"convolved_delta_rule_backward(Tensor d_out, {_INPUTS}, Tensor systems) "
    f"-> ({', '.join(['Tensor'] * 8)})",
    fake=_new_gradients,
    backward=no_second_derivative("A recurrent layer"),
)
def _backward(
    d_out: Tensor, tokens: Unconvolved, rule: Rule, systems: Tensor
) -> tuple[Tensor, ...]:
    """The gradients of the tokens' fields, and of log_decay and beta."""
    saved = linear_ops.Saved(systems=systems if rule.keeps_systems else None)
    *d_qkv, _, d_log_decay, d_beta = _rule_gradients(d_out, _convolved_call(tokens, rule), saved)
    found = [
        conv_ops.backward(d_qkv.pop(0).flatten(2), inputs, "triton")
        for inputs in convolutions(tokens, rule.cu_seqlens, rule.positions)
    ]
    return *(x[0] for x in found), *(x[1] for x in found), d_log_decay, d_beta


def _save(ctx: Any, results: tuple[Tensor, Tensor], tokens: Unconvolved, rule: Rule) -> None:
    save_records(ctx, tokens, rule, linear_ops.Saved(systems=results[1]))
    ctx.set_materialize_grads(False)


def _differentiate(ctx: Any, d_out: Tensor | None, _: None) -> dict[str, Tensor]:
    if d_out is None:
        return {}
    tokens, rule, saved = saved_records(ctx)
    gradients = _backward(d_out, tokens, rule, saved.systems)
    return dict(zip((*Unconvolved._fields, "log_decay", "beta"), gradients, strict=True))


def _new_results(tokens: Unconvolved, rule: Rule) -> tuple[Tensor, Tensor]:
    out = tokens.v.new_empty(*rule.beta.shape, tokens.v.shape[2] // rule.beta.shape[2])
    packed = 0 if rule.cu_seqlens is None else rule.cu_seqlens.shape[0] - 1
    return out, out.new_empty(wy_bytes(out, packed) if rule.keeps_systems else 0, dtype=torch.uint8)


@define_op(
    f"convolved_delta_rule({_INPUTS}) -> (Tensor, Tensor)",
    fake=_new_results,
    setup_context=_save,
    backward=_differentiate,
)
@planned
def _forward(tokens: Unconvolved, rule: Rule) -> tuple[Tensor, Tensor]:
    """out, and the WY buffer."""
    out, _, _, systems = linear_ops.forward(_convolved_call(tokens, rule), rule.keeps_systems)
    return out, systems
