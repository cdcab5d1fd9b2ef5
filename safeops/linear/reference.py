"""The definition, token by token in float64. Tests and benchmarks check against it."""

import torch
from torch import Tensor


def linear_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    initial_state: Tensor | None = None,
    scale: float | None = None,
) -> tuple[Tensor, Tensor]:
    """Out and the final state, for [batch, time, heads, dim] inputs."""
    q, k, v = q.double(), k.double(), v.double()
    batch, _, heads, key_dim = q.shape
    scale = key_dim**-0.5 if scale is None else scale
    state = q.new_zeros(batch, heads, key_dim, v.shape[3])
    if initial_state is not None:
        state = initial_state.double()

    outs = [v[:, :0]]
    for q_t, k_t, v_t in zip(q.unbind(1), k.unbind(1), v.unbind(1), strict=True):
        state = state + k_t[..., :, None] * v_t[..., None, :]
        outs.append(scale * (q_t[..., None, :] @ state).transpose(1, 2))
    return torch.cat(outs, dim=1), state
