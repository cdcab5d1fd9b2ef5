"""The registered ops: they allocate the results, and have a back end fill them.

An op can't return None, so a result that nobody wants is an empty tensor. The schemas
call the delta rule's WY buffer `systems`.
"""

import warnings
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from safeops._backend import Backend, use_triton
from safeops._ops import define_op, no_second_derivative, save_records, saved_records
from safeops._plans import forgo_plan, planned
from safeops._varlen import check_offsets
from safeops.linear import torch_chunk
from safeops_kernels.args import LinearGradients, LinearInputs, LinearOutputs, state_dtype
from safeops_kernels.delta.configs import GATES, wy_bytes
from safeops_kernels.limits import attention_obstacle

MOST_PLAUSIBLE_HEADS = 256


class Call(NamedTuple):
    """The arguments of `linear_attention`, in the user's layout."""

    q: Tensor
    k: Tensor
    v: Tensor
    initial_state: Tensor | None = None
    log_decay: Tensor | None = None
    beta: Tensor | None = None
    cu_seqlens: Tensor | None = None
    scale: float | None = None
    eps: float = 1e-10
    output_final_state: bool = False
    normalize: bool = False
    qk_l2norm: bool = False
    head_first: bool = False
    backend: Backend = "auto"
    # Never read. The WY buffer's size depends on it, so it must be in the key of torch's on-disk
    # cache of compiled graphs, which outlives an upgrade.
    wy_gates: int = GATES


class Saved(NamedTuple):
    """The results that the backward pass needs: two with normalize, and one with beta."""

    out: Tensor | None = None
    denominator: Tensor | None = None
    systems: Tensor | None = None


class LinearBackend(Protocol):
    """Each function fills in its last argument. There is at least one token."""

    def forward(self, inputs: LinearInputs, outputs: LinearOutputs) -> None: ...

    def backward(
        self,
        inputs: LinearInputs,
        outputs: LinearOutputs | None,  # the forward pass's, given only with normalize
        d_out: Tensor,
        d_final: Tensor | None,
        gradients: LinearGradients,
    ) -> None: ...


def triton_backend(inputs: LinearInputs) -> LinearBackend:
    """Imported on first use, because Triton is optional and slow to import."""
    if inputs.decays_by_channel:
        from safeops_kernels.delta.channel import launch as channel

        return channel
    if inputs.beta is not None:
        from safeops_kernels.delta import launch as delta

        return delta
    from safeops_kernels.linear import launch as linear

    return linear


def _select_backend(inputs: LinearInputs, backend: str) -> LinearBackend | None:
    """None if no sequence has a token."""
    (_, length, _, key_dim), v, cu_seqlens = inputs.q.shape, inputs.v, inputs.cu_seqlens
    if cu_seqlens is not None and cu_seqlens.is_cpu:
        check_offsets(cu_seqlens, length)
    obstacle = attention_obstacle(v.dtype, length, key_dim, v.shape[3])
    on_triton = use_triton(backend, v.device, obstacle)
    if v.numel() == 0 or (cu_seqlens is not None and cu_seqlens.shape[0] == 1):
        return None
    return triton_backend(inputs) if on_triton else torch_chunk


def state_shape(call: Call) -> tuple[int, int, int, int]:
    (batch, _, _, key_dim), v_shape = call.q.shape, call.v.shape
    count = batch if call.cu_seqlens is None else call.cu_seqlens.shape[0] - 1
    heads = v_shape[1 if call.head_first else 2]
    return count, heads, key_dim, v_shape[3] + (1 if call.normalize else 0)


def _time_first(x: Tensor, head_first: bool) -> Tensor:
    return x.transpose(1, 2) if head_first and x.ndim > 2 else x


def _contiguous(x: Tensor | None) -> Tensor | None:
    return None if x is None else x.contiguous()


def _new_like(x: Tensor) -> Tensor:
    return torch.empty_like(x, memory_format=torch.contiguous_format)


def _as_inputs(call: Call) -> LinearInputs:
    """What a back end takes: time comes first, and defaults are filled in."""
    q, k, v, log_decay, beta = call.q, call.k, call.v, call.log_decay, call.beta
    if call.head_first:
        q, k, v = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
        log_decay = None if log_decay is None else _time_first(log_decay, True)
        beta = None if beta is None else _time_first(beta, True)
    if log_decay is not None and log_decay.ndim == 1:
        log_decay = log_decay.expand(v.shape[:3])
    state, cu_seqlens = _contiguous(call.initial_state), call.cu_seqlens
    scale = q.shape[3] ** -0.5 if call.scale is None else float(call.scale)
    normalize, eps, qk_l2norm = bool(call.normalize), float(call.eps), bool(call.qk_l2norm)
    return LinearInputs(
        q, k, v, state, log_decay, cu_seqlens, scale, normalize, eps, qk_l2norm, beta
    )


def _pass_through(state: Tensor | None, target: Tensor | None, results: tuple[Tensor, ...]) -> None:
    """With no tokens, the state or its gradient is unchanged, and all else is zeros."""
    for x in results:
        x.zero_()
    if target is not None and state is not None:
        target.copy_(state)


def _new_gradients(
    d_out: Tensor, d_final: Tensor | None, call: Call, saved: Saved, decay_needs_gradient: bool
) -> tuple[Tensor, ...]:
    log_decay = call.log_decay if decay_needs_gradient else None
    sources = call.q, call.k, call.v, call.initial_state, log_decay, call.beta
    return tuple(call.q.new_empty(0) if x is None else _new_like(x) for x in sources)


@define_op(
    "linear_attention_backward(Tensor d_out, Tensor? d_final, Tensor q, Tensor k, Tensor v, "
    "Tensor? initial_state, float? scale, bool head_first, str backend, Tensor? log_decay=None, "
    "bool decay_needs_gradient=False, Tensor? out=None, Tensor? denominator=None, "
    "float eps=1e-10, bool qk_l2norm=False, Tensor? cu_seqlens=None, Tensor? beta=None, "
    "Tensor? systems=None) -> (Tensor, Tensor, Tensor, Tensor, Tensor, Tensor)",
    fake=_new_gradients,
    backward=no_second_derivative("linear_attention"),
)
@planned
def backward(
    d_out: Tensor, d_final: Tensor | None, call: Call, saved: Saved, decay_needs_gradient: bool
) -> tuple[Tensor, ...]:
    return find_gradients(d_out, d_final, call, saved, decay_needs_gradient)


def find_gradients(
    d_out: Tensor,
    d_final: Tensor | None,
    call: Call,
    saved: Saved,
    decay_needs_gradient: bool,
    *,
    owns_v: bool = False,
) -> tuple[Tensor, ...]:
    """The gradients of q, k, v, initial_state, log_decay and beta."""
    inputs = _as_inputs(call)
    inputs = inputs._replace(normalize=saved.out is not None, wy=saved.systems, owns_v=owns_v)
    backend, swapped = _select_backend(inputs, call.backend), call.head_first
    results = _new_gradients(d_out, d_final, call, saved, decay_needs_gradient)
    dq, dk, dv, d_initial, d_log_decay, d_beta = results
    gradients = LinearGradients(
        q=_time_first(dq, swapped),
        k=_time_first(dk, swapped),
        v=_time_first(dv, swapped),
        initial_state=None if call.initial_state is None else d_initial,
        log_decay=_time_first(d_log_decay, swapped) if decay_needs_gradient else None,
        beta=None if call.beta is None else _time_first(d_beta, swapped),
    )
    if backend is None:
        _pass_through(d_final, gradients.initial_state, results)
        return results
    outputs = None
    if saved.out is not None:
        outputs = LinearOutputs(
            _time_first(saved.out, swapped), None, _contiguous(saved.denominator)
        )
    backend.backward(inputs, outputs, _time_first(d_out, swapped), _contiguous(d_final), gradients)
    return results


def _save(ctx: Any, results: tuple[Tensor, ...], call: Call, keep_systems: bool) -> None:
    out, _, denominator, systems = results
    saved = Saved(out, denominator) if call.normalize else Saved()
    save_records(ctx, call, saved._replace(systems=systems if keep_systems else None))
    ctx.decay_needs_gradient = call.log_decay is not None and call.log_decay.requires_grad
    ctx.mark_non_differentiable(denominator)
    ctx.set_materialize_grads(False)


def _differentiate(
    ctx: Any, d_out: Tensor | None, d_final: Tensor | None, *_: None
) -> dict[str, Tensor | None]:
    call, saved = saved_records(ctx)
    dq, dk, dv, d_initial, d_log_decay, d_beta = backward(
        torch.zeros_like(call.v) if d_out is None else d_out,
        d_final if call.output_final_state else None,
        call,
        saved,
        ctx.decay_needs_gradient,
    )
    return {
        "q": dq,
        "k": dk,
        "v": dv,
        "initial_state": None if call.initial_state is None else d_initial,
        "log_decay": d_log_decay if ctx.decay_needs_gradient else None,
        "beta": None if call.beta is None else d_beta,
    }


def _new_results(call: Call, keep_systems: bool) -> tuple[Tensor, ...]:
    v, wide = _time_first(call.v, call.head_first), state_dtype(call.v)
    packed = 0 if call.cu_seqlens is None else call.cu_seqlens.shape[0] - 1
    final_state = v.new_empty(state_shape(call) if call.output_final_state else 0, dtype=wide)
    scalars = (v.shape[0], v.shape[2], v.shape[1]) if call.normalize else 0
    systems = v.new_empty(wy_bytes(v, packed) if keep_systems else 0, dtype=torch.uint8)
    return _new_like(call.v), final_state, v.new_empty(scalars, dtype=wide), systems


@define_op(
    "linear_attention(Tensor q, Tensor k, Tensor v, Tensor? initial_state, float? scale, "
    "bool output_final_state, bool head_first, str backend, Tensor? log_decay=None, "
    "bool normalize=False, float eps=1e-10, bool qk_l2norm=False, Tensor? cu_seqlens=None, "
    "Tensor? beta=None, bool keep_systems=False, int wy_gates=4) "
    "-> (Tensor, Tensor, Tensor, Tensor)",
    fake=_new_results,
    setup_context=_save,
    backward=_differentiate,
)
@planned
def forward(call: Call, keep_systems: bool) -> tuple[Tensor, ...]:
    """out and the final state; and for the backward pass, the denominators and the WY buffer."""
    inputs = _as_inputs(call)
    backend, (_, length, heads, _) = _select_backend(inputs, call.backend), inputs.v.shape
    if heads > MOST_PLAUSIBLE_HEADS and length < heads:
        forgo_plan()
        warnings.warn(  # here in the op, because torch.compile can't trace a warning
            f"linear_attention got {heads} heads and only {length} tokens. If those axes are "
            f"swapped, pass head_first={not call.head_first}.",
            stacklevel=1,
        )
    out, final_state, denominator, systems = results = _new_results(call, keep_systems)
    if keep_systems and call.beta is not None and backend is not torch_chunk:
        inputs = inputs._replace(wy=systems)
    elif keep_systems:
        systems.zero_()
    outputs = LinearOutputs(
        _time_first(out, call.head_first),
        final_state if call.output_final_state else None,
        denominator if call.normalize else None,
    )
    if backend is None:
        _pass_through(call.initial_state, outputs.final_state, results)
    else:
        backend.forward(inputs, outputs)
    return results
