"""The ops of StateCache and `screen_index`. Each takes whole buffers, so nothing is copied."""

from typing import NamedTuple

import torch
from torch import Tensor

from safeops._ops import define_op
from safeops._plans import planned
from safeops.cache import backends, torch_host, validate_host
from safeops.cache.backends import CacheBackend, is_triton, select_backend
from safeops.cache.errors import bad_index
from safeops.linear import torch_chunk
from safeops.linear.ops import triton_backend
from safeops_kernels.args import (
    Index,
    LinearInputs,
    LinearOutputs,
    Pool,
    Progress,
    StateStep,
)
from safeops_kernels.cache.formats import STAMPS, Fault
from safeops_kernels.common.launch import is_aligned
from safeops_kernels.limits import MAX_TOKENS, attention_obstacle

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


def is_empty(index: Index) -> bool:
    return index.positions.numel() == 0 or index.sequences == 0


def state_backend(step: StateStep, backend: str, obstacle: str | None) -> CacheBackend:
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
    chosen = state_backend(step, backend, obstacle)
    if is_empty(index):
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
    chosen = state_backend(step, backend, obstacle)
    if is_empty(index):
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


def validate_copy(pool: Pool, source: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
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
    "state_copy_rows(Tensor(a0!) states, Tensor(a1!) next_positions, Tensor(a2!) fault, "
    "Tensor source, Tensor target, Tensor(a5!)? history, Tensor(a6!)? history_positions, "
    "Tensor(a7!)? last_stamps=None, Tensor(a8!)? history_stamps=None) -> ()",
    fake=lambda *_: None,
)
def state_copy_rows(buffers: StateBuffers, fault: Tensor, source: Tensor, target: Tensor) -> None:
    source, target = validate_copy(state_pool(len(buffers.states), fault), source, target)
    for buffer in buffers:
        if buffer is not None:
            buffer[target] = buffer[source]


# screen_index. Both ops return whether each sequence would be refused by each layer.


def _new_refusals(fault: Tensor, index: Index, layers: list[Tensor], *_: object) -> Tensor:
    return fault.new_empty(index.sequences, len(layers), dtype=torch.bool)


def _screening_backend(device: torch.device, index: Index, backend: str) -> CacheBackend | None:
    if backends.raises_at_once(device):
        return torch_host
    return None if is_empty(index) else select_backend(backend, device, None)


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
