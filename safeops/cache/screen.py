"""Validates an index for all of a model's caches at once, so that a refusal changes none."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from safeops._varlen import are_bad_offsets, sequence_ids
from safeops.cache.index import CacheIndex, pack_index, unpack_index
from safeops.cache.kv import KVCache
from safeops.cache.state import StateCache


def screen_index(
    index: CacheIndex | Tensor, caches: Iterable[KVCache | StateCache]
) -> tuple[CacheIndex, Tensor]:
    """Refuse, before any layer runs, what any of them would refuse.

    On the CPU a bad index raises IndexError. On CUDA it is recorded for a cache's `check`, and
    that sequence becomes padding for every layer.

    Args:
        index: With positions of `[batch, time]`.
        caches: Every layer's. A `StateCache` with a convolution is taken to run it at each step.

    Returns:
        The index to give the layers, and `[batch, time]` flags for the tokens that were refused.
        Their results are padding's, so overwrite them with NaN.

    >>> caches = [StateCache(1, 1, 8, 8), KVCache(1, 2, 1, 8)]
    >>> screen_index(torch.arange(3)[None], caches)  # doctest: +ELLIPSIS
    Traceback (most recent call last):
    IndexError: Bad cache index: sequence 0 needed positions below max_length=2, got 2. ...
    """
    groups = _group(caches)
    positions = index.positions if isinstance(index, CacheIndex) else index
    if not isinstance(positions, Tensor) or positions.ndim != 2:
        raise ValueError(
            "index must have a tensor of positions that is [batch, time]. For [time] pass "
            "positions.expand(batch, -1)."
        )
    batch, length = positions.shape
    found = unpack_index(index, batch, length, groups[0][0]._fault.device)
    parts = [group[0]._refusals(group, found) for group in groups]
    refused = (parts[0] if len(parts) == 1 else torch.cat(parts, 1)).any(1, keepdim=True)
    if found.cu_seqlens is not None:
        refused = torch.cat([refused[:, 0], refused.new_zeros(1)])  # the last is for padding
        refused = refused[sequence_ids(found.cu_seqlens, length)]
        refused = refused | are_bad_offsets(found.cu_seqlens, length)
    refused = refused & (positions >= 0)
    return pack_index(found._replace(positions=positions.masked_fill(refused, -1))), refused


def _group(caches: Iterable[KVCache | StateCache]) -> list[list[Any]]:
    """Caches that are alike, which one launch can check."""
    groups: dict[tuple[Any, ...], list[Any]] = {}
    for cache in caches:
        if not isinstance(cache, (KVCache, StateCache)):
            raise TypeError(
                f"caches must hold KVCaches or StateCaches, got {type(cache).__name__}."
            )
        groups.setdefault(cache._kind(len(groups)), []).append(cache)
    if not groups:
        raise ValueError("caches is empty. Pass every layer's cache.")
    return list(groups.values())
