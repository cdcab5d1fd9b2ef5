"""The public function: checks and defaults."""

import torch
from torch import Tensor

from safeops._backend import Backend, autocast_dtype, check_backend
from safeops._checks import (
    FLOAT_DTYPES,
    check_device,
    check_eps,
    check_scale,
    check_tensor,
    refuse_forward_mode,
)
from safeops._compat import constant, is_dtensor, is_exporting
from safeops._varlen import check_cu_seqlens
from safeops.linear import ops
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
        log_decay: `[value_heads]` or `[batch, time, value_heads]`, at most 0. `-inf` forgets all.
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
    given = scale, initial_state, log_decay, normalize, eps, head_first, backend, beta, cu_seqlens
    q, k, v = check_arguments(q, k, v, *given)
    if any(map(is_dtensor, (q, k, v, initial_state, log_decay, beta, cu_seqlens))):
        from safeops.distributed.rules import sharded_linear_attention

        tensors = {"q": q, "k": k, "v": v, "initial_state": initial_state, "log_decay": log_decay}
        options = {"scale": scale, "output_final_state": output_final_state, "eps": eps}
        modes = {"normalize": normalize, "qk_l2norm": qk_l2norm, "head_first": head_first}
        return sharded_linear_attention(
            tensors | {"beta": beta}, cu_seqlens, {**options, **modes, "backend": backend}
        )
    keep_systems = _trains_delta_kernels(backend, q, k, v, initial_state, log_decay, beta=beta)
    out, final_state, _, _ = ops.forward(
        *(q, k, v, initial_state, constant(scale), output_final_state, head_first, backend),
        *(log_decay, normalize, constant(eps), qk_l2norm, cu_seqlens, beta, keep_systems),
    )
    return out, final_state if output_final_state else None


def _trains_delta_kernels(
    backend: Backend, q: Tensor, *others: Tensor | None, beta: Tensor | None
) -> bool:
    if beta is None or q.dtype == torch.float64 or not torch.is_grad_enabled() or is_exporting():
        return False
    on_kernels = backend == "triton" or (backend == "auto" and q.is_cuda)
    return on_kernels and any(x is not None and x.requires_grad for x in (q, beta, *others))


def check_arguments(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    scale: float | None,
    initial_state: Tensor | None,
    log_decay: Tensor | None,
    normalize: bool,
    eps: float,
    head_first: bool,
    backend: Backend,
    beta: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns q, k and v as autocast has them."""
    check_backend(backend)
    refuse_forward_mode("linear_attention")
    q, k, v = prepare_tokens(q, k, v, scale, log_decay, beta, normalize, eps, bool(head_first))
    if cu_seqlens is not None:
        check_cu_seqlens(cu_seqlens, q.shape[0], "q", q.device)
    if initial_state is not None:
        shape = ops.state_shape(q, v, head_first, normalize, cu_seqlens)
        _check_state(initial_state, q, shape, normalize)
    return q, k, v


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
    for name, x in (("q", q), ("k", k), ("v", v)):
        check_tensor(name, x, FLOAT_DTYPES)
        check_device(name, x, "q", q.device)
    if (dtype := autocast_dtype(q.device)) is not None:
        q, k, v = (x if x.dtype == torch.float64 else x.to(dtype) for x in (q, k, v))
    if not q.dtype == k.dtype == v.dtype:
        raise TypeError(
            f"q, k and v must have one dtype, got {q.dtype}, {k.dtype} and {v.dtype}. "
            "Convert them with .to()."
        )
    _check_shapes(q, k, v, head_first)
    if log_decay is not None:
        _check_log_decay(log_decay, v, bool(head_first))
    if beta is not None:
        _check_beta(beta, v, bool(head_first), normalize)
    return q, k, v


def _check_shapes(q: Tensor, k: Tensor, v: Tensor, head_first: bool | None) -> None:
    if head_first:
        axes, hint = "batch, heads, time", "For [batch, time, heads, dim] inputs drop head_first."
    else:
        axes, cure = "batch, time, heads", "head_first=True"
        cure = "x.transpose(1, 2)" if head_first is None else cure
        hint = f"For [batch, heads, time, dim] inputs pass {cure}."
    if q.ndim != 4:
        raise ValueError(f"q must be [{axes}, key_dim], got {list(q.shape)}.")
    if k.shape != q.shape:
        raise ValueError(
            f"k must be [{axes}, key_dim] = {list(q.shape)} like q, got {list(k.shape)}. {hint}"
        )
    time, head = (2, 1) if head_first else (1, 2)
    if (
        v.ndim != 4
        or (v.shape[0], v.shape[time]) != (q.shape[0], q.shape[time])
        or (v.shape[head] % q.shape[head] if q.shape[head] else v.shape[head]) != 0
        or v.shape[head] < q.shape[head]
    ):
        raise ValueError(
            f"v must be [{axes}, value_dim], starting {list(q.shape[:3])} like q or with a "
            f"multiple of its heads, got {list(v.shape)}. {hint}"
        )
    if q.shape[3] == 0 or v.shape[3] == 0:
        raise ValueError(
            f"key_dim and value_dim must be at least 1, got {q.shape[3]} and {v.shape[3]}."
        )


def _check_log_decay(log_decay: Tensor, v: Tensor, head_first: bool) -> None:
    check_tensor("log_decay", log_decay, FLOAT_DTYPES)
    check_device("log_decay", log_decay, "q", v.device)
    heads = v.shape[1 if head_first else 2]
    if log_decay.shape != ((heads,) if log_decay.ndim == 1 else v.shape[:3]):
        axes = "batch, value_heads, time" if head_first else "batch, time, value_heads"
        raise ValueError(
            f"log_decay must be [value_heads] = [{heads}] or [{axes}] = {list(v.shape[:3])}, "
            f"got {list(log_decay.shape)}. There is no decay for each key dimension."
        )


def _check_beta(beta: Tensor, v: Tensor, head_first: bool, normalize: bool) -> None:
    check_tensor("beta", beta, FLOAT_DTYPES)
    check_device("beta", beta, "q", v.device)
    if beta.shape != v.shape[:3]:
        axes = "batch, value_heads, time" if head_first else "batch, time, value_heads"
        raise ValueError(f"beta must be [{axes}] = {list(v.shape[:3])}, got {list(beta.shape)}.")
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
