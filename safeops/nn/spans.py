"""Packed or windowed attention as SDPA on one span of tokens at a time, inside an op.

Tensors are `[batch, heads, time, dim]`. The backward recomputes each span, so memory is linear.
"""

from collections.abc import Iterator
from itertools import pairwise
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from safeops._backend import without_autocast
from safeops._checks import check_offsets
from safeops._compat import define_op

QUERIES = 256  # in a span that needs a mask


def _spans(length: int, cu_seqlens: Tensor | None, window: int | None) -> Iterator[list[slice]]:
    """The tokens of each span's q, k and v."""
    if cu_seqlens is not None:
        check_offsets(cu_seqlens, length)
    for begin, end in pairwise([0, length] if cu_seqlens is None else cu_seqlens.tolist()):
        reach = min(window or length, end - begin)
        starts = [begin, *range(begin + reach, end, QUERIES), end] if reach else []
        for start, stop in pairwise(starts):
            yield [slice(start, stop), *[slice(max(begin, start - reach + 1), stop)] * 2]


def _attend_span(q: Tensor, k: Tensor, v: Tensor, window: int | None) -> Tensor:
    mask, earlier = None, k.shape[2] - q.shape[2]
    if window is not None and (earlier or q.shape[2] > window):
        mask = q.new_ones(q.shape[2], k.shape[2], dtype=torch.bool).triu_().tril_(earlier)
    with without_autocast(q.device):
        return scaled_dot_product_attention(q, k, v, mask, is_causal=mask is None, enable_gqa=True)


def _forward(
    q: Tensor, k: Tensor, v: Tensor, cu_seqlens: Tensor | None, window: int | None
) -> Tensor:
    out = q.new_zeros(q.shape)
    for span in _spans(q.shape[2], cu_seqlens, window):
        q_part, k_part, v_part = (x[:, :, part] for x, part in zip((q, k, v), span, strict=True))
        out[:, :, span[0]] = _attend_span(q_part, k_part, v_part, window)
    return out


def _backward(
    d_out: Tensor, q: Tensor, k: Tensor, v: Tensor, cu_seqlens: Tensor | None, window: int | None
) -> tuple[Tensor, Tensor, Tensor]:
    wide = torch.promote_types(q.dtype, torch.float32)  # a key's gradient is summed over spans
    totals = [x.new_zeros(x.shape, dtype=wide) for x in (q, k, v)]
    for span in _spans(q.shape[2], cu_seqlens, window):
        parts = [x.detach()[:, :, part] for x, part in zip((q, k, v), span, strict=True)]
        with torch.inference_mode(False):  # turns autograd back on, which is off inside an op
            q_part, k_part, v_part = leaves = [x.requires_grad_() for x in parts]
            out = _attend_span(q_part, k_part, v_part, window)
            found = torch.autograd.grad(out, leaves, d_out.detach()[:, :, span[0]])
        for total, part, gradient in zip(totals, span, found, strict=True):
            total[:, :, part] += gradient
    dq, dk, dv = (total.to(q.dtype) for total in totals)
    return dq, dk, dv


def _save(ctx: Any, inputs: list[Any], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:4])
    ctx.window = inputs[4]


def _differentiate(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
    return *_gradients(d_out, *ctx.saved_tensors, ctx.window), None, None


def _refuse(*_: object) -> NoReturn:
    raise NotImplementedError("Packed or windowed attention has no second derivative.")


attend = define_op(
    "span_attention", _forward, lambda q, *_: q.new_empty(q.shape), _save, _differentiate
)
_gradients = define_op(
    "span_attention_backward",
    _backward,
    lambda _, *given: tuple(x.new_empty(x.shape) for x in given[:3]),
    lambda *_: None,
    _refuse,
)
