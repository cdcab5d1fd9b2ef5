"""The public function: checks and defaults."""

import torch
from torch import Tensor

from safeops._backend import Backend, autocast_dtype, check_backend
from safeops._checks import (
    FLOAT_DTYPES,
    check_device,
    check_scale,
    check_tensor,
    refuse_forward_mode,
)
from safeops.linear import ops


def linear_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    head_first: bool = False,
    backend: Backend = "auto",
) -> tuple[Tensor, Tensor | None]:
    """Causal linear attention. Per head, `S ← S + k_t v_tᵀ` and `out_t = scale · Sᵀ q_t`.

    Args:
        q, k: `[batch, time, heads, key_dim]`, with any strides.
        v: `[batch, time, heads, value_dim]`, in the same dtype.
        scale: Defaults to `key_dim ** -0.5`.
        initial_state: `[batch, heads, key_dim, value_dim]` in float32 (float64 for float64
            inputs). Defaults to zeros.
        output_final_state: Also return the state after the last token.
        head_first: q, k, v and out are `[batch, heads, time, dim]`.
        backend: "auto" picks Triton on CUDA within the kernels' limits, and PyTorch otherwise.

    Returns:
        `out`, shaped like v, and the final state or None.

    >>> q = k = v = torch.ones(1, 3, 1, 1)
    >>> out, state = linear_attention(q, k, v, output_final_state=True)
    >>> out.flatten().tolist(), state.item()
    ([1.0, 2.0, 3.0], 3.0)
    """
    check_backend(backend)
    check_scale(scale)
    refuse_forward_mode("linear_attention")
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
    if initial_state is not None:
        _check_state(initial_state, q, v, head_first)

    out, final_state = ops.forward(
        q, k, v, initial_state, scale, output_final_state, head_first, backend
    )
    return out, final_state if output_final_state else None


def _check_shapes(q: Tensor, k: Tensor, v: Tensor, head_first: bool) -> None:
    if head_first:
        axes, hint = "batch, heads, time", "For [batch, time, heads, dim] inputs drop head_first."
    else:
        axes = "batch, time, heads"
        hint = "For [batch, heads, time, dim] inputs pass head_first=True."
    if q.ndim != 4:
        raise ValueError(f"q must be [{axes}, key_dim], got {list(q.shape)}.")
    if k.shape != q.shape:
        raise ValueError(
            f"k must be [{axes}, key_dim] = {list(q.shape)} like q, got {list(k.shape)}. {hint}"
        )
    if v.ndim != 4 or v.shape[:3] != q.shape[:3]:
        raise ValueError(
            f"v must be [{axes}, value_dim], starting {list(q.shape[:3])} like q, "
            f"got {list(v.shape)}. {hint}"
        )
    if q.shape[3] == 0 or v.shape[3] == 0:
        raise ValueError(
            f"key_dim and value_dim must be at least 1, got {q.shape[3]} and {v.shape[3]}."
        )


def _check_state(state: Tensor, q: Tensor, v: Tensor, head_first: bool) -> None:
    check_tensor("initial_state", state, [ops.state_dtype(q)])
    check_device("initial_state", state, "q", q.device)
    expected = ops.state_shape(q, v, head_first)
    if state.shape != expected:
        raise ValueError(
            f"initial_state must be [batch, heads, key_dim, value_dim] = {list(expected)}, "
            f"got {list(state.shape)}. Pass the final state of the tokens before."
        )
