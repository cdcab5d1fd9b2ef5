"""Makes a backward pass through a cache raise when it runs.

An op that mutates can't have an autograd formula, and a formula that simply raised would raise
while torch.compile traces it. So a second op ties the result to its inputs, and its formula calls
a third, which traces like any gradient and raises only if it runs.
"""

from typing import Any

import torch
from torch import Tensor


@torch.library.custom_op("safeops::inference_only", mutates_args=())
def _inference_only(out: Tensor, source: Tensor) -> Tensor:
    return out.clone()


@_inference_only.register_fake
def _(out: Tensor, source: Tensor) -> Tensor:
    return out.clone()


@torch.library.custom_op("safeops::refuse_backward", mutates_args=())
def _refuse_backward(d_out: Tensor, shape: list[int], dtype: torch.dtype) -> Tensor:
    raise RuntimeError(
        "A cache is for inference: it keeps no autograd history, so there is no backward through "
        "it. Train on whole sequences: call a layer without a cache, or use "
        "scaled_dot_product_attention or linear_attention."
    )


@_refuse_backward.register_fake
def _(d_out: Tensor, shape: list[int], dtype: torch.dtype) -> Tensor:
    return d_out.new_empty(shape, dtype=dtype)


def _save(ctx: Any, inputs: tuple[Tensor, Tensor], output: Tensor) -> None:
    ctx.source = list(inputs[1].shape), inputs[1].dtype


def _differentiate(ctx: Any, d_out: Tensor) -> tuple[Tensor, Tensor]:
    return d_out, _refuse_backward(d_out, *ctx.source)


_inference_only.register_autograd(_differentiate, setup_context=_save)


def refuse_gradients(out: Tensor, *sources: Tensor | None) -> Tensor:
    """`out`, such that a backward pass towards any of `sources` raises."""
    if not torch.is_grad_enabled():
        return out
    for source in sources:
        if source is not None and source.requires_grad:
            out = _inference_only(out, source)
    return out
