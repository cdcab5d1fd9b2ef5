"""The registered ops. Each takes the whole buffers and indexes inside, so nothing is copied."""

from importlib import import_module
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from safeops._backend import use_triton, without_autocast
from safeops._compat import define_mutating_op
from safeops.cache import masked, sliced
from safeops.cache.entries import raw
from safeops.cache.faults import bad_index
from safeops.cache.ledger import copy_entries
from safeops_kernels.cache.formats import Fault
from safeops_kernels.cache.problem import STAMPS, Index, Scoring, Store, capacity
from safeops_kernels.limits import attention_obstacle, fp8_obstacle, group_obstacle

BUFFERS = ("keys", "values", "fault", "key_scales", "value_scales", "held", "ledger")


def raises_at_once(device: torch.device) -> bool:
    """Whether an index can be read on the host. On CUDA that would be a sync."""
    return device.type != "cuda"


def _choose_path(store: Store, index: Index, x: Tensor, backend: str) -> ModuleType:
    obstacle = attention_obstacle(x.dtype, capacity(store, index), x.shape[3])
    obstacle = obstacle or group_obstacle(x.shape[1], x.shape[2] // store.keys.shape[2])
    if store.key_scales is not None:
        obstacle = obstacle or fp8_obstacle(x.device)
    if use_triton(backend, x.device, obstacle):
        return import_module("safeops_kernels.cache.passes")
    return sliced if raises_at_once(x.device) else masked


def _run(
    store: Store,
    index: Index,
    backend: str,
    entries: tuple[Tensor, ...] = (),
    query: tuple[Tensor, float | None, float | None, Tensor | None] | None = None,
) -> Any:
    """Write the entries and attend with the query, after reading the index once."""
    x = entries[0] if query is None else query[0]
    path = _choose_path(store, index, x, backend)
    if path is not sliced and raises_at_once(x.device):  # the kernels, in Triton's interpreter
        sliced.locate(store, index, not entries)
    if x.numel() == 0:
        return x.new_empty(x.shape)
    located = path.locate(store, index, not entries)
    if entries:
        # A view of the cache, as when rows are reordered, must be read before any is written.
        own = store.keys.untyped_storage().data_ptr(), store.values.untyped_storage().data_ptr()
        k, v = (new.clone() if new.untyped_storage().data_ptr() in own else new for new in entries)
        located = path.write(store, located, k, v)
    if query is None:
        return None
    q, scale, softcap, sinks = query
    scoring = Scoring(q.shape[3] ** -0.5 if scale is None else scale, softcap, sinks)
    with without_autocast(q.device):
        return path.attend(store, located, q, scoring)


def _write(
    keys: Tensor,
    values: Tensor,
    fault: Tensor,
    k: Tensor,
    v: Tensor,
    positions: Tensor,
    rows: Tensor | None,
    backend: str,
    page_table: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
    key_scales: Tensor | None = None,
    value_scales: Tensor | None = None,
    held: Tensor | None = None,
    window: int | None = None,
    ledger: Tensor | None = None,
    stamps: Tensor | None = None,
) -> None:
    store = Store(keys, values, fault, key_scales, value_scales, held, window, ledger)
    _run(store, Index(positions, rows, page_table, cu_seqlens, stamps), backend, (k, v))


def _attend(
    keys: Tensor,
    values: Tensor,
    fault: Tensor,
    q: Tensor,
    positions: Tensor,
    rows: Tensor | None,
    scale: float | None,
    backend: str,
    page_table: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
    key_scales: Tensor | None = None,
    value_scales: Tensor | None = None,
    held: Tensor | None = None,
    window: int | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    ledger: Tensor | None = None,
    stamps: Tensor | None = None,
) -> Tensor:
    store = Store(keys, values, fault, key_scales, value_scales, held, window, ledger)
    index = Index(positions, rows, page_table, cu_seqlens, stamps)
    out: Tensor = _run(store, index, backend, (), (q, scale, softcap, sinks))
    return out


def _write_attend(
    keys: Tensor,
    values: Tensor,
    fault: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    positions: Tensor,
    rows: Tensor | None,
    scale: float | None,
    backend: str,
    page_table: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
    key_scales: Tensor | None = None,
    value_scales: Tensor | None = None,
    held: Tensor | None = None,
    window: int | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    ledger: Tensor | None = None,
    stamps: Tensor | None = None,
) -> Tensor:
    store = Store(keys, values, fault, key_scales, value_scales, held, window, ledger)
    index = Index(positions, rows, page_table, cu_seqlens, stamps)
    out: Tensor = _run(store, index, backend, (k, v), (q, scale, softcap, sinks))
    return out


def screen_copy(store: Store, source: Tensor, target: Tensor) -> Tensor:
    """Both, as [2, count]. Bad ones raise, or are recorded and copy row 0 onto itself."""
    both, ordered = torch.stack([source.long(), target.long()]), target.sort().values
    bad = ((both < 0) | (both >= len(store.keys))).any() | (ordered[1:] == ordered[:-1]).any()
    if not raises_at_once(both.device):
        store.fault.clamp_(min=bad * Fault.COPY.value)
        return both * ~bad
    if bad:
        found = f"{source[:8].tolist()} to {target[:8].tolist()}" + " and more" * (len(source) > 8)
        raise bad_index(Fault.COPY, 0, store, found, paged=False)
    return both


def _copy_rows(
    keys: Tensor,
    values: Tensor,
    fault: Tensor,
    source: Tensor,
    target: Tensor,
    length: int | None = None,
    key_scales: Tensor | None = None,
    value_scales: Tensor | None = None,
    held: Tensor | None = None,
    ledger: Tensor | None = None,
) -> None:
    both = screen_copy(Store(keys, values, fault), source, target)
    for buffer in (keys, values, key_scales, value_scales, held):
        if buffer is not None:
            slots = raw(buffer)[:, :length]
            slots[both[1]] = slots[both[0]]
    if ledger is not None:
        copy_entries(ledger, both[0], both[1], length)


def _refusals(
    fault: Tensor,
    ledgers: list[Tensor],
    positions: Tensor,
    rows: Tensor | None,
    page_table: Tensor | None,
    cu_seqlens: Tensor | None,
    stamps: Tensor | None,
    held: Tensor | None,
    window: int | None,
    backend: str,
) -> Tensor:
    """`[sequences, layers]`: which writes each layer would refuse. The layers are all alike."""
    slots = ledgers[0][:, STAMPS:]  # the checks of an index take only the sizes from keys
    store = Store(slots, slots, fault, held=held, window=window)
    index = Index(positions, rows, page_table, cu_seqlens, stamps)
    path: ModuleType = masked
    if raises_at_once(fault.device):
        path = sliced
    elif positions.numel() == 0 or index.sequences == 0:
        return positions.new_zeros(index.sequences, len(ledgers), dtype=torch.bool)
    elif use_triton(backend, fault.device, None):
        path = import_module("safeops_kernels.cache.passes")
    refused: Tensor = path.refusals(store, index, ledgers)
    return refused


def _like_refusals(fault: Tensor, layers: list[Tensor], *index: Tensor) -> Tensor:
    return fault.new_empty(Index(*index[:4]).sequences, len(layers), dtype=torch.bool)


def _like_q(keys: Tensor, values: Tensor, fault: Tensor, q: Tensor, *_: object) -> Tensor:
    return q.new_empty(q.shape)


write = define_mutating_op("kv_write", _write, lambda *_: None, BUFFERS)
attend = define_mutating_op("kv_attend", _attend, _like_q, ["fault"])
write_attend = define_mutating_op("kv_write_attend", _write_attend, _like_q, BUFFERS)
copy_rows = define_mutating_op("kv_copy_rows", _copy_rows, lambda *_: None, BUFFERS)
refusals = define_mutating_op("kv_refusals", _refusals, _like_refusals, ["fault"])
