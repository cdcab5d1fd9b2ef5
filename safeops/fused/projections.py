"""The linear layers that read one input: one launch in a decode step, one gradient in training.

Unlike a concatenation of their weights, this needs no copy of them, so it sees each optimizer step.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from safeops._backend import as_autocast, autocast_dtype, without_autocast
from safeops._compat import is_plain
from safeops._compat.dispatch import in_func_transform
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


class _Projections(torch.autograd.Function):
    """Each product adds its part to x's gradient. Autograd would take a pass over it for each."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, *weights: Tensor) -> tuple[Tensor, ...]:
        ctx.save_for_backward(x if any(ctx.needs_input_grad[1:]) else None, *weights)
        return tuple(nn.functional.linear(x, weight) for weight in weights)

    @staticmethod
    def backward(ctx: Any, *d_ys: Tensor) -> tuple[Tensor | None, ...]:
        x, *weights = ctx.saved_tensors
        rows = [d_y.flatten(0, 1) for d_y in d_ys]
        with without_autocast(rows[0].device):
            d_x = rows[0] @ weights[0]
            for d_y, weight in zip(rows[1:], weights[1:], strict=True):
                d_x.addmm_(d_y, weight)
            pairs = zip(rows, ctx.needs_input_grad[1:], strict=True)
            d_weights = [d_y.T @ x.flatten(0, 1) if needed else None for d_y, needed in pairs]
        return d_x.view(*d_ys[0].shape[:2], -1), *d_weights


def project_sequences(x: Tensor, layers: Sequence[Any], backend: str) -> list[Tensor]:
    """Each layer's result, for an x of `[batch, time, dim]`. Compiled, inductor fuses the sum."""
    if (
        not torch.compiler.is_compiling()
        and torch.is_grad_enabled()
        and x.requires_grad
        and on_kernels(backend, x)
        and not in_func_transform()
        and all(map(is_plain_linear, layers))
    ):
        tensors = [x, *(layer.weight for layer in layers)]
        if dtype := autocast_dtype(x.device):
            tensors = [as_autocast(each, dtype) for each in tensors]
        return list(_Projections.apply(*tensors))  # type: ignore[no-untyped-call]
    return [layer(x) for layer in layers]
