"""The operators with no decay, which may normalize."""

import torch
from torch import Tensor

from safeops._backend import without_autocast
from safeops.fla.common import check_tokens, plain_state_shape, promoted, refuse_unserved, widened
from safeops.fla.gla import chunk_simple_gla
from safeops.linear.api import attend
from safeops.linear.ops import Call

# With normalize, fla keeps the sum of keys apart: ([N, H, K, V], [N, 1, H, K]).
State = Tensor | tuple[Tensor | None, Tensor | None] | None


def _join(state: State, call: Call) -> Tensor | None:
    """fla's pair as one state, whose last column is the sum of keys."""
    products, keys = state if isinstance(state, tuple) else (state, None)
    if products is None and keys is None:
        return None
    count, heads, key_dim, _ = shape = plain_state_shape(call)
    q, keys_shape = call.q, (count, 1, heads, key_dim)
    products = q.new_zeros(shape) if products is None else products
    keys = q.new_zeros(keys_shape) if keys is None else keys
    products = widened("initial_state[0]", products, shape, q)
    keys = widened("initial_state[1]", keys, keys_shape, q)
    return torch.cat([products, keys[:, 0, :, :, None]], dim=3)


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
    check_tokens(q, k, v)
    call = promoted(Call(q, k, v, scale=scale, cu_seqlens=cu_seqlens, normalize=True))
    call = call._replace(initial_state=_join(initial_state, call), output_final_state=True)
    with without_autocast(q.device):
        out, state = attend(call)
    assert state is not None
    products = state[..., :-1].contiguous() if output_final_state else None
    return out.to(q.dtype), (products, state[:, None, :, :, -1].contiguous())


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
    refuse_unserved(reverse, out)
    return chunk_linear_attn(
        q, k, v, scale, initial_state, output_final_state, normalize, cu_seqlens
    )
