"""KVCache's ops. Each takes the whole buffers and indexes them inside, so nothing is copied.

A latent cache runs the same functions, under schemas that have no values. Passing its one buffer
as both keys and values would have the compiler see two mutated arguments that alias.
"""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

from safeops._ops import define_op
from safeops._plans import holds, planned
from safeops.cache import backends, fp8, torch_host, validate_host
from safeops.cache.backends import CacheBackend, select_backend
from safeops.cache.ops import validate_copy
from safeops_kernels.args import Index, KVBuffers, NewKV, Query
from safeops_kernels.cache.formats import FILLED, STAMPS, WRITES
from safeops_kernels.limits import group_obstacle, kv_obstacle


def _choose_backend(
    buffers: KVBuffers, index: Index, x: Tensor, backend: str, *, read_only: bool = False
) -> CacheBackend:
    """For a call whose queries, or else keys, are x."""
    if backend != "triton" and backends.raises_at_once(x.device):
        return torch_host
    (_, length, heads, _), device, pool = x.shape, x.device, buffers.pool
    obstacle = kv_obstacle(buffers.keys, buffers.value_dim, x.dtype, pool.capacity(index))
    obstacle = obstacle or group_obstacle(length, heads // buffers.keys.shape[2])
    chosen = select_backend(backend, device, obstacle)
    if backends.raises_at_once(device):  # in Triton's interpreter
        validate_host.validate(pool, index, read_only=read_only)
    return chosen


def _are_apart(*tensors: Tensor) -> bool:
    """Whether the first half of these share no memory with the second."""
    starts = [x.untyped_storage().data_ptr() for x in tensors]
    return set(starts[: len(starts) // 2]).isdisjoint(starts[len(starts) // 2 :])


def _unaliased(buffers: KVBuffers, new: NewKV) -> NewKV:
    """A view of the cache, as when rows are reordered, must be read before any is written."""
    if holds(_are_apart, *[data for data, _ in buffers.stored], *new.tensors):
        return new
    return NewKV(*[x.clone() for x in new.tensors])


@planned
def _write(buffers: KVBuffers, index: Index, new: NewKV, backend: str) -> None:
    chosen = _choose_backend(buffers, index, new.k, backend)
    if new.k.numel() > 0:
        chosen.append(buffers, index, _unaliased(buffers, new))


def _new_result(buffers: KVBuffers, index: Index, query: Query, *_: object) -> Tensor:
    return query.q.new_empty(buffers.result_shape(query.q))


@planned
def _attend(buffers: KVBuffers, index: Index, query: Query, backend: str) -> Tensor:
    chosen = _choose_backend(buffers, index, query.q, backend, read_only=True)
    if query.q.numel() == 0:
        return _new_result(buffers, index, query)
    return chosen.attend(buffers, index, None, query)


@planned
def _write_attend(
    buffers: KVBuffers, index: Index, query: Query, new: NewKV, backend: str
) -> Tensor:
    chosen = _choose_backend(buffers, index, query.q, backend)
    if query.q.numel() == 0:
        return _new_result(buffers, index, query)
    return chosen.attend(buffers, index, _unaliased(buffers, new), query)


def _copy_rows(buffers: KVBuffers, source: Tensor, target: Tensor, length: int | None) -> None:
    source, target = validate_copy(buffers.pool, source, target)
    for x in (buffers.keys, buffers.values, buffers.key_scales, buffers.value_scales, buffers.held):
        if x is not None:
            slots = fp8.raw(x)[:, :length]
            slots[target] = slots[source]
    if (ledger := buffers.ledger) is not None:
        columns = ledger if length is None else ledger[:, : STAMPS + length]
        entries = columns[source]
        entries[:, WRITES] = ledger[target, WRITES]
        if columns.shape != ledger.shape:  # a copy's history ends after `length` slots
            filled = entries[:, FILLED]
            entries[:, FILLED] = filled.where(source == target, filled.clamp(max=length))
        columns[target] = entries


class KVOps(NamedTuple):
    write: Callable[[KVBuffers, Index, NewKV, str], None]
    attend: Callable[[KVBuffers, Index, Query, str], Tensor]
    write_attend: Callable[[KVBuffers, Index, Query, NewKV, str], Tensor]
    copy_rows: Callable[[KVBuffers, Tensor, Tensor, int | None], None]


def _define_ops(*, write: str, attend: str, write_attend: str, copy_rows: str) -> KVOps:
    return KVOps(
        define_op(write, fake=lambda *_: None)(_write),
        define_op(attend, fake=_new_result)(_attend),
        define_op(write_attend, fake=_new_result)(_write_attend),
        define_op(copy_rows, fake=lambda *_: None)(_copy_rows),
    )


KV_OPS = _define_ops(
    write="kv_write(Tensor(a0!) keys, Tensor(a1!) values, Tensor(a2!) fault, Tensor k, Tensor v, "
    "Tensor positions, Tensor? rows, str backend, Tensor? page_table=None, "
    "Tensor? cu_seqlens=None, Tensor(a10!)? key_scales=None, Tensor(a11!)? value_scales=None, "
    "Tensor(a12!)? held=None, SymInt? window=None, Tensor(a14!)? ledger=None, "
    "Tensor? stamps=None) -> ()",
    attend="kv_attend(Tensor keys, Tensor values, Tensor(a2!) fault, Tensor q, Tensor positions, "
    "Tensor? rows, float? scale, str backend, Tensor? page_table=None, Tensor? cu_seqlens=None, "
    "Tensor? key_scales=None, Tensor? value_scales=None, Tensor? held=None, SymInt? window=None, "
    "float? softcap=None, Tensor? sinks=None, Tensor? ledger=None, Tensor? stamps=None) -> Tensor",
    write_attend="kv_write_attend(Tensor(a0!) keys, Tensor(a1!) values, Tensor(a2!) fault, "
    "Tensor q, Tensor k, Tensor v, Tensor positions, Tensor? rows, float? scale, str backend, "
    "Tensor? page_table=None, Tensor? cu_seqlens=None, Tensor(a12!)? key_scales=None, "
    "Tensor(a13!)? value_scales=None, Tensor(a14!)? held=None, SymInt? window=None, "
    "float? softcap=None, Tensor? sinks=None, Tensor(a18!)? ledger=None, Tensor? stamps=None) "
    "-> Tensor",
    copy_rows="kv_copy_rows(Tensor(a0!) keys, Tensor(a1!) values, Tensor(a2!) fault, "
    "Tensor source, Tensor target, SymInt? length=None, Tensor(a6!)? key_scales=None, "
    "Tensor(a7!)? value_scales=None, Tensor(a8!)? held=None, Tensor(a9!)? ledger=None) -> ()",
)

_WRITTEN = (
    "Tensor(a0!) keys, Tensor(a1!) fault, Tensor(a2!)? key_scales, Tensor(a3!)? held, "
    "Tensor(a4!) ledger"
)
_CALL = (
    "SymInt latent_dim, SymInt? window, Tensor positions, Tensor? rows, Tensor? page_table, "
    "Tensor? cu_seqlens, Tensor? stamps, str backend"
)
_QUERY = "Tensor q, float? scale, float? softcap, Tensor? sinks"
LATENT_OPS = _define_ops(
    write=f"latent_write({_WRITTEN}, {_CALL}, Tensor k) -> ()",
    attend="latent_attend(Tensor keys, Tensor(a1!) fault, Tensor? key_scales, Tensor? held, "
    f"Tensor ledger, {_CALL}, {_QUERY}) -> Tensor",
    write_attend=f"latent_write_attend({_WRITTEN}, {_CALL}, {_QUERY}, Tensor k) -> Tensor",
    copy_rows=f"latent_copy_rows({_WRITTEN}, Tensor source, Tensor target, SymInt? length) -> ()",
)
