"""The linear layers of a decode step that read one input, as one launch.

Unlike a concatenation of their weights, it needs no copy of them, so it sees each optimizer step.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from safeops._backend import autocast_dtype
from safeops._compat import is_plain
from safeops._ops import define_op
from safeops.fused.choice import on_kernels

MOST_ROWS = 64  # With more, arithmetic starts to count, and cuBLAS is faster.


def _new_results(x: Tensor, weights: list[Tensor]) -> list[Tensor]:
    return [x.new_empty(x.shape[0], weight.shape[0]) for weight in weights]


@define_op("project(Tensor x, Tensor[] weights) -> Tensor[]", fake=_new_results)
def project(x: Tensor, weights: list[Tensor]) -> list[Tensor]:
    """`x @ weight.T` for each."""
    ys = _new_results(x, weights)
    if not 0 < len(x) <= MOST_ROWS:
        for weight, y in zip(weights, ys, strict=True):
            torch.mm(x, weight.T, out=y)
    else:
        from safeops_kernels.projection import launch

        launch.project(x.contiguous(), tuple(weights), tuple(ys))
    return ys


def kernels_take(weight: Tensor) -> bool:
    return (
        weight.dtype in (torch.float16, torch.bfloat16)
        and weight.is_contiguous()
        and weight.numel() > 0
    )


def is_plain_linear(layer: Any) -> bool:
    """Whether it is a `Linear` with no bias: not quantized, wrapped or hooked."""
    return is_plain(layer, nn.Linear) and layer.bias is None and type(layer.weight) is nn.Parameter


def _suits(layer: Any, x: Tensor) -> bool:
    if not (is_plain_linear(layer) and kernels_take(weight := layer.weight)):
        return False
    return (weight.dtype, weight.device, weight.shape[1]) == (x.dtype, x.device, x.shape[2])


def project_token(x: Tensor, layers: Sequence[Any], backend: str) -> list[Tensor]:
    """Each layer's result, for an x of `[batch, 1, dim]`."""
    if (
        not torch.is_grad_enabled()
        and on_kernels(backend, x)
        and autocast_dtype(x.device) in (None, x.dtype)
        and all(_suits(layer, x) for layer in layers)
    ):
        return [y[:, None] for y in project(x[:, 0], [layer.weight for layer in layers])]
    return [layer(x) for layer in layers]
