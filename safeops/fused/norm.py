"""Each head's RMS norm, with its output gate."""

from typing import Any

from torch import Tensor
from torch.nn.functional import silu

from safeops._compat import constant
from safeops._ops import define_op, no_second_derivative
from safeops._plans import planned
from safeops.fused.choice import check_shape, on_kernels
from safeops_kernels.args import GatedNorm, state_dtype

_NORM = (
    "Tensor x, Tensor norm_weight, float eps, Tensor? gate, bool sigmoid=False, "
    "bool gate_first=False"
)
MAX_NORM_SIZE = 2**14  # One program holds a whole row.


def can_normalize(x: Tensor, backend: str) -> bool:
    return on_kernels(backend, x) and x.shape[3] <= MAX_NORM_SIZE


def gated_rms_norm(x: Tensor, norm: GatedNorm, backend: str) -> Tensor:
    """Of `[batch, time, heads, dim]`, computed in float32 whatever the dtypes."""
    if can_normalize(x, backend):
        return _forward(x, norm._replace(eps=constant(norm.eps)))
    y = x.to(state_dtype(x))
    y = _gated(y, norm) if norm.gate_first else y
    y = y * (y.square().mean(-1, keepdim=True) + norm.eps).rsqrt() * norm.norm_weight
    return (y if norm.gate_first else _gated(y, norm)).to(x.dtype)


def _gated(y: Tensor, norm: GatedNorm) -> Tensor:
    if norm.gate is None:
        return y
    gate = norm.gate.to(y.dtype)
    return y * (gate.sigmoid() if norm.sigmoid else silu(gate))


def _new_gradients(d_y: Tensor, x: Tensor, norm: GatedNorm) -> tuple[Tensor, Tensor, Tensor]:
    weight, gate = norm.norm_weight, norm.gate
    d_gate = x.new_empty(0) if gate is None else gate.new_empty(gate.shape)
    return x.new_empty(x.shape), weight.new_empty(weight.shape), d_gate


@define_op(
    f"gated_rms_norm_backward(Tensor d_y, {_NORM}) -> (Tensor, Tensor, Tensor)",
    fake=_new_gradients,
    backward=no_second_derivative("A recurrent layer"),
)
@planned
def _backward(d_y: Tensor, x: Tensor, norm: GatedNorm) -> tuple[Tensor, Tensor, Tensor]:
    from safeops_kernels.gating.launch import norm_backward

    d_x, d_weight, d_gate = _new_gradients(d_y, x, norm)
    d_norm = GatedNorm(d_weight, norm.eps, None if norm.gate is None else d_gate)
    norm_backward(x, norm, d_y, d_x, d_norm)
    return d_x, d_weight, d_gate


def _save(ctx: Any, y: Tensor, x: Tensor, norm: GatedNorm) -> None:
    ctx.save_for_backward(x, norm.norm_weight, norm.gate)
    ctx.options = {"eps": norm.eps, "sigmoid": norm.sigmoid, "gate_first": norm.gate_first}


def _differentiate(ctx: Any, d_y: Tensor) -> dict[str, Tensor | None]:
    x, weight, gate = ctx.saved_tensors
    d_x, d_weight, d_gate = _backward(d_y, x, GatedNorm(weight, gate=gate, **ctx.options))
    return {"x": d_x, "norm_weight": d_weight, "gate": None if gate is None else d_gate}


@define_op(
    f"gated_rms_norm({_NORM}) -> Tensor",
    fake=lambda x, norm: x.new_empty(x.shape),
    setup_context=_save,
    backward=_differentiate,
)
@planned
def _forward(x: Tensor, norm: GatedNorm) -> Tensor:
    from safeops_kernels.gating.launch import norm_forward

    sizes = x.shape[3:] if norm.norm_weight.ndim == 1 else x.shape[2:]
    check_shape("norm weight", norm.norm_weight, *sizes)
    check_shape("output gate", norm.gate, *x.shape)
    norm_forward(x, norm, y := x.new_empty(x.shape))
    return y
