"""What depends on a token's place in its sequence: rotary angles, and a convolution's reach."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from safeops.nn.layer import widened


def positions_in(x: Tensor, cu_seqlens: Tensor | None) -> Tensor:
    """`[time]`, from 0 in each sequence. Tokens past the last offset count as one more."""
    tokens = torch.arange(x.shape[1], device=x.device)
    if cu_seqlens is None:
        return tokens
    offsets = cu_seqlens.long().contiguous()
    sequence = torch.searchsorted(offsets, tokens, right=True) - 1
    return tokens - offsets[sequence.clamp(min=0)].clamp(min=0).minimum(tokens)


def rotate(tensors: list[Tensor], positions: Tensor, base: float) -> list[Tensor]:
    """Rotary embedding of `[batch, time, heads, dim]`, which pairs entries i and i + dim / 2."""
    half, dtype = tensors[0].shape[3] // 2, torch.promote_types(tensors[0].dtype, torch.float32)
    # No table is kept, so there is no longest position, and none to fill after `to_empty`.
    frequencies = base ** (torch.arange(half, dtype=dtype, device=positions.device) / -half)
    angles = positions[..., None, None] * frequencies
    cos, sin = angles.cos(), angles.sin()
    halves = [(x[..., :half], x[..., half:]) for x in tensors]
    return [torch.cat([a * cos - b * sin, b * cos + a * sin], 3).to(a.dtype) for a, b in halves]


def convolve(x: Tensor, weight: Tensor, positions: Tensor | None) -> Tensor:
    """`StateCache.convolve` of whole sequences. Given their positions, it restarts at each 0."""
    length, held = x.shape[1], weight.shape[1] - 1
    padded, taps = pad(x, (0, 0, held, 0)), widened(weight).T
    y = x * taps[held]
    for back in range(1, held + 1):
        earlier = padded[:, held - back : held - back + length]
        if positions is not None:
            earlier = earlier.where(positions[..., None] >= back, 0)
        y = torch.addcmul(y, earlier, taps[held - back])
    return y.to(x.dtype)
