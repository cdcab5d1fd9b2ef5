"""The definition, token by token in float64. Both back ends are tested against it."""

from itertools import pairwise

import torch
from torch import Tensor


def linear_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    initial_state: Tensor | None = None,
    scale: float | None = None,
    *,
    log_decay: Tensor | None = None,
    beta: Tensor | None = None,
    normalize: bool = False,
    eps: float = 1e-10,
    qk_l2norm: bool = False,
    cu_seqlens: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Out and the final state, for [batch, time, heads, dim] inputs."""
    q, k, v = q.double(), k.double(), v.double()
    batch, length, heads, value_dim = v.shape
    scale = q.shape[3] ** -0.5 if scale is None else scale
    decay = (v.new_zeros(()) if log_decay is None else log_decay.double()).exp()
    decay = decay if decay.ndim == 4 else decay.expand(batch, length, heads)[..., None]
    if qk_l2norm:
        q, k = (x / (x.square().sum(3, keepdim=True) + 1e-6).sqrt() for x in (q, k))
    q, k = (x.repeat_interleave(heads // max(1, x.shape[2]), dim=2) for x in (q, k))
    if normalize:
        v = torch.cat([v, torch.ones_like(v[..., :1])], dim=3)

    bounds = [(0, length)] if cu_seqlens is None else list(pairwise(cu_seqlens.tolist()))
    states = q.new_zeros(batch * len(bounds), heads, q.shape[3], v.shape[3])
    if initial_state is not None:
        states = initial_state.double()

    outs, finals = [v[:, :0, :, :value_dim]], [states[:0]]
    betas = [None] * length if beta is None else beta.double().unbind(1)
    tokens = list(zip(q.unbind(1), k.unbind(1), v.unbind(1), decay.unbind(1), betas, strict=True))
    for n, (start, stop) in enumerate(bounds):
        state = states[n * batch : (n + 1) * batch]
        for q_t, k_t, v_t, decay_t, beta_t in tokens[start:stop]:
            state, u = decay_t[..., None] * state, v_t[..., None, :]
            if beta_t is not None:
                u = beta_t[..., None, None] * (u - k_t[..., None, :] @ state)
            state = state + k_t[..., :, None] * u
            out = scale * (q_t[..., None, :] @ state).transpose(1, 2)
            outs.append(out[..., :-1] / (out[..., -1:] + eps) if normalize else out)
        finals.append(state)
    uncovered = v.new_zeros(batch, length + 1 - len(outs), heads, value_dim)
    return torch.cat([*outs, uncovered], dim=1), torch.cat(finals)
