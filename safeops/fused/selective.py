"""Mamba-1's selective scan, whose decay differs for each channel and each entry of its state.

    h ← exp(dt · rate) · h + dt · x · B        y = Σ h · C

That is linear attention with a head for each channel. But its `log_decay` would be
`[batch, time, channels, state_dim]`, so here the decay is formed one token at a time.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from safeops._backend import Backend
from safeops._ops import define_op
from safeops._plans import planned
from safeops._varlen import sequence_ids
from safeops.cache import CacheIndex, StateCache, backends
from safeops.cache.no_backward import detached, refuse_gradients
from safeops.cache.ops import is_empty, state_backend, state_pool
from safeops.fused.choice import check_shape, on_kernels
from safeops.loops import scan
from safeops_kernels.args import (
    Index,
    LinearInputs,
    LinearOutputs,
    Progress,
    SelectiveInputs,
    StateStep,
)
from safeops_kernels.common.hardware import cdiv
from safeops_kernels.limits import attention_obstacle

CHECKPOINT_TOKENS = 64  # A Python loop keeps one state in so many for its backward pass.


def _step(rate: Tensor, h: Tensor, token: tuple[Any, ...]) -> tuple[Tensor, Tensor]:
    """h is `[batch, groups, channels, state_dim]`, and rate is like one row of it."""
    x, dt, B, C, starts = token
    if starts is not None:
        h = torch.where(starts[:, None, None, None], 0.0, h)
    h = torch.exp(dt[..., None] * rate) * h + (dt * x)[..., None] * B[:, :, None]
    return h, (h * C[:, :, None]).sum(3)


def _scan(rate: Tensor, backend: Backend, h: Tensor, *tokens: Any) -> tuple[Tensor, Tensor]:
    return scan(lambda h, token: _step(rate, h, token), h, tokens, dim=1, backend=backend)


def _by_group(x: Tensor, groups: int) -> Tensor:
    return x.reshape(*x.shape[:2], groups, -1)


def selective_scan(
    inputs: SelectiveInputs, state: Tensor | None, starts: Tensor | None, backend: Backend
) -> tuple[Tensor, Tensor]:
    """y, like dt, and the last state, `[batch, channels, state_dim]`.

    Args:
        starts: `[batch, time]`, true for each token that begins from a state of zeros.
    """
    x, dt, B, C, rate = inputs
    _check(inputs)
    (batch, length, groups, size), channels = B.shape, x.shape[2]
    rate = rate.reshape(groups, -1, size)
    shape = batch, *rate.shape
    h = dt.new_zeros(shape) if state is None else state.reshape(shape).to(dt.dtype)
    tokens = _by_group(x, groups), _by_group(dt, groups), B, C, starts
    if torch.compiler.is_compiling():
        h, y = _scan(rate, backend, h, *tokens)
    elif length > 1 and on_kernels(backend, x, size):  # Eagerly, "auto" is a Python loop.
        h, y = _scan(rate, "triton", h, *tokens)
    else:
        run, pieces = partial(_scan, rate, "torch"), []
        if torch.is_grad_enabled() and length > CHECKPOINT_TOKENS:
            run = partial(checkpoint, run, use_reentrant=False)
        for piece in zip(*(_pieces(each, length) for each in tokens), strict=True):
            h, y = run(h, *piece)
            pieces.append(y)
        y = torch.cat(pieces, 1)
    return y.flatten(2), h.reshape(batch, channels, size)


def _pieces(x: Tensor | None, length: int) -> Any:
    count = max(cdiv(length, CHECKPOINT_TOKENS), 1)
    return [None] * count if x is None else x.split(CHECKPOINT_TOKENS, 1)


def _check(inputs: SelectiveInputs) -> None:
    x, dt, B, C, rate = inputs
    check_shape("step projection", dt, *x.shape)
    check_shape("B projection", B, *x.shape[:2], B.shape[2], rate.shape[1])
    check_shape("C projection", C, *B.shape)
    check_shape("decay rate", rate, x.shape[2] // B.shape[2] * B.shape[2], B.shape[3])


def selective_scan_on_cache(
    cache: StateCache, index: CacheIndex | Tensor, inputs: SelectiveInputs
) -> Tensor:
    """y, from states of `[rows, channels, state_dim, 1]`. Padding gives zeros."""
    _check(inputs)
    found, (states, next_positions, last_stamps, *_, fault) = cache._step_buffers(
        index, *inputs.x.shape[:2]
    )
    check_shape("states", states, len(states), inputs.x.shape[2], inputs.rate.shape[1], 1)
    progress, plain = Progress(next_positions, last_stamps), SelectiveInputs(*map(detached, inputs))
    return refuse_gradients(
        _on_cache(states, progress, fault, found, plain, cache.backend), *inputs
    )


@define_op(
    "state_selective_scan(Tensor(a0!) states, Tensor(a1!) next_positions, Tensor(a2!) last_stamps, "
    "Tensor(a3!) fault, Tensor positions, Tensor? rows, Tensor? cu_seqlens, Tensor? stamps, "
    "Tensor x, Tensor dt, Tensor B, Tensor C, Tensor rate, str backend) -> Tensor",
    fake=lambda states, progress, fault, index, inputs, backend: states.new_empty(inputs.x.shape),
)
@planned
def _on_cache(
    states: Tensor,
    progress: Progress,
    fault: Tensor,
    index: Index,
    inputs: SelectiveInputs,
    backend: str,
) -> Tensor:
    (x, dt, B, C, rate), step = inputs, StateStep(state_pool(len(states), fault), index, progress)
    chosen = state_backend(step, backend, attention_obstacle(x.dtype, x.shape[1], B.shape[3], 1))
    if is_empty(index):
        return states.new_zeros(x.shape)
    y = states.new_empty(x.shape)
    if backends.is_triton(chosen):
        from safeops_kernels.cache import launch

        launch.selective_scan(step, states, inputs, y)
    else:  # A back end finds each sequence's state, and zeroes the padding's x and dt.
        tokens = LinearInputs(C, B, x[..., None], states, dt, index.cu_seqlens, 1, False, 0, False)
        chosen.recur(step, partial(_loop, rate), tokens, LinearOutputs(y[..., None], states, None))
    return y


def _loop(rate: Tensor, inputs: LinearInputs, outputs: LinearOutputs) -> None:
    """The scan as a forward pass of linear attention's, whose `log_decay` holds dt."""
    (C, B, x, initial, dt, cu_seqlens), (y, final, _) = inputs[:6], outputs
    assert initial is not None and dt is not None and final is not None  # noqa: PT018
    _, length, groups, size = B.shape
    rate = rate.reshape(groups, -1, size)
    tokens = _by_group(x, groups), _by_group(dt, groups), B, C, None
    h = initial.reshape(-1, *rate.shape)
    if cu_seqlens is None:
        h, out = _scan(rate, "torch", h, *tokens)
    else:
        owners = sequence_ids(cu_seqlens, length).clamp(max=len(h) - 1)
        h, out = h.clone(), dt.new_empty(tokens[1].shape)
        for t, owner in enumerate(owners.split(1)):
            h[owner], out[:, t] = _step(rate, h[owner], (*(x[:, t] for x in tokens[:4]), None))
    y.copy_(out.reshape(y.shape))
    final.copy_(h.reshape(final.shape))
