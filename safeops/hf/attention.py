"""Softmax attention on a `KVCache`, which a view reaches through `AttentionInterface`."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention as sdpa

from safeops.cache import KVCache
from safeops.hf.context import Slot
from safeops.hf.mixers import CacheRequest

IMPLEMENTATION = "safeops"  # It has no mask function, so transformers builds no mask.
WITH_MASKS = "safeops_with_masks"
CHUNK_MARKS = 16  # Keys under chunked attention have so many more entries, to stay aligned.
FAR_BELOW = -(2.0**15)  # It leaves a key no weight, and float16 holds it.


class Heads(NamedTuple):
    """The sizes of one attention's keys and values."""

    num_kv_heads: int
    head_dim: int
    value_dim: int
    is_chunked: bool

    def make_cache(self, module: Any, request: CacheRequest) -> KVCache:
        is_marked = self.is_chunked and request.window is not None
        head_dim = self.head_dim + CHUNK_MARKS * is_marked
        options = {} if head_dim == self.value_dim else {"value_dim": self.value_dim}
        return request.kv_cache(self.num_kv_heads, head_dim, **options)


def _attend(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **seen_by_the_probe: object,
) -> tuple[Tensor, None]:
    slot: Slot = module.safeops_port.take(module, attention_mask)
    q, k, v = query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2)
    if hasattr(module, "safeops_query_scale"):
        q = (q * module.safeops_query_scale(module, slot.positions)[..., None, None]).to(q.dtype)
    scale = q.shape[3] ** -0.5 if scaling is None else scaling
    if attention_mask is not None:
        if softcap or s_aux is not None or slot.is_chunked:
            raise NotImplementedError(f"safeops can't serve the mask of {type(module).__name__}.")
        if slot.writes:
            slot.cache.write(k, v, slot.index)
        out = sdpa(q.transpose(1, 2), key, value, attention_mask, scale=scale, enable_gqa=True)
        return out.transpose(1, 2), None
    if slot.is_chunked and slot.cache.window is not None:
        q, k = _mark_chunks(q, k, slot.positions // slot.cache.window)
    options = {"scale": scale, "softcap": softcap, "sinks": s_aux}
    if slot.writes:
        return slot.cache(q, k, v, slot.index, **options), None
    return slot.cache.attend(q, slot.index, **options), None


def _mark_chunks(q: Tensor, k: Tensor, chunks: Tensor) -> tuple[Tensor, Tensor]:
    """Hide other chunks' keys from each query, in a cache whose window is one chunk long.

    A window reaches no further than the chunk before. So each key gains a 1 that tells odd chunks
    from even ones, and each query a large negative entry that meets the other parity's 1.
    """
    parity, places = chunks[..., None, None] % 2, torch.arange(CHUNK_MARKS, device=q.device)
    own, other = (places == parity).to(k.dtype), (places == 1 - parity).to(q.dtype) * FAR_BELOW
    return (
        torch.cat([q, other.expand(*q.shape[:3], -1)], 3),
        torch.cat([k, own.expand(*k.shape[:3], -1)], 3),
    )


@contextmanager
def own_masks(view: Any) -> Iterator[None]:
    """For a call that holds whole sequences: they attend under the model's own masks."""
    view.config._attn_implementation, view.safeops_port.has_own_masks = WITH_MASKS, True
    try:
        yield
    finally:
        view.config._attn_implementation, view.safeops_port.has_own_masks = IMPLEMENTATION, False


def register() -> None:
    from transformers import AttentionInterface, AttentionMaskInterface
    from transformers.masking_utils import sdpa_mask

    AttentionInterface.register(IMPLEMENTATION, _attend)
    AttentionInterface.register(WITH_MASKS, _attend)
    AttentionMaskInterface.register(WITH_MASKS, sdpa_mask)
