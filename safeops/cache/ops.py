"""The caches' ops. Each takes the whole buffers and indexes them inside, so nothing is copied."""

from typing import NamedTuple

import torch
from torch import Tensor

from safeops._ops import define_op
from safeops._plans import holds, planned
from safeops.cache import backends, fp8, torch_host, validate_host
from safeops.cache.backends import CacheBackend, is_triton, select_backend
from safeops.cache.errors import bad_index
from safeops.linear import torch_chunk
from safeops.linear.ops import triton_backend
from safeops_kernels.args import (
    Index,
    KVBuffers,
    LinearInputs,
    LinearOutputs,
    NewKV,
    Pool,
    Progress,
    Query,
    StateStep,
)
from safeops_kernels.cache.formats import FILLED, STAMPS, WRITES, Fault
from safeops_kernels.common.launch import is_aligned
from safeops_kernels.limits import MAX_TOKENS, attention_obstacle, fp8_obstacle, group_obstacle

# KVCache


def _kv_backend(
    buffers: KVBuffers, index: Index, x: Tensor, backend: str, *, read_only: bool = False
) -> CacheBackend:
    """For a call whose queries, or else keys, are x."""
    if backend != "triton" and backends.raises_at_once(x.device):
        return torch_host
    (_, length, heads, head_dim), device, pool = x.shape, x.device, buffers.pool
    obstacle = attention_obstacle(x.dtype, pool.capacity(index), head_dim)
    obstacle = obstacle or group_obstacle(length, heads // buffers.keys.shape[2])
    if buffers.key_scales is not None:
        obstacle = obstacle or fp8_obstacle(device)
    chosen = select_backend(backend, device, obstacle)
    if backends.raises_at_once(device):  # in Triton's interpreter
        validate_host.validate(pool, index, read_only=read_only)
    return chosen


def _are_apart(keys: Tensor, values: Tensor, k: Tensor, v: Tensor) -> bool:
    own = keys.untyped_storage().data_ptr(), values.untyped_storage().data_ptr()
    return k.untyped_storage().data_ptr() not in own and v.untyped_storage().data_ptr() not in own


def _unaliased(buffers: KVBuffers, new: NewKV) -> NewKV:
    """A view of the cache, as when rows are reordered, must be read before any is written."""
    if holds(_are_apart, buffers.keys, buffers.values, new.k, new.v):
        return new
    return NewKV(new.k.clone(), new.v.clone())


@define_op(
    "kv_write(Tensor(a0!) keys, Tensor(a1!) values, Tensor(a2!) fault, Tensor k, Tensor v, "
    "Tensor positions, Tensor? rows, str backend, Tensor? page_table=None, "
    "Tensor? cu_seqlens=None, Tensor(a10!)? key_scales=None, Tensor(a11!)? value_scales=None, "
    "Tensor(a12!)? held=None, SymInt? window=None, Tensor(a14!)? ledger=None, "
    "Tensor? stamps=None) -> ()",
    fake=lambda *_: None,
)
@planned
def kv_write(buffers: KVBuffers, index: Index, new: NewKV, backend: str) -> None:
    chosen = _kv_backend(buffers, index, new.k, backend)
    if new.k.numel() > 0:
        chosen.append(buffers, index, _unaliased(buffers, new))


@define_op(
    "kv_attend(Tensor keys, Tensor values, Tensor(a2!) fault, Tensor q, Tensor positions, "
    "Tensor? rows, float? scale, str backend, Tensor? page_table=None, Tensor? cu_seqlens=None, "
    "Tensor? key_scales=None, Tensor? value_scales=None, Tensor? held=None, SymInt? window=None, "
    "float? softcap=None, Tensor? sinks=None, Tensor? ledger=None, Tensor? stamps=None) -> Tensor",
    fake=lambda buffers, index, query, backend: query.q.new_empty(query.q.shape),
)
@planned
def kv_attend(buffers: KVBuffers, index: Index, query: Query, backend: str) -> Tensor:
    chosen = _kv_backend(buffers, index, query.q, backend, read_only=True)
    if query.q.numel() == 0:
        return query.q.new_empty(query.q.shape)
    return chosen.attend(buffers, index, None, query)


@define_op(
    "kv_write_attend(Tensor(a0!) keys, Tensor(a1!) values, Tensor(a2!) fault, Tensor q, Tensor k, "
    "Tensor v, Tensor positions, Tensor? rows, float? scale, str backend, Tensor? page_table=None, "
    "Tensor? cu_seqlens=None, Tensor(a12!)? key_scales=None, Tensor(a13!)? value_scales=None, "
    "Tensor(a14!)? held=None, SymInt? window=None, float? softcap=None, Tensor? sinks=None, "
    "Tensor(a18!)? ledger=None, Tensor? stamps=None) -> Tensor",
    fake=lambda buffers, index, new, query, backend: query.q.new_empty(query.q.shape),
)
@planned
def kv_write_attend(
    buffers: KVBuffers, index: Index, new: NewKV, query: Query, backend: str
) -> Tensor:
    chosen = _kv_backend(buffers, index, query.q, backend)
    if query.q.numel() == 0:
        return query.q.new_empty(query.q.shape)
    return chosen.attend(buffers, index, _unaliased(buffers, new), query)


# StateCache


class Recurrence(NamedTuple):
    """The arguments of `linear_attention` that a StateCache takes."""

    q: Tensor
    k: Tensor
    v: Tensor
    log_decay: Tensor | None
    beta: Tensor | None
    scale: float | None
    eps: float
    qk_l2norm: bool


def state_pool(rows: int, fault: Tensor) -> Pool:
    """To the validation of an index, a state is a row with a slot for every position."""
    return Pool(rows, MAX_TOKENS, fault)


def _is_empty(index: Index) -> bool:
    return index.positions.numel() == 0 or index.sequences == 0


def _state_backend(step: StateStep, backend: str, obstacle: str | None) -> CacheBackend:
    pool, index, progress, _ = step
    chosen = select_backend(backend, pool.fault.device, obstacle)
    if is_triton(chosen) and backends.raises_at_once(pool.fault.device):  # in the interpreter
        validate_host.check_progress(pool, progress, validate_host.validate(pool, index))
    return chosen


@define_op(
    "state_recur(Tensor(a0!) states, Tensor(a1!) next_positions, Tensor(a2!) fault, Tensor q, "
    "Tensor k, Tensor v, Tensor positions, Tensor? rows, Tensor? cu_seqlens, float? scale, "
    "Tensor? log_decay, Tensor? beta, float eps, bool qk_l2norm, str backend, "
    "Tensor(a15!)? last_stamps=None, Tensor? stamps=None) -> Tensor",
    fake=lambda states, progress, fault, index, call, backend: call.v.new_empty(call.v.shape),
)
@planned
def state_recur(
    states: Tensor, progress: Progress, fault: Tensor, index: Index, call: Recurrence, backend: str
) -> Tensor:
    (batch, length, heads, value_dim), (rows, _, key_dim, columns) = call.v.shape, states.shape
    obstacle = attention_obstacle(call.q.dtype, length, key_dim, value_dim)
    step = StateStep(state_pool(rows, fault), index, progress)
    chosen = _state_backend(step, backend, obstacle)
    if _is_empty(index):
        return call.v.new_zeros(call.v.shape)

    buffer, log_decay, normalize = states, call.log_decay, columns > value_dim
    if not states.is_contiguous() or not is_aligned(states):  # unlike any that StateCache makes
        states = states.clone(memory_format=torch.contiguous_format)
    if log_decay is not None and log_decay.ndim == 1:
        log_decay = log_decay.expand(batch, length, heads)
    inputs = LinearInputs(
        q=call.q,
        k=call.k,
        v=call.v,
        initial_state=states,
        log_decay=log_decay,
        cu_seqlens=index.cu_seqlens,
        scale=key_dim**-0.5 if call.scale is None else call.scale,
        normalize=normalize,
        eps=call.eps,
        qk_l2norm=call.qk_l2norm,
        beta=call.beta,
    )
    out = torch.empty_like(call.v, memory_format=torch.contiguous_format)
    denominator = states.new_empty(batch, heads, length) if normalize else None
    linear = triton_backend(inputs) if is_triton(chosen) else torch_chunk
    outputs = LinearOutputs(out, states, denominator)
    chosen.recur(step, linear.forward, inputs, outputs)
    if states is not buffer:
        buffer.copy_(states)
    return out


@define_op(
    "state_convolve(Tensor(a0!) history, Tensor(a1!) next_positions, Tensor(a2!) fault, Tensor x, "
    "Tensor weight, Tensor positions, Tensor? rows, Tensor? cu_seqlens, str backend, "
    "Tensor(a9!)? last_stamps=None, Tensor? stamps=None) -> Tensor",
    fake=lambda history, progress, fault, index, x, weight, backend: x.new_empty(x.shape),
)
@planned
def state_convolve(
    history: Tensor,
    progress: Progress,
    fault: Tensor,
    index: Index,
    x: Tensor,
    weight: Tensor,
    backend: str,
) -> Tensor:
    obstacle = attention_obstacle(history.dtype, x.shape[1], 1)
    step = StateStep(state_pool(history.shape[0], fault), index, progress)
    chosen = _state_backend(step, backend, obstacle)
    if _is_empty(index):
        return x.new_zeros(x.shape)
    y = torch.empty_like(x, memory_format=torch.contiguous_format)
    chosen.convolve(step, history, x, weight, y)
    return y


# copy_rows


class StateBuffers(NamedTuple):
    states: Tensor
    next_positions: Tensor
    last_stamps: Tensor | None
    history: Tensor | None
    history_positions: Tensor | None
    history_stamps: Tensor | None


def _validate_copy(pool: Pool, source: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
    """Bad rows raise on the host. On CUDA they are reported, and copy row 0 onto itself."""
    both, ordered = torch.stack([source.long(), target.long()]), target.sort().values
    bad = ((both < 0) | (both >= pool.num_pages)).any() | (ordered[1:] == ordered[:-1]).any()
    if not backends.raises_at_once(both.device):
        pool.fault.clamp_(min=bad * Fault.COPY.value)
        both = both * ~bad
    elif bad:
        found = f"{source[:8].tolist()} to {target[:8].tolist()}" + " and more" * (len(source) > 8)
        raise bad_index(Fault.COPY, 0, pool, found, paged=False)
    return both[0], both[1]


@define_op(
    "kv_copy_rows(Tensor(a0!) keys, Tensor(a1!) values, Tensor(a2!) fault, Tensor source, "
    "Tensor target, SymInt? length=None, Tensor(a6!)? key_scales=None, "
    "Tensor(a7!)? value_scales=None, Tensor(a8!)? held=None, Tensor(a9!)? ledger=None) -> ()",
    fake=lambda *_: None,
)
def kv_copy_rows(buffers: KVBuffers, source: Tensor, target: Tensor, length: int | None) -> None:
    source, target = _validate_copy(buffers.pool, source, target)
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


@define_op(
    "state_copy_rows(Tensor(a0!) states, Tensor(a1!) next_positions, Tensor(a2!) fault, "
    "Tensor source, Tensor target, Tensor(a5!)? history, Tensor(a6!)? history_positions, "
    "Tensor(a7!)? last_stamps=None, Tensor(a8!)? history_stamps=None) -> ()",
    fake=lambda *_: None,
)
def state_copy_rows(buffers: StateBuffers, fault: Tensor, source: Tensor, target: Tensor) -> None:
    source, target = _validate_copy(state_pool(len(buffers.states), fault), source, target)
    for buffer in buffers:
        if buffer is not None:
            buffer[target] = buffer[source]


# screen_index. Both ops return whether each sequence would be refused by each layer.


def _new_refusals(fault: Tensor, index: Index, layers: list[Tensor], *_: object) -> Tensor:
    return fault.new_empty(index.sequences, len(layers), dtype=torch.bool)


def _screening_backend(device: torch.device, index: Index, backend: str) -> CacheBackend | None:
    if backends.raises_at_once(device):
        return torch_host
    return None if _is_empty(index) else select_backend(backend, device, None)


@define_op(
    "kv_refusals(Tensor(a0!) fault, Tensor[] ledgers, Tensor positions, Tensor? rows, "
    "Tensor? page_table, Tensor? cu_seqlens, Tensor? stamps, Tensor? held, SymInt? window, "
    "str backend) -> Tensor",
    fake=_new_refusals,
)
@planned
def kv_refusals(
    fault: Tensor,
    index: Index,
    ledgers: list[Tensor],
    held: Tensor | None,
    window: int | None,
    backend: str,
) -> Tensor:
    refused, (num_pages, columns) = _new_refusals(fault, index, ledgers), ledgers[0].shape
    if (chosen := _screening_backend(fault.device, index, backend)) is None:
        return refused.zero_()
    pool = Pool(num_pages, columns - STAMPS, fault, window, held)
    chosen.screen_kv(pool, index, tuple(ledgers), refused)
    return refused


@define_op(
    "state_refusals(Tensor(a0!) fault, Tensor[] next_positions, Tensor[] last_stamps, "
    "Tensor positions, Tensor? rows, Tensor? cu_seqlens, Tensor? stamps, str backend) -> Tensor",
    fake=_new_refusals,
)
@planned
def state_refusals(
    fault: Tensor,
    index: Index,
    next_positions: list[Tensor],
    last_stamps: list[Tensor],
    backend: str,
) -> Tensor:
    refused = _new_refusals(fault, index, next_positions)
    if (chosen := _screening_backend(fault.device, index, backend)) is None:
        return refused.zero_()
    layers = tuple(map(Progress, next_positions, last_stamps))
    chosen.screen_states(state_pool(len(next_positions[0]), fault), index, layers, refused)
    return refused
