"""Makes a backward pass through a cache raise when it runs.

An op that mutates can't have an autograd formula, and a formula that simply raised would raise
while torch.compile traces it. So a second op ties the result to its inputs, and its formula calls
a third, which traces like any gradient and raises only if it runs.
"""

from typing import Any

import torch
from torch import Tensor

from safeops._ops import define_op


@define_op(
    "refuse_backward(Tensor d_out, SymInt[] shape, ScalarType dtype) -> Tensor",
    fake=lambda d_out, shape, dtype: d_out.new_empty(shape, dtype=dtype),
)
def _refuse_backward(d_out: Tensor, shape: list[int], dtype: torch.dtype) -> Tensor:
    raise RuntimeError(
        "A cache is for inference: it keeps no autograd history, so there is no backward through "
        "it. Train on whole sequences: call a layer without a cache, or use "
        "scaled_dot_product_attention or linear_attention."
    )


def _save(ctx: Any, result: Tensor, out: Tensor, source: Tensor) -> None:
    ctx.shape, ctx.dtype = list(source.shape), source.dtype


def _differentiate(ctx: Any, d_out: Tensor) -> dict[str, Tensor]:
    return {"out": d_out, "source": _refuse_backward(d_out.detach(), ctx.shape, ctx.dtype)}


@define_op(
    "inference_only(Tensor out, Tensor source) -> Tensor",
    fake=lambda out, source: out.clone(),
    setup_context=_save,
    backward=_differentiate,
)
def _inference_only(out: Tensor, source: Tensor) -> Tensor:
    return out.clone()


def detached(x: Tensor) -> Tensor:
    """x as the caches' ops take it. An exported program may get inputs with gradients later."""
    return x.detach() if x.requires_grad or torch.compiler.is_compiling() else x


def refuse_gradients(out: Tensor, *sources: Tensor | None) -> Tensor:
    """`out`, such that a backward pass towards any of `sources` raises."""
    if not torch.is_grad_enabled():
        return out
    for source in sources:
        if source is not None and source.requires_grad:
            out = _inference_only(out, source)
    return out
