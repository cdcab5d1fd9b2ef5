"""flash-linear-attention 0.6's operators, with its arguments, defaults and state shapes.

They all run `linear_attention`, which picks its own algorithm. So fla's chunk, fused_chunk and
fused_recurrent forms differ here only in their arguments.
"""

import torch
from torch import Tensor

from safeops._checks import FLOAT_DTYPES, check_tensor
from safeops.linear import linear_attention
from safeops.linear.ops import state_shape
from safeops_kernels.linear.problem import state_dtype

__all__ = [
    "chunk_linear_attn",
    "chunk_retention",
    "chunk_simple_gla",
    "fused_chunk_linear_attn",
    "fused_chunk_simple_gla",
    "fused_recurrent_linear_attn",
    "fused_recurrent_simple_gla",
]

# With normalize, fla keeps the sum of keys apart: ([N, H, K, V], [N, 1, H, K]).
State = Tensor | tuple[Tensor | None, Tensor | None] | None


def _check_tokens(q: Tensor, k: Tensor, v: Tensor) -> None:
    for name, x in (("q", q), ("k", k), ("v", v)):
        check_tensor(name, x, FLOAT_DTYPES)
    if not (q.ndim == v.ndim == 4 and k.shape == q.shape and v.shape[:3] == q.shape[:3]):
        raise ValueError(
            "q and k must be [batch, time, heads, key_dim] and v [batch, time, heads, value_dim], "
            f"got {list(q.shape)}, {list(k.shape)} and {list(v.shape)}."
        )


def _state_shape(q: Tensor, v: Tensor, cu_seqlens: Tensor | None) -> tuple[int, int, int, int]:
    if cu_seqlens is not None:
        check_tensor("cu_seqlens", cu_seqlens, (torch.int32, torch.int64))
    return state_shape(q, v, False, False, cu_seqlens)


def _widened(name: str, state: Tensor, shape: tuple[int, ...], q: Tensor) -> Tensor:
    """fla takes a state in any dtype."""
    check_tensor(name, state, FLOAT_DTYPES)
    if state.shape != shape:
        raise ValueError(f"{name} must be {list(shape)} for this call, got {list(state.shape)}.")
    return state.to(state_dtype(q))


def _join(state: State, q: Tensor, v: Tensor, cu_seqlens: Tensor | None) -> Tensor | None:
    products, keys = state if isinstance(state, tuple) else (state, None)
    if products is None and keys is None:
        return None
    count, heads, key_dim, _ = shape = _state_shape(q, v, cu_seqlens)
    keys_shape = count, 1, heads, key_dim
    products = q.new_zeros(shape) if products is None else products
    keys = q.new_zeros(keys_shape) if keys is None else keys
    products = _widened("initial_state[0]", products, shape, q)
    keys = _widened("initial_state[1]", keys, keys_shape, q)
    return torch.cat([products, keys[:, 0, :, :, None]], dim=3)


def _refuse_unserved(reverse: bool, out: Tensor | None) -> None:
    if reverse:
        raise NotImplementedError(
            "reverse=True isn't served. Flip each sequence in time, and flip the output back."
        )
    if out is not None:
        raise NotImplementedError("out= isn't served. Copy the result with out.copy_().")


def chunk_linear_attn(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    scale: float | None = None,
    initial_state: State = None,
    output_final_state: bool = False,
    normalize: bool = True,
    cu_seqlens: Tensor | None = None,
) -> tuple[Tensor, State]:
    """With normalize the state is a pair, whose sum of keys fla returns even if not asked to."""
    if not normalize:
        if isinstance(initial_state, tuple):
            raise TypeError("initial_state must be one tensor unless normalize=True, got a tuple.")
        return chunk_simple_gla(
            q, k, v, None, None, scale, initial_state, output_final_state, cu_seqlens=cu_seqlens
        )
    _check_tokens(q, k, v)
    out, state = linear_attention(
        *(q, k, v),
        scale=scale,
        initial_state=_join(initial_state, q, v, cu_seqlens),
        output_final_state=True,
        normalize=True,
        cu_seqlens=cu_seqlens,
    )
    assert state is not None
    products = state[..., :-1].contiguous() if output_final_state else None
    return out, (products, state[:, None, :, :, -1].contiguous())


fused_chunk_linear_attn = chunk_linear_attn


def fused_recurrent_linear_attn(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    scale: float | None = None,
    initial_state: State = None,
    output_final_state: bool = False,
    reverse: bool = False,
    normalize: bool = False,
    cu_seqlens: Tensor | None = None,
    out: Tensor | None = None,
) -> tuple[Tensor, State]:
    """Unlike the other two forms, and as in fla, it doesn't normalize by default."""
    _refuse_unserved(reverse, out)
    return chunk_linear_attn(
        q, k, v, scale, initial_state, output_final_state, normalize, cu_seqlens
    )


def chunk_simple_gla(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor | None = None,
    g_gamma: Tensor | None = None,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
    cu_seqlens_cpu: Tensor | None = None,
    *,
    chunk_size: int | None = None,
) -> tuple[Tensor, Tensor | None]:
    """g is a log decay for each token, and g_gamma one for each head.

    cu_seqlens_cpu and chunk_size only tune fla, and have no effect here.
    """
    if g is not None and g_gamma is not None:
        raise ValueError("Pass g or g_gamma, not both.")
    _check_tokens(q, k, v)
    if initial_state is not None:
        count, heads, *sides = _state_shape(q, v, cu_seqlens)
        shape = count, heads, *(reversed(sides) if state_v_first else sides)
        initial_state = _widened("initial_state", initial_state, shape, q)
        initial_state = initial_state.mT if state_v_first else initial_state
    out, state = linear_attention(
        *(q, k, v),
        scale=scale,
        initial_state=initial_state,
        output_final_state=output_final_state,
        log_decay=g_gamma if g is None else g,
        cu_seqlens=cu_seqlens,
    )
    return out, state.mT.contiguous() if state_v_first and state is not None else state


def fused_chunk_simple_gla(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor | None = None,
    g_gamma: Tensor | None = None,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    cu_seqlens: Tensor | None = None,
) -> tuple[Tensor, Tensor | None]:
    return chunk_simple_gla(
        q, k, v, g, g_gamma, scale, initial_state, output_final_state, False, cu_seqlens
    )


def fused_recurrent_simple_gla(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor | None = None,
    g_gamma: Tensor | None = None,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    reverse: bool = False,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
    out: Tensor | None = None,
) -> tuple[Tensor, Tensor | None]:
    _refuse_unserved(reverse, out)
    return chunk_simple_gla(
        q, k, v, g, g_gamma, scale, initial_state, output_final_state, state_v_first, cu_seqlens
    )


def chunk_retention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    cu_seqlens: Tensor | None = None,
    *,
    chunk_size: int | None = None,
) -> tuple[Tensor, Tensor | None]:
    """Head h keeps `1 − 2 ** (−5 − h)` of its state at each token."""
    _check_tokens(q, k, v)
    heads = torch.arange(q.shape[2], dtype=state_dtype(q), device=q.device)
    g_gamma = torch.log1p(-torch.exp2(-5 - heads))
    return chunk_simple_gla(
        q, k, v, None, g_gamma, scale, initial_state, output_final_state, False, cu_seqlens
    )
