"""The registered ops: they allocate the results, and have a back end fill them.

An op can't return None, so a result that nobody wants is an empty tensor.
"""

import warnings
from functools import cache
from importlib import import_module
from types import ModuleType
from typing import Any, NoReturn

import torch
from torch import Tensor

from safeops._backend import use_triton
from safeops._compat import define_op
from safeops._varlen import check_offsets
from safeops.linear import torch_chunk
from safeops_kernels.args import LinearGradients, LinearInputs, LinearOutputs, state_dtype
from safeops_kernels.delta.systems import most_bytes
from safeops_kernels.limits import attention_obstacle

MOST_PLAUSIBLE_HEADS = 256


def state_shape(
    q: Tensor, v: Tensor, head_first: bool, normalize: bool, cu_seqlens: Tensor | None
) -> tuple[int, int, int, int]:
    count = q.shape[0] if cu_seqlens is None else cu_seqlens.shape[0] - 1
    return count, v.shape[1 if head_first else 2], q.shape[3], v.shape[3] + int(normalize)


def _time_first(x: Tensor, head_first: bool) -> Tensor:
    return x.transpose(1, 2) if head_first and x.ndim > 2 else x


def _contiguous(x: Tensor | None) -> Tensor | None:
    return None if x is None else x.contiguous()


def _new_like(x: Tensor) -> Tensor:
    return torch.empty_like(x, memory_format=torch.contiguous_format)


@cache
def _kernels(delta_rule: bool) -> ModuleType:
    return import_module(f"safeops_kernels.{'delta' if delta_rule else 'linear'}.launch")


def _pose(
    tokens: tuple[Tensor, Tensor, Tensor],
    initial_state: Tensor | None,
    scale: float | None,
    head_first: bool,
    backend: str,
    log_decay: Tensor | None,
    normalize: bool,
    eps: float,
    qk_l2norm: bool,
    cu_seqlens: Tensor | None,
    beta: Tensor | None,
) -> tuple[LinearInputs, ModuleType | None]:
    """The problem and its back end, which is None if no sequence has a token."""
    q, k, v = (x.transpose(1, 2) for x in tokens) if head_first else tokens
    if log_decay is not None:
        log_decay = _time_first(log_decay, head_first).expand(v.shape[:3])
    if cu_seqlens is not None and cu_seqlens.is_cpu:
        check_offsets(cu_seqlens, v.shape[1])
    scale = q.shape[3] ** -0.5 if scale is None else scale
    state = _contiguous(initial_state)
    beta = None if beta is None else _time_first(beta, head_first)
    problem = LinearInputs(
        q, k, v, state, log_decay, cu_seqlens, scale, normalize, eps, qk_l2norm, beta
    )

    obstacle = attention_obstacle(q.dtype, q.shape[1], q.shape[3], v.shape[3])
    on_triton = use_triton(backend, q.device, obstacle)
    if v.numel() == 0 or (cu_seqlens is not None and cu_seqlens.shape[0] == 1):
        return problem, None
    return problem, _kernels(beta is not None) if on_triton else torch_chunk


def _pass_through(state: Tensor | None, target: Tensor | None, *others: Tensor) -> None:
    for x in others:
        x.zero_()
    if target is not None and state is not None:
        target.copy_(state)


def _warn_of_swapped_axes(heads: int, length: int, head_first: bool) -> None:
    # Called as the op runs: torch.compile can't trace a warning.
    if heads > MOST_PLAUSIBLE_HEADS and length < heads:
        warnings.warn(
            f"linear_attention got {heads} heads and only {length} tokens. If those axes are "
            f"swapped, pass head_first={not head_first}.",
            stacklevel=2,
        )


def _new_outputs(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    initial_state: Tensor | None,
    scale: float | None,
    output_final_state: bool,
    head_first: bool,
    backend: str,
    log_decay: Tensor | None = None,
    normalize: bool = False,
    eps: float = 1e-10,
    qk_l2norm: bool = False,
    cu_seqlens: Tensor | None = None,
    beta: Tensor | None = None,
    keep_systems: bool = False,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    shape = state_shape(q, v, head_first, normalize, cu_seqlens) if output_final_state else 0
    scalars = _time_first(v, not head_first).shape[:3] if normalize else 0
    dtype = state_dtype(q)
    packed = 0 if cu_seqlens is None else cu_seqlens.shape[0] - 1
    size = most_bytes(_time_first(v, head_first), packed) if keep_systems else 0
    systems = v.new_empty(size, dtype=torch.uint8)
    return _new_like(v), v.new_empty(shape, dtype=dtype), v.new_empty(scalars, dtype=dtype), systems


def _forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    initial_state: Tensor | None,
    scale: float | None,
    output_final_state: bool,
    head_first: bool,
    backend: str,
    log_decay: Tensor | None = None,
    normalize: bool = False,
    eps: float = 1e-10,
    qk_l2norm: bool = False,
    cu_seqlens: Tensor | None = None,
    beta: Tensor | None = None,
    keep_systems: bool = False,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """out and the final state; and for the backward pass, denominators and solved systems."""
    options = log_decay, normalize, eps, qk_l2norm, cu_seqlens, beta
    problem, path = _pose((q, k, v), initial_state, scale, head_first, backend, *options)
    _warn_of_swapped_axes(problem.v.shape[2], problem.v.shape[1], head_first)
    inputs = q, k, v, initial_state, scale, output_final_state, head_first, backend
    out, final_state, denominator, systems = results = _new_outputs(*inputs, *options, keep_systems)
    if keep_systems and beta is not None and path is not torch_chunk:
        problem = problem._replace(systems=systems)
    elif keep_systems:
        systems.zero_()
    outputs = LinearOutputs(
        _time_first(out, head_first),
        final_state if output_final_state else None,
        denominator if normalize else None,
    )
    if path is None:
        _pass_through(initial_state, outputs.final_state, *results)
    else:
        path.forward(problem, outputs)
    return results


def _new_gradients(
    d_out: Tensor,
    d_final: Tensor | None,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    initial_state: Tensor | None,
    scale: float | None,
    head_first: bool,
    backend: str,
    log_decay: Tensor | None = None,
    decay_needs_gradient: bool = False,
    out: Tensor | None = None,
    denominator: Tensor | None = None,
    eps: float = 1e-10,
    qk_l2norm: bool = False,
    cu_seqlens: Tensor | None = None,
    beta: Tensor | None = None,
    systems: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]:
    dq, dk, dv, d_initial, d_log_decay, d_beta = (
        q.new_empty(0) if x is None else _new_like(x)
        for x in (q, k, v, initial_state, log_decay if decay_needs_gradient else None, beta)
    )
    return dq, dk, dv, d_initial, d_log_decay, d_beta


def _backward(
    d_out: Tensor,
    d_final: Tensor | None,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    initial_state: Tensor | None,
    scale: float | None,
    head_first: bool,
    backend: str,
    log_decay: Tensor | None = None,
    decay_needs_gradient: bool = False,
    out: Tensor | None = None,
    denominator: Tensor | None = None,
    eps: float = 1e-10,
    qk_l2norm: bool = False,
    cu_seqlens: Tensor | None = None,
    beta: Tensor | None = None,
    systems: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]:
    """The gradients of q, k, v, initial_state, log_decay and beta. Pass out only with normalize."""
    options = log_decay, out is not None, eps, qk_l2norm, cu_seqlens, beta
    problem, path = _pose((q, k, v), initial_state, scale, head_first, backend, *options)
    inputs = q, k, v, initial_state, scale, head_first, backend, log_decay
    results = _new_gradients(d_out, d_final, *inputs, decay_needs_gradient, beta=beta)
    dq, dk, dv = (_time_first(x, head_first) for x in results[:3])
    d_initial = None if initial_state is None else results[3]
    d_log_decay = _time_first(results[4], head_first) if decay_needs_gradient else None
    d_beta = None if beta is None else _time_first(results[5], head_first)
    if path is None:
        _pass_through(d_final, d_initial, *results)
        return results
    outputs = None
    if out is not None:
        outputs = LinearOutputs(_time_first(out, head_first), None, _contiguous(denominator))
    gradients = LinearGradients(dq, dk, dv, d_initial, d_log_decay, d_beta)
    problem = problem._replace(systems=systems)
    path.backward(problem, outputs, _time_first(d_out, head_first), _contiguous(d_final), gradients)
    return results


def _save(ctx: Any, inputs: list[Any], output: tuple[Tensor, ...]) -> None:
    q, k, v, initial_state, scale, ctx.has_final_state, head_first, backend = inputs[:8]
    log_decay, normalize, ctx.eps, ctx.qk_l2norm, cu_seqlens, beta, keep_systems = inputs[8:]
    quotient = (output[0], output[2]) if normalize else (None, None)
    systems = output[3] if keep_systems else None
    ctx.save_for_backward(q, k, v, initial_state, log_decay, cu_seqlens, beta, *quotient, systems)
    ctx.options = scale, head_first, backend
    ctx.decay_needs_gradient = log_decay is not None and log_decay.requires_grad
    ctx.mark_non_differentiable(output[2])
    ctx.set_materialize_grads(False)


def _differentiate(
    ctx: Any, d_out: Tensor | None, d_final: Tensor | None, *_: None
) -> tuple[Tensor | None, ...]:
    q, k, v, initial_state, log_decay, cu_seqlens, beta, *quotient, systems = ctx.saved_tensors
    dq, dk, dv, d_initial, d_log_decay, d_beta = backward(
        torch.zeros_like(v) if d_out is None else d_out,
        d_final if ctx.has_final_state else None,
        *(q, k, v, initial_state, *ctx.options, log_decay, ctx.decay_needs_gradient),
        *(*quotient, ctx.eps, ctx.qk_l2norm, cu_seqlens, beta, systems),
    )
    d_initial = None if initial_state is None else d_initial
    d_log_decay = d_log_decay if ctx.decay_needs_gradient else None
    d_beta = None if beta is None else d_beta
    return dq, dk, dv, d_initial, *[None] * 4, d_log_decay, *[None] * 4, d_beta, None


def _refuse(*_: object) -> NoReturn:
    raise NotImplementedError("linear_attention has no second derivative.")


forward = define_op("linear_attention", _forward, _new_outputs, _save, _differentiate)
backward = define_op(
    "linear_attention_backward", _backward, _new_gradients, lambda *_: None, _refuse
)
