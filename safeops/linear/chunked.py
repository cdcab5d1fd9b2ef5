"""The PyTorch path: the sweep of `safeops_kernels.linear`, one chunk of all heads at a time."""

import torch
from torch import Tensor

from safeops._backend import without_autocast

CHUNK = 64


def sweep(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    first_state: Tensor | None,
    last_state: Tensor | None,
    *,
    scale: float,
    reverse: bool,
) -> None:
    """Fill `out` and `last_state`. Tokens are [B, H, T, ·], states [B, H, K, V]; any strides."""
    batch, heads, length, key_dim = q.shape
    dtype = torch.promote_types(q.dtype, torch.float32)
    state = q.new_zeros(batch * heads, key_dim, v.shape[3], dtype=dtype)
    if first_state is not None:
        state.copy_(first_state.flatten(0, 1))

    starts = range(0, length, CHUNK)
    with without_autocast(q.device):
        for start in reversed(starts) if reverse else starts:
            chunk = slice(start, start + CHUNK)
            q_chunk, k_chunk, v_chunk = (x[:, :, chunk].to(dtype).flatten(0, 1) for x in (q, k, v))
            scores = q_chunk @ k_chunk.mT
            scores = scores.triu_() if reverse else scores.tril_()
            result = (q_chunk @ state).baddbmm_(scores, v_chunk).mul_(scale)
            out[:, :, chunk] = result.view(batch, heads, *result.shape[1:])
            state.baddbmm_(k_chunk.mT, v_chunk)
    if last_state is not None:
        last_state.copy_(state.view(last_state.shape))
