"""The registered ops. Each takes the whole buffers and indexes inside, so nothing is copied."""

from collections.abc import Callable
from importlib import import_module
from types import ModuleType

import torch
from torch import Tensor

from safeops._backend import use_triton
from safeops._compat import define_mutating_op
from safeops.cache import ops as kv_ops
from safeops.cache.state import gathered, sliced
from safeops_kernels.args import LinearInputs, LinearOutputs
from safeops_kernels.cache.problem import Index, Progress, Store
from safeops_kernels.limits import MAX_TOKENS, attention_obstacle


def as_store(rows: int, fault: Tensor) -> Store:
    """To the checks of an index, a state is a row with a slot for every position."""
    slots = fault.expand(rows, MAX_TOKENS)
    return Store(slots, slots, fault)


def _prepare(
    progress: Progress, fault: Tensor, index: Index, backend: str, obstacle: str | None
) -> tuple[ModuleType, object]:
    """The path, and its step. That is None if no sequence has a token."""
    store = as_store(len(progress.next_positions), fault)
    on_host = kv_ops.raises_at_once(fault.device)
    path: ModuleType = sliced if on_host else gathered
    if use_triton(backend, fault.device, obstacle):
        path = import_module("safeops_kernels.state.passes")
        if on_host:  # in Triton's interpreter
            sliced.refusals(store, index, [progress])
    if index.positions.numel() == 0 or index.sequences == 0:
        return path, None
    return path, path.advance(store, index, progress)


def _recur(
    states: Tensor,
    next_positions: Tensor,
    fault: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    positions: Tensor,
    rows: Tensor | None,
    cu_seqlens: Tensor | None,
    scale: float | None,
    log_decay: Tensor | None,
    beta: Tensor | None,
    eps: float,
    qk_l2norm: bool,
    backend: str,
    last_stamps: Tensor | None = None,
    stamps: Tensor | None = None,
) -> Tensor:
    (batch, length, heads, value_dim), key_dim = v.shape, q.shape[3]
    obstacle = attention_obstacle(q.dtype, length, key_dim, value_dim)
    index = Index(positions, rows, None, cu_seqlens, stamps)
    path, step = _prepare(Progress(next_positions, last_stamps), fault, index, backend, obstacle)
    if step is None:
        return v.new_zeros(v.shape)
    buffer, normalize = states, states.shape[3] > value_dim
    if not states.is_contiguous() or states.data_ptr() % 16:  # unlike any that StateCache makes
        states = states.clone(memory_format=torch.contiguous_format)
    scale = key_dim**-0.5 if scale is None else scale
    log_decay = None if log_decay is None else log_decay.expand(batch, length, heads)
    problem = LinearInputs(
        q, k, v, states, log_decay, cu_seqlens, scale, normalize, eps, qk_l2norm, beta
    )
    denominator = states.new_empty(batch, heads, length) if normalize else None
    outputs = LinearOutputs(v.new_empty(v.shape), states, denominator)
    path.recur(step, problem, outputs)
    if states is not buffer:
        buffer.copy_(states)
    return outputs.out


def _convolve(
    history: Tensor,
    next_positions: Tensor,
    fault: Tensor,
    x: Tensor,
    weight: Tensor,
    positions: Tensor,
    rows: Tensor | None,
    cu_seqlens: Tensor | None,
    backend: str,
    last_stamps: Tensor | None = None,
    stamps: Tensor | None = None,
) -> Tensor:
    obstacle = attention_obstacle(history.dtype, x.shape[1], 1)
    index = Index(positions, rows, None, cu_seqlens, stamps)
    path, step = _prepare(Progress(next_positions, last_stamps), fault, index, backend, obstacle)
    y: Tensor = x.new_zeros(x.shape) if step is None else path.convolve(history, step, x, weight)
    return y


def _copy_rows(
    states: Tensor,
    next_positions: Tensor,
    fault: Tensor,
    source: Tensor,
    target: Tensor,
    history: Tensor | None,
    history_positions: Tensor | None,
    last_stamps: Tensor | None = None,
    history_stamps: Tensor | None = None,
) -> None:
    source, target = kv_ops.screen_copy(as_store(len(states), fault), source, target)
    for buffer in (states, next_positions, history, history_positions, last_stamps, history_stamps):
        if buffer is not None:
            buffer[target] = buffer[source]


def _refusals(
    fault: Tensor,
    next_positions: list[Tensor],
    last_stamps: list[Tensor],
    positions: Tensor,
    rows: Tensor | None,
    cu_seqlens: Tensor | None,
    stamps: Tensor | None,
    backend: str,
) -> Tensor:
    """`[sequences, layers]`: which sequences each layer would refuse. They have as many rows."""
    index = Index(positions, rows, None, cu_seqlens, stamps)
    path: ModuleType = gathered
    if kv_ops.raises_at_once(fault.device):
        path = sliced
    elif positions.numel() == 0 or index.sequences == 0:
        return positions.new_zeros(index.sequences, len(next_positions), dtype=torch.bool)
    elif use_triton(backend, fault.device, None):
        path = import_module("safeops_kernels.state.passes")
    progress = list(map(Progress, next_positions, last_stamps))
    refused: Tensor = path.refusals(as_store(len(next_positions[0]), fault), index, progress)
    return refused


def _like_refusals(fault: Tensor, layers: list[Tensor], _: list[Tensor], *index: Tensor) -> Tensor:
    sequences = Index(index[0], cu_seqlens=index[2]).sequences
    return fault.new_empty(sequences, len(layers), dtype=torch.bool)


def _like(place: int) -> Callable[..., Tensor]:
    return lambda *arguments: arguments[place].new_empty(arguments[place].shape)


_PROGRESS = ["next_positions", "fault", "last_stamps"]
recur = define_mutating_op("state_recur", _recur, _like(5), ["states", *_PROGRESS])
convolve = define_mutating_op("state_convolve", _convolve, _like(3), ["history", *_PROGRESS])
copy_rows = define_mutating_op(
    "state_copy_rows",
    _copy_rows,
    lambda *_: None,
    ["states", *_PROGRESS, "history", "history_positions", "history_stamps"],
)
refusals = define_mutating_op("state_refusals", _refusals, _like_refusals, ["fault"])
