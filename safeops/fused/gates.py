"""log_decay and beta, from their projections."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import softplus

from safeops._compat import constant
from safeops._ops import define_op, no_second_derivative, save_records, saved_records
from safeops._plans import planned
from safeops.fused.choice import check_shape, on_kernels
from safeops_kernels.args import Gates, state_dtype

_GATES = (
    "Tensor step, Tensor log_rate, Tensor step_bias, Tensor? beta_logit, int beta_limit, "
    "float? floor=None"
)


def compute_gates(gates: Gates, backend: str) -> tuple[Tensor, Tensor | None]:
    """Both are in float32, or float64."""
    gates = gates._replace(floor=constant(gates.floor))
    step, log_rate, step_bias, logit, limit, floor = gates
    if on_kernels(backend, step):
        log_decay, beta = _forward(gates)
        return log_decay, None if logit is None else beta
    wide = state_dtype(step)
    step, rate = step.to(wide) + step_bias.to(wide), log_rate.to(wide).exp()
    if step.ndim == 4:
        # Its gradient is then summed in two steps. On a CPU, inductor would compile one long sum
        # again from a few hundred tokens on.
        rate = rate[:, None].expand(step.shape[2:])
    log_decay = -rate * softplus(step) if floor is None else floor * (rate * step).sigmoid()
    return log_decay, None if logit is None else limit * logit.to(wide).sigmoid()


def check_gates(gates: Gates, batch: int, length: int, heads: int, *channels: int) -> None:
    check_shape("decay projection", gates.step, batch, length, heads, *channels)
    check_shape("beta projection", gates.beta_logit, batch, length, heads)
    check_shape("decay rate", gates.log_rate, heads)
    check_shape("decay bias", gates.step_bias, heads, *channels)


def _new_gradients(d_log_decay: Tensor, d_beta: Tensor, gates: Gates) -> tuple[Tensor, ...]:
    return tuple(gates.step.new_empty(0) if x is None else x.new_empty(x.shape) for x in gates[:4])


@define_op(
    f"gates_backward(Tensor d_log_decay, Tensor d_beta, {_GATES}) "
    "-> (Tensor, Tensor, Tensor, Tensor)",
    fake=_new_gradients,
    backward=no_second_derivative("A recurrent layer"),
)
@planned
def _backward(d_log_decay: Tensor, d_beta: Tensor, gates: Gates) -> tuple[Tensor, ...]:
    from safeops_kernels.gating.launch import gates_backward

    d_step, d_log_rate, d_bias, d_logit = results = _new_gradients(d_log_decay, d_beta, gates)
    gates_backward(gates, d_log_decay, d_beta, Gates(d_step, d_log_rate, d_bias, d_logit))
    return results


def _differentiate(ctx: Any, d_log_decay: Tensor, d_beta: Tensor) -> dict[str, Tensor]:
    (gates,) = saved_records(ctx)
    found = zip(Gates._fields, gates, _backward(d_log_decay, d_beta, gates), strict=False)
    return {name: gradient for name, x, gradient in found if x is not None}


def _new_results(gates: Gates) -> tuple[Tensor, Tensor]:
    shapes = gates.step.shape, (0,) if gates.beta_logit is None else gates.step.shape[:3]
    log_decay, beta = (gates.step.new_empty(shape, dtype=torch.float32) for shape in shapes)
    return log_decay, beta


@define_op(
    f"gates({_GATES}) -> (Tensor, Tensor)",
    fake=_new_results,
    setup_context=lambda ctx, results, gates: save_records(ctx, gates),
    backward=_differentiate,
)
@planned
def _forward(gates: Gates) -> tuple[Tensor, Tensor]:
    from safeops_kernels.gating.launch import gates_forward

    check_gates(gates, *gates.step.shape)
    gates_forward(gates, results := _new_results(gates))
    return results
