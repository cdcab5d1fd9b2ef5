"""A gated delta layer's decode step on a StateCache, from its projections to its gated norm."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from safeops._compat import constant, is_plain
from safeops._ops import define_op
from safeops._plans import planned
from safeops.cache import CacheIndex, StateCache, backends, validate_host
from safeops.cache.no_backward import detached, refuse_gradients
from safeops.cache.ops import state_pool
from safeops.fused.choice import check_shape, on_kernels
from safeops.fused.gates import check_gates
from safeops_kernels.args import (
    DeltaLayerStep,
    GatedNorm,
    Gates,
    Index,
    Progress,
    StateStep,
    Unconvolved,
)


class Buffers(NamedTuple):
    states: Tensor
    next_positions: Tensor
    last_stamps: Tensor
    history: Tensor
    history_positions: Tensor
    history_stamps: Tensor
    fault: Tensor


def may_step(cache: StateCache, index: CacheIndex | Tensor, length: int) -> bool:
    """Whether this is a plain decode step, on the kernels."""
    if length != 1 or (isinstance(index, CacheIndex) and index.cu_seqlens is not None):
        return False
    states, history = cache.states, cache.history
    if history is None or cache.normalize or states.dtype != torch.float32:
        return False
    return (
        on_kernels(cache.backend, states, *states.shape[2:])
        and is_plain(cache, StateCache)
        and states.is_contiguous()
        and history.is_contiguous()
    )


def can_step(
    cache: StateCache, index: CacheIndex | Tensor, tokens: Unconvolved, value_heads: int
) -> bool:
    """Whether the tokens also fit the cache. Any other call, or a bad one, goes part by part."""
    q, _, v, weight, _, _ = tokens
    if not may_step(cache, index, v.shape[1]) or cache.history is None:
        return False
    _, heads, key_dim, value_dim = cache.states.shape
    return (
        on_kernels(cache.backend, v)
        and cache.states.device == v.device
        and (heads, heads * value_dim, 0) == (value_heads, v.shape[2], q.shape[2] % key_dim)
        and heads % (q.shape[2] // key_dim) == 0
        and cache.history.shape[1:] == (weight.shape[1] - 1, 2 * q.shape[2] + v.shape[2])
    )


def _detached(record: Any) -> Any:
    return type(record)(*[detached(x) if isinstance(x, Tensor) else x for x in record])


def step_layer(cache: StateCache, index: CacheIndex | Tensor, step: DeltaLayerStep) -> Tensor:
    """`[batch, 1, value_heads, value_dim]`, for a call that `can_step`.

    The norm's gate comes last, and its weight is the same for every head.
    """
    tokens, gates, norm = step
    sources = *tokens, *gates[:4], norm.norm_weight, norm.gate
    found, buffers = cache._step_buffers(index, tokens.v.shape[0])
    if torch.is_grad_enabled():
        tokens, gates, norm = _detached(tokens), _detached(gates), _detached(norm)
    gates, norm = gates._replace(floor=constant(gates.floor)), norm._replace(eps=constant(norm.eps))
    out = _step(Buffers(*buffers), found, tokens, gates, norm)
    return refuse_gradients(out, *sources)


def _new_result(buffers: Buffers, index: Index, tokens: Unconvolved, *rest: object) -> Tensor:
    _, heads, _, value_dim = buffers.states.shape
    return tokens.v.new_empty(tokens.v.shape[0], 1, heads, value_dim)


@define_op(
    "state_step_layer(Tensor(a0!) states, Tensor(a1!) next_positions, Tensor(a2!) last_stamps, "
    "Tensor(a3!) history, Tensor(a4!) history_positions, Tensor(a5!) history_stamps, "
    "Tensor(a6!) fault, Tensor positions, Tensor? rows, Tensor? stamps, Tensor q, Tensor k, "
    "Tensor v, Tensor q_weight, Tensor k_weight, Tensor v_weight, Tensor step, Tensor log_rate, "
    "Tensor step_bias, Tensor beta_logit, int beta_limit, Tensor norm_weight, float eps, "
    "Tensor gate, float? floor=None, bool sigmoid=False) -> Tensor",
    fake=_new_result,
)
@planned
def _step(
    buffers: Buffers, index: Index, tokens: Unconvolved, gates: Gates, norm: GatedNorm
) -> Tensor:
    from safeops_kernels.cache import launch

    y, reach = _new_result(buffers, index, tokens), buffers.history.shape[1]
    check_shape("key projection", tokens.k, *tokens.q.shape)
    for x, weight in zip(tokens[:3], tokens[3:], strict=True):
        check_shape("convolution weight", weight, x.shape[2], reach + 1)
    channels = buffers.states.shape[2:3] if gates.step.ndim == 4 else ()
    check_gates(gates, *y.shape[:3], *channels)
    check_shape("norm weight", norm.norm_weight, y.shape[3])
    check_shape("output gate", norm.gate, *y.shape)
    pool = state_pool(len(buffers.states), buffers.fault)
    of_state = Progress(buffers.next_positions, buffers.last_stamps)
    of_history = Progress(buffers.history_positions, buffers.history_stamps)
    if backends.raises_at_once(buffers.fault.device):  # in Triton's interpreter
        for progress in of_history, of_state:
            validate_host.check_progress(pool, progress, validate_host.validate(pool, index))
    step = StateStep(pool, index, of_state, of_history)
    launch.step_layer(step, buffers.states, buffers.history, DeltaLayerStep(tokens, gates, norm), y)
    return y
