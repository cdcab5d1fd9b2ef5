"""The registered ops: they allocate the results, and have a back end fill them."""

from functools import cache
from typing import Any, Protocol

from torch import Tensor

from safeops._backend import use_triton
from safeops._ops import define_op, no_second_derivative, save_records, saved_records
from safeops._plans import planned
from safeops._varlen import check_offsets
from safeops.conv import torch_conv
from safeops_kernels.args import ConvGradients, ConvInputs
from safeops_kernels.limits import attention_obstacle

_INPUTS = (
    "Tensor x, Tensor weight, Tensor? bias, bool silu, Tensor? cu_seqlens, Tensor? positions, "
    "str backend"
)


class ConvBackend(Protocol):
    """Each function fills in its last argument. Some sequence has a token."""

    def forward(self, inputs: ConvInputs, y: Tensor) -> None: ...

    def backward(self, inputs: ConvInputs, d_y: Tensor, gradients: ConvGradients) -> None: ...


@cache
def _triton() -> ConvBackend:
    from safeops_kernels.conv import launch

    return launch


def _select_backend(inputs: ConvInputs, backend: str) -> ConvBackend | None:
    """None if no sequence has a token."""
    x, cu_seqlens = inputs.x, inputs.cu_seqlens
    if cu_seqlens is not None and cu_seqlens.is_cpu:
        check_offsets(cu_seqlens, x.shape[1])
    on_triton = use_triton(backend, x.device, attention_obstacle(x.dtype, x.shape[1], 1))
    if x.numel() == 0 or (cu_seqlens is not None and cu_seqlens.shape[0] == 1):
        return None
    return _triton() if on_triton else torch_conv


def _new_gradients(d_y: Tensor, inputs: ConvInputs, backend: str) -> tuple[Tensor, Tensor, Tensor]:
    x, weight, bias = inputs.x, inputs.weight, inputs.bias
    d_bias = weight.new_empty(0) if bias is None else bias.new_empty(bias.shape)
    return x.new_empty(x.shape), weight.new_empty(weight.shape), d_bias


@define_op(
    f"causal_conv1d_backward(Tensor d_y, {_INPUTS}) -> (Tensor, Tensor, Tensor)",
    fake=_new_gradients,
    backward=no_second_derivative("causal_conv1d"),
)
@planned
def backward(d_y: Tensor, inputs: ConvInputs, backend: str) -> tuple[Tensor, Tensor, Tensor]:
    """The gradients of x, the weight and the bias."""
    chosen = _select_backend(inputs, backend)
    d_x, d_weight, d_bias = _new_gradients(d_y, inputs, backend)
    if chosen is None:
        return d_x.zero_(), d_weight.zero_(), d_bias.zero_()
    gradients = ConvGradients(d_x, d_weight, None if inputs.bias is None else d_bias)
    chosen.backward(inputs, d_y, gradients)
    return d_x, d_weight, d_bias


def _save(ctx: Any, y: Tensor, inputs: ConvInputs, backend: str) -> None:
    save_records(ctx, inputs)
    ctx.backend = backend


def _differentiate(ctx: Any, d_y: Tensor) -> dict[str, Tensor | None]:
    (inputs,) = saved_records(ctx)
    d_x, d_weight, d_bias = backward(d_y, inputs, ctx.backend)
    return {"x": d_x, "weight": d_weight, "bias": None if inputs.bias is None else d_bias}


@define_op(
    f"causal_conv1d({_INPUTS}) -> Tensor",
    fake=lambda inputs, backend: inputs.x.new_empty(inputs.x.shape),
    setup_context=_save,
    backward=_differentiate,
)
@planned
def forward(inputs: ConvInputs, backend: str) -> Tensor:
    chosen, y = _select_backend(inputs, backend), inputs.x.new_empty(inputs.x.shape)
    if chosen is None:
        return y.zero_()
    chosen.forward(inputs, y)
    return y
