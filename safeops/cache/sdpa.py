"""Causal attention of a sequence's last tokens over its live keys and values, for `torch_host`.

Queries are `[B, T, H, D]`. Keys and values are `[B, KV heads, N, D or V]`: they start at the first
query's window, and end with the last query's own.
"""

from collections.abc import Sequence
from typing import Any

import torch
from einops import einsum, rearrange
from torch import Tensor
from torch.nn.functional import pad, scaled_dot_product_attention

from safeops_kernels.args import KVBuffers, Query

QUERY_BLOCK = 512  # bounds the size of a mask
MAX_SCORES = 2**24  # that are held at once, where SDPA can't be used


def fused_sdpa(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, **options: Any) -> Tensor:
    """With values of another size than keys, SDPA would hold all scores and repeat the KV heads."""
    if (extra := k.shape[3] - (value_dim := v.shape[3])) == 0:
        return scaled_dot_product_attention(q, k, v, mask, **options)
    if extra > 0:
        return fused_sdpa(q, k, pad(v, (0, extra)), mask, **options)[..., :value_dim]
    return fused_sdpa(pad(q, (0, -extra)), pad(k, (0, -extra)), v, mask, **options)


def attend_stored(buffers: KVBuffers, query: Query, seen: Sequence[Tensor]) -> Tensor:
    """Over keys and any values. A latent cache's keys serve whole as values, to save a copy."""
    out = _attend_last(query, seen[0], seen[-1], buffers.window)
    return out[..., : buffers.latent_dim] if buffers.values is None else out


def _attend_last(query: Query, k: Tensor, v: Tensor, window: int | None) -> Tensor:
    q, scale = query.q, query.softmax_scale
    (batch, count, heads, head_dim), (_, kv_heads, length, _) = q.shape, k.shape
    # SDPA has no softcap or sinks, and it scales its causal mask too.
    by_sdpa = query.softcap is None and query.sinks is None and scale > 0
    if by_sdpa and count == 1 and q.dtype == k.dtype:
        # GQA: a group of heads poses as several queries of one head, and so reads its keys once.
        groups = q.reshape(batch, kv_heads, -1, head_dim)
        return fused_sdpa(groups, k, v, None, scale=scale).reshape(batch, 1, heads, -1)

    dtype = torch.promote_types(q.dtype, k.dtype if by_sdpa else torch.float32)
    if not dtype == q.dtype == k.dtype:
        wide = _attend_last(query._replace(q=q.to(dtype)), k.to(dtype), v.to(dtype), window)
        return wide.to(q.dtype)

    reach = min(length, window or length)
    if by_sdpa:
        block = count if count == length == reach else QUERY_BLOCK  # the first needs no mask
    else:
        block = max(1, min(QUERY_BLOCK, MAX_SCORES // (batch * heads * (reach + QUERY_BLOCK))))
    attend = _by_sdpa if by_sdpa else _by_scores
    if count <= block:
        return attend(query, k, v, window)
    out = q.new_empty(batch, count, heads, v.shape[3])
    for begin in range(0, count, block):
        first, tokens = length - count + begin, slice(begin, begin + block)
        seen = slice(max(first - reach + 1, 0), first + block)
        out[:, tokens] = attend(
            query._replace(q=q[:, tokens]), k[:, :, seen], v[:, :, seen], window
        )
    return out


def _visible(q: Tensor, k: Tensor, window: int | None) -> Tensor:
    count, length = q.shape[1], k.shape[2]
    mask = q.new_ones(count, length, dtype=torch.bool).tril_(length - count)
    return mask if window is None else mask.triu_(length - count - window + 1)


def _by_sdpa(query: Query, k: Tensor, v: Tensor, window: int | None) -> Tensor:
    q, length = query.q, k.shape[2]
    causal = q.shape[1] == length and (window is None or length <= window)
    mask = None if causal else _visible(q, k, window)
    return fused_sdpa(
        q.transpose(1, 2), k, v, mask, is_causal=causal, scale=query.softmax_scale, enable_gqa=True
    ).transpose(1, 2)


def _by_scores(query: Query, k: Tensor, v: Tensor, window: int | None) -> Tensor:
    groups = rearrange(query.q * query.softmax_scale, "b t (h g) d -> b h g t d", h=k.shape[1])
    scores = einsum(groups, k, "b h g t d, b h n d -> b h g t n")
    if query.softcap is not None:
        scores.div_(query.softcap).tanh_().mul_(query.softcap)
    scores.masked_fill_(~_visible(query.q, k, window), -torch.inf)
    weights = scores.softmax(-1)
    if query.sinks is not None:
        sinks = rearrange(query.sinks, "(h g) -> h g 1 1", h=k.shape[1])
        weights *= (scores.logsumexp(-1, keepdim=True) - sinks).sigmoid()
    return einsum(weights, v, "b h g t n, b h n d -> b t h g d").flatten(2, 3)
