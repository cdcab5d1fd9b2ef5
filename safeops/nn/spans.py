"""Packed or windowed attention as SDPA on one span of tokens at a time, inside an op.

Tensors are `[batch, heads, time, dim]`. The backward recomputes each span, so memory is linear.
"""

from collections.abc import Iterator
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from safeops._backend import without_autocast
from safeops._ops import define_op, no_second_derivative, save_records, saved_records
from safeops._varlen import check_offsets

QUERIES = 256  # in a span that needs a mask


class Inputs(NamedTuple):
    q: Tensor
    k: Tensor
    v: Tensor
    cu_seqlens: Tensor | None
    window: int | None


def _spans(
    length: int, cu_seqlens: Tensor | None, window: int | None
) -> Iterator[tuple[slice, slice]]:
    """The tokens of each span's queries, and of the keys and values that they see."""
    if cu_seqlens is not None:
        check_offsets(cu_seqlens, length)
    for begin, end in pairwise([0, length] if cu_seqlens is None else cu_seqlens.tolist()):
        reach = min(window or length, end - begin)
        starts = [begin, *range(begin + reach, end, QUERIES), end] if reach else []
        for start, stop in pairwise(starts):
            yield slice(start, stop), slice(max(begin, start - reach + 1), stop)


def _attend_span(q: Tensor, k: Tensor, v: Tensor, window: int | None) -> Tensor:
    mask, earlier = None, k.shape[2] - q.shape[2]
    if window is not None and (earlier or q.shape[2] > window):
        mask = q.new_ones(q.shape[2], k.shape[2], dtype=torch.bool).triu_().tril_(earlier)
    with without_autocast(q.device):
        return scaled_dot_product_attention(q, k, v, mask, is_causal=mask is None, enable_gqa=True)


def _like_inputs(d_out: Tensor, inputs: Inputs) -> tuple[Tensor, ...]:
    return tuple(x.new_empty(x.shape) for x in (inputs.q, inputs.k, inputs.v))


@define_op(
    "span_attention_backward(Tensor d_out, Tensor q, Tensor k, Tensor v, Tensor? cu_seqlens, "
    "SymInt? window) -> (Tensor, Tensor, Tensor)",
    fake=_like_inputs,
    backward=no_second_derivative("Packed or windowed attention"),
)
def _attend_backward(d_out: Tensor, inputs: Inputs) -> tuple[Tensor, ...]:
    q, k, v, cu_seqlens, window = inputs
    wide = torch.promote_types(q.dtype, torch.float32)  # a key's gradient is summed over spans
    dq, dk, dv = (x.new_zeros(x.shape, dtype=wide) for x in (q, k, v))
    for queries, keys in _spans(q.shape[2], cu_seqlens, window):
        parts = q.detach()[:, :, queries], k.detach()[:, :, keys], v.detach()[:, :, keys]
        with torch.inference_mode(False):  # turns autograd back on, which is off inside an op
            q_part, k_part, v_part = leaves = [x.requires_grad_() for x in parts]
            out = _attend_span(q_part, k_part, v_part, window)
            dq_part, dk_part, dv_part = torch.autograd.grad(
                out, leaves, d_out.detach()[:, :, queries]
            )
        dq[:, :, queries] += dq_part
        dk[:, :, keys] += dk_part
        dv[:, :, keys] += dv_part
    return dq.to(q.dtype), dk.to(q.dtype), dv.to(q.dtype)


def _differentiate(ctx: Any, d_out: Tensor) -> dict[str, Tensor]:
    (inputs,) = saved_records(ctx)
    dq, dk, dv = _attend_backward(d_out, inputs)
    return {"q": dq, "k": dk, "v": dv}


@define_op(
    "span_attention(Tensor q, Tensor k, Tensor v, Tensor? cu_seqlens, SymInt? window) -> Tensor",
    fake=lambda inputs: inputs.q.new_empty(inputs.q.shape),
    setup_context=lambda ctx, out, inputs: save_records(ctx, inputs),
    backward=_differentiate,
)
def attend(inputs: Inputs) -> Tensor:
    q, k, v, cu_seqlens, window = inputs
    out = q.new_zeros(q.shape)
    for queries, keys in _spans(q.shape[2], cu_seqlens, window):
        out[:, :, queries] = _attend_span(q[:, :, queries], k[:, :, keys], v[:, :, keys], window)
    return out
