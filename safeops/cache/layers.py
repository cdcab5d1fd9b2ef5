"""Checks an index for all of a model's caches at once, so that a refusal changes none of them."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from safeops._varlen import are_bad_offsets
from safeops.cache import ops as kv_ops
from safeops.cache.index import CacheIndex, pack_index, unpack_index
from safeops.cache.kv import KVCache
from safeops.cache.state import StateCache
from safeops.cache.state import ops as state_ops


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
    refused = torch.cat([_refusals(group, index, batch, length) for group in groups], 1).any(1)
    if found.cu_seqlens is None:
        refused = refused[:, None]
    else:
        tokens = torch.arange(length, device=positions.device)
        offsets = found.cu_seqlens.long().contiguous()
        sequence = torch.searchsorted(offsets, tokens, right=True) - 1
        refused = torch.cat([refused, refused.new_zeros(1)])[sequence]  # the last is for padding
        refused = refused | are_bad_offsets(offsets, length)
    refused = refused & (positions >= 0)
    return pack_index(found._replace(positions=positions.masked_fill(refused, -1))), refused


def _group(caches: Iterable[KVCache | StateCache]) -> list[list[Any]]:
    """Caches that are alike, which one launch checks."""
    groups: dict[tuple[Any, ...], list[Any]] = {}
    for number, cache in enumerate(caches):
        if isinstance(cache, KVCache):
            own = number if cache.ring else None  # it also checks which positions its slots hold
            kind: tuple[Any, ...] = *cache._ledger.shape, cache.is_paged, cache.window, own
        elif isinstance(cache, StateCache):
            kind = (cache.states.shape[0],)
        else:
            raise TypeError(
                f"caches must hold KVCaches or StateCaches, got {type(cache).__name__}."
            )
        groups.setdefault(kind, []).append(cache)
    if not groups:
        raise ValueError("caches is empty. Pass every layer's cache.")
    return list(groups.values())


def _refusals(group: list[Any], index: CacheIndex | Tensor, batch: int, length: int) -> Tensor:
    """`[sequences, checks]`. The group's first cache records the fault."""
    first = group[0]
    if isinstance(first, KVCache):
        store, ledgers = first._store(), [cache._ledger for cache in group]
        found = first._resolve(store, index, batch, length)
        refused: Tensor = kv_ops.refusals(
            store.fault, ledgers, *found, store.held, store.window, first.backend
        )
    else:
        positions, rows, _, cu_seqlens, stamps = first._resolve(index, batch, length)
        progress = [part for cache in group for part in cache._progress()]
        refused = state_ops.refusals(
            *(first._fault, [part[0] for part in progress], [part[1] for part in progress]),
            *(positions, rows, cu_seqlens, stamps, first.backend),
        )
    return refused
