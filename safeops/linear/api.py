"""The public function: checks and defaults."""

import torch
from torch import Size, Tensor

from safeops._backend import Backend, as_autocast, autocast_dtype, check_backend
from safeops._checks import (
    FLOAT_DTYPES,
    check_device,
    check_eps,
    check_scale,
    check_switch,
    check_tensor,
    refuse_forward_mode,
)
from safeops._compat import constant, is_dtensor, is_exporting
from safeops._plans import planned
from safeops._varlen import check_cu_seqlens
from safeops.linear import ops
from safeops.linear.ops import Call
from safeops_kernels.args import state_dtype


def linear_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    log_decay: Tensor | None = None,
    beta: Tensor | None = None,
    normalize: bool = False,
    eps: float = 1e-10,
    qk_l2norm: bool = False,
    cu_seqlens: Tensor | None = None,
    head_first: bool = False,
    backend: Backend = "auto",
) -> tuple[Tensor, Tensor | None]:
    """Causal linear attention: `S ← exp(log_decay_t) · S + k_t v_tᵀ`, `out_t = scale · Sᵀ q_t`.

    Args:
        q, k: `[batch, time, heads, key_dim]`, with any strides.
        v: `[batch, time, value_heads, value_dim]`, in the same dtype. value_heads is a multiple
            of heads, and neighbouring value heads share a head of q and k.
        scale: Defaults to `key_dim ** -0.5`.
        initial_state: `[sequences, value_heads, key_dim, value_dim]` in float32 (float64 for
            float64 inputs). Defaults to zeros.
        output_final_state: Also return the state after each sequence's last token.
        log_decay: At most 0, and `-inf` forgets all. It is `[value_heads]`, `[batch, time,
            value_heads]`, or for each row of the state `[batch, time, value_heads, key_dim]`.
        beta: `[batch, time, value_heads]`, for the delta rule: write `beta_t · (v_t − Sᵀ k_t)` in
            place of v_t. It is stable while `beta_t · ‖k_t‖²` is from 0 to 2.
        normalize: Divide by `scale · q_t·z + eps`, where z is the decayed sum of keys. The state
            holds z as an extra last column.
        qk_l2norm: First replace q and k by `x / sqrt(sum(x²) + 1e-6)`.
        cu_seqlens: `[sequences + 1]`, the offsets of sequences packed into a batch of 1.
        head_first: The time and head axes of q, k, v, the gates and out are swapped.
        backend: "auto" picks Triton on CUDA within the kernels' limits, and PyTorch otherwise.

    Returns:
        `out`, shaped like v, and the final state or None. They are DTensors if the inputs are.

    >>> q = k = v = torch.ones(1, 3, 1, 1)
    >>> out, state = linear_attention(q, k, v, output_final_state=True)
    >>> out.flatten().tolist(), state.item()
    ([1.0, 2.0, 3.0], 3.0)
    """
    call = Call(
        q,
        k,
        v,
        initial_state=initial_state,
        log_decay=log_decay,
        beta=beta,
        cu_seqlens=cu_seqlens,
        scale=scale,
        eps=eps,
        output_final_state=output_final_state,
        normalize=normalize,
        qk_l2norm=qk_l2norm,
        head_first=head_first,
        backend=backend,
    )
    return attend(call)


@planned
def attend(call: Call) -> tuple[Tensor, Tensor | None]:
    """`linear_attention`, for callers that hold its arguments as a record."""
    call = check_call(call)
    tensors = call.q, call.k, call.v, call.initial_state, call.log_decay, call.beta, call.cu_seqlens
    if any(map(is_dtensor, tensors)):
        from safeops.linear.sharded import attend_dtensors  # DTensor is slow to import

        return attend_dtensors(attend, call)
    if torch.compiler.is_compiling():
        call = call._replace(scale=constant(call.scale), eps=constant(call.eps))
    out, final_state, _, _ = ops.forward(call, _trains_delta_kernels(call, tensors))
    return out, final_state if call.output_final_state else None


def _trains_delta_kernels(call: Call, tensors: tuple[Tensor | None, ...]) -> bool:
    """Whether the forward pass should keep its WY buffer for the backward one."""
    if call.beta is None or not torch.is_grad_enabled():
        return False
    if call.log_decay is not None and call.log_decay.ndim == 4:
        return False  # That buffer is as large as q, k, v and out together, so it is made again.
    if call.q.dtype == torch.float64 or is_exporting():
        return False
    on_kernels = call.backend == "triton" or (call.backend == "auto" and call.q.is_cuda)
    return on_kernels and any(x is not None and x.requires_grad for x in tensors)


def check_call(call: Call) -> Call:
    """The same call, with q, k and v as autocast has them."""
    check_backend(call.backend)
    refuse_forward_mode("linear_attention")
    for name in "output_final_state", "normalize", "qk_l2norm", "head_first":
        check_switch(name, getattr(call, name))
    q, k, v = prepare_tokens(
        call.q,
        call.k,
        call.v,
        scale=call.scale,
        log_decay=call.log_decay,
        beta=call.beta,
        normalize=call.normalize,
        eps=call.eps,
        head_first=bool(call.head_first),
    )
    if call.cu_seqlens is not None:
        check_cu_seqlens(call.cu_seqlens, q.shape[0], "q", q.device)
    if call.initial_state is not None:
        _check_state(call.initial_state, q, ops.state_shape(call), call.normalize)
    if call.q.dtype == call.k.dtype == call.v.dtype == q.dtype:
        return call
    return call._replace(q=q, k=k, v=v)


def prepare_tokens(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    scale: float | None,
    log_decay: Tensor | None,
    beta: Tensor | None,
    normalize: bool,
    eps: float,
    head_first: bool | None,
) -> tuple[Tensor, Tensor, Tensor]:
    """q, k and v as autocast has them. `head_first` is None where the caller has no such option."""
    check_scale(scale)
    check_eps(eps)
    check_tensor("q", q, FLOAT_DTYPES)
    device = q.device
    _check_float("k", k, device)
    _check_float("v", v, device)
    if (dtype := autocast_dtype(device)) is not None:
        q, k, v = (as_autocast(x, dtype) for x in (q, k, v))
    if not q.dtype == k.dtype == v.dtype:
        raise TypeError(
            f"q, k and v must have one dtype, got {q.dtype}, {k.dtype} and {v.dtype}. "
            "Convert them with .to()."
        )
    v_shape = v.shape
    _check_shapes(q.shape, k.shape, v_shape, head_first)
    if log_decay is not None:
        _check_float("log_decay", log_decay, device)
        _check_decay_shape(log_decay.shape, v_shape, q.shape[3], head_first)
    if beta is not None:
        _check_float("beta", beta, device)
        _check_beta(beta.shape, v_shape, head_first, normalize)
    return q, k, v


def _check_float(name: str, x: Tensor, device: torch.device) -> None:
    check_tensor(name, x, FLOAT_DTYPES)
    check_device(name, x, "q", device)


def _axes(head_first: bool | None, heads: str = "heads") -> str:
    return f"batch, {heads}, time" if head_first else f"batch, time, {heads}"


def _layout_hint(head_first: bool | None) -> str:
    if head_first:
        return "For [batch, time, heads, dim] inputs drop head_first."
    cure = "x.transpose(1, 2)" if head_first is None else "head_first=True"
    return f"For [batch, heads, time, dim] inputs pass {cure}."


def _check_shapes(q: Size, k: Size, v: Size, head_first: bool | None) -> None:
    if len(q) != 4:
        raise ValueError(f"q must be [{_axes(head_first)}, key_dim], got {list(q)}.")
    if k != q:
        raise ValueError(
            f"k must be [{_axes(head_first)}, key_dim] = {list(q)} like q, got {list(k)}. "
            f"{_layout_hint(head_first)}"
        )
    time, head = (2, 1) if head_first else (1, 2)
    if (
        len(v) != 4
        or (v[0], v[time]) != (q[0], q[time])
        or (v[head] % q[head] if q[head] else v[head]) != 0
        or v[head] < q[head]
    ):
        raise ValueError(
            f"v must be [{_axes(head_first)}, value_dim], starting {list(q[:3])} like q or with a "
            f"multiple of its heads, got {list(v)}. {_layout_hint(head_first)}"
        )
    if q[3] == 0 or v[3] == 0:
        raise ValueError(f"key_dim and value_dim must be at least 1, got {q[3]} and {v[3]}.")


def _check_decay_shape(shape: Size, v: Size, key_dim: int, head_first: bool | None) -> None:
    heads, by_channel = v[1 if head_first else 2], (v[0], v[1], v[2], key_dim)
    if shape != ((heads,) if len(shape) == 1 else by_channel[: max(len(shape), 3)]):
        axes = _axes(head_first, "value_heads")
        raise ValueError(
            f"log_decay must be [value_heads] = [{heads}], [{axes}] = {list(v[:3])} or "
            f"[{axes}, key_dim] = {list(by_channel)}, got {list(shape)}."
        )


def _check_beta(shape: Size, v: Size, head_first: bool | None, normalize: bool) -> None:
    if shape != (v[0], v[1], v[2]):
        axes = _axes(head_first, "value_heads")
        raise ValueError(f"beta must be [{axes}] = {list(v[:3])}, got {list(shape)}.")
    if normalize:
        raise ValueError(
            "The delta rule has no sum of keys to divide by, so beta can't go with normalize=True. "
            "Use qk_l2norm=True instead."
        )


def _check_state(state: Tensor, q: Tensor, expected: tuple[int, ...], normalize: bool) -> None:
    check_tensor("initial_state", state, [state_dtype(q)])
    check_device("initial_state", state, "q", q.device)
    if state.shape != expected:
        axes = f"sequences, value_heads, key_dim, value_dim{' + 1' if normalize else ''}"
        raise ValueError(
            f"initial_state must be [{axes}] = {list(expected)}, got {list(state.shape)}. "
            "Pass the final state of the tokens before, from a call with the same normalize."
        )
