"""The public function: checks and defaults."""

from typing import Literal

from torch import Tensor

from safeops._backend import Backend, check_backend
from safeops._checks import (
    FLOAT_DTYPES,
    check_choice,
    check_device,
    check_local,
    check_tensor,
    refuse_forward_mode,
)
from safeops._plans import planned
from safeops._varlen import check_cu_seqlens
from safeops.conv import ops
from safeops_kernels.args import ConvInputs
from safeops_kernels.limits import MAX_CONV_SIZE


def causal_conv1d(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    activation: Literal["silu"] | None = None,
    cu_seqlens: Tensor | None = None,
    backend: Backend = "auto",
) -> Tensor:
    """Each channel's short causal convolution, with zeros before a sequence's first token.

    Args:
        x: `[batch, time, channels]`, with any strides. The result has its shape and dtype.
        weight: `[channels, conv_size]`, whose last column multiplies the token itself.
        bias: `[channels]`, added before the activation.
        cu_seqlens: `[sequences + 1]`, the offsets of sequences packed into a batch of 1.
        backend: "auto" picks Triton on CUDA within the kernels' limits, and PyTorch otherwise.

    >>> import torch
    >>> x, weight = torch.tensor([[[1.0], [2.0], [3.0]]]), torch.tensor([[10.0, 1.0]])
    >>> causal_conv1d(x, weight).flatten().tolist()
    [1.0, 12.0, 23.0]
    """
    check_choice("activation", activation, (None, "silu"))
    return convolve(ConvInputs(x, weight, bias, activation == "silu", cu_seqlens), backend)


@planned
def convolve(inputs: ConvInputs, backend: Backend) -> Tensor:
    """`causal_conv1d`, for callers that hold its arguments as a record."""
    check_backend(backend)
    refuse_forward_mode("causal_conv1d")
    check_inputs(inputs)
    return ops.forward(inputs, backend)


def check_inputs(inputs: ConvInputs) -> None:
    x, weight, bias = inputs.x, inputs.weight, inputs.bias
    _check_float("x", x, x)
    _check_float("weight", weight, x)
    if x.ndim != 3:
        raise ValueError(f"x must be [batch, time, channels], got {list(x.shape)}.")
    if weight.ndim != 2 or weight.shape[0] != x.shape[2]:
        cure = "For a Conv1d's weight pass weight.squeeze(1)."
        if weight.ndim == 2:
            cure = "For x as [batch, channels, time] pass x.transpose(1, 2)."
        raise ValueError(
            f"weight must be [channels={x.shape[2]}, conv_size], got {list(weight.shape)}. {cure}"
        )
    if not 1 <= weight.shape[1] <= MAX_CONV_SIZE:
        raise ValueError(
            f"conv_size must be from 1 to {MAX_CONV_SIZE}, got a weight of {list(weight.shape)}. "
            "For a long convolution use torch.nn.functional.conv1d."
        )
    if bias is not None:
        _check_float("bias", bias, x)
        if bias.shape != (x.shape[2],):
            raise ValueError(f"bias must be [channels={x.shape[2]}], got {list(bias.shape)}.")
    if inputs.cu_seqlens is not None:
        check_cu_seqlens(inputs.cu_seqlens, x.shape[0], "x", x.device)


def _check_float(name: str, tensor: Tensor, x: Tensor) -> None:
    check_tensor(name, tensor, FLOAT_DTYPES)
    check_local(name, tensor)
    check_device(name, tensor, "x", x.device)
