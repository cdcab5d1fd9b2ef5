"""The registered ops. Both are made of one primitive, a sweep over time.

With S_t the state after token t, and G_t = dS_final / scale + Σ_{s ≥ t} q_s do_sᵀ:

    out_t = scale · S_tᵀ q_t     sweep(q, k, v)     from S_0
    dq_t  = scale · S_t do_t     sweep(do, v, k)    from S_0ᵀ
    dk_t  = scale · G_t v_t      sweep(v, do, q)    backward in time, from dS_finalᵀ / scale
    dv_t  = scale · G_tᵀ k_t     sweep(k, q, do)    backward in time, from dS_final / scale

The last one ends in dS_0 / scale. So the backward pass stores nothing but the inputs, uses no
atomics, and gives the same bits every time.
"""

import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from safeops._backend import use_triton
from safeops.linear import chunked
from safeops_kernels.limits import attention_obstacle

MOST_PLAUSIBLE_HEADS = 256
SMALLEST_DIVISOR = 2.0**-40


def state_dtype(q: Tensor) -> torch.dtype:
    return torch.float64 if q.dtype == torch.float64 else torch.float32


def state_shape(q: Tensor, v: Tensor, head_first: bool) -> tuple[int, int, int, int]:
    return q.shape[0], q.shape[1 if head_first else 2], q.shape[3], v.shape[3]


def _new_state(q: Tensor, v: Tensor, head_first: bool, wanted: bool) -> Tensor:
    """An op can't return None, so a state that nobody wants is an empty tensor."""
    return q.new_empty(state_shape(q, v, head_first) if wanted else 0, dtype=state_dtype(q))


def _choose_sweep(q: Tensor, v: Tensor, head_first: bool, backend: str) -> Callable[..., None]:
    obstacle = attention_obstacle(q.dtype, q.shape[2 if head_first else 1], q.shape[3], v.shape[3])
    if use_triton(backend, q.device, obstacle) and q.numel() > 0:
        from safeops_kernels.linear import sweep

        return sweep
    return chunked.sweep


def _heads_first(head_first: bool, *tensors: Tensor) -> list[Tensor]:
    return [x if head_first else x.transpose(1, 2) for x in tensors]


def _transposed(state: Tensor | None) -> Tensor | None:
    return None if state is None else state.mT


def _warn_of_swapped_axes(heads: int, length: int, head_first: bool) -> None:
    # Called as the op runs: torch.compile can't trace a warning.
    if heads > MOST_PLAUSIBLE_HEADS and length < heads:
        warnings.warn(
            f"linear_attention got {heads} heads and only {length} tokens. If those axes are "
            f"swapped, pass head_first={not head_first}.",
            stacklevel=2,
        )


@torch.library.custom_op("safeops::linear_attention", mutates_args=())
def forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    initial_state: Tensor | None,
    scale: float | None,
    output_final_state: bool,
    head_first: bool,
    backend: str,
) -> tuple[Tensor, Tensor]:
    sweep = _choose_sweep(q, v, head_first, backend)
    out, final_state = v.new_empty(v.shape), _new_state(q, v, head_first, output_final_state)
    q, k, v, o = _heads_first(head_first, q, k, v, out)
    _warn_of_swapped_axes(q.shape[1], q.shape[2], head_first)
    scale = q.shape[3] ** -0.5 if scale is None else scale
    last = final_state if output_final_state else None
    sweep(q, k, v, o, initial_state, last, scale=scale, reverse=False)
    return out, final_state


@forward.register_fake
def _(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    initial_state: Tensor | None,
    scale: float | None,
    output_final_state: bool,
    head_first: bool,
    backend: str,
) -> tuple[Tensor, Tensor]:
    return v.new_empty(v.shape), _new_state(q, v, head_first, output_final_state)


def _new_gradients(
    q: Tensor, k: Tensor, v: Tensor, initial_state: Tensor | None, head_first: bool
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    d_initial = _new_state(q, v, head_first, initial_state is not None)
    return q.new_empty(q.shape), k.new_empty(k.shape), v.new_empty(v.shape), d_initial


@torch.library.custom_op("safeops::linear_attention_backward", mutates_args=())
def backward(
    d_out: Tensor,
    d_final: Tensor | None,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    initial_state: Tensor | None,
    scale: float | None,
    head_first: bool,
    backend: str,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    sweep = _choose_sweep(q, v, head_first, backend)
    gradients = _new_gradients(q, k, v, initial_state, head_first)
    scale = q.shape[3] ** -0.5 if scale is None else scale
    if abs(scale) < SMALLEST_DIVISOR:
        d_out, scale = d_out * scale, 1.0
    q, k, v, do, dq, dk, dv = _heads_first(head_first, q, k, v, d_out, *gradients[:3])
    g_first = None if d_final is None else d_final / scale
    g_last = None if initial_state is None else gradients[3]

    sweep(do, v, k, dq, _transposed(initial_state), None, scale=scale, reverse=False)
    sweep(v, do, q, dk, _transposed(g_first), None, scale=scale, reverse=True)
    sweep(k, q, do, dv, g_first, g_last, scale=scale, reverse=True)
    if g_last is not None:
        g_last *= scale
    return gradients


@backward.register_fake
def _(
    d_out: Tensor,
    d_final: Tensor | None,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    initial_state: Tensor | None,
    scale: float | None,
    head_first: bool,
    backend: str,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    return _new_gradients(q, k, v, initial_state, head_first)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    q, k, v, initial_state, scale, ctx.has_final_state, head_first, backend = inputs
    ctx.save_for_backward(q, k, v, initial_state)
    ctx.options = scale, head_first, backend


def _differentiate(ctx: Any, d_out: Tensor, d_final: Tensor) -> tuple[Tensor | None, ...]:
    q, k, v, initial_state = ctx.saved_tensors
    dq, dk, dv, d_initial = backward(
        d_out, d_final if ctx.has_final_state else None, q, k, v, initial_state, *ctx.options
    )
    return dq, dk, dv, None if initial_state is None else d_initial, None, None, None, None


forward.register_autograd(_differentiate, setup_context=_save)
