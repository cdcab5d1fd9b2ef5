"""The definition, token by token in float64. Tests and benchmarks check against it.

Its buffers are [rows, positions, heads, dim]: it knows nothing of pages, rings or packing.
A latent cache's values are `keys[..., :value_dim]`.
"""

import torch
from torch import Tensor


def write(buffer: Tensor, new: Tensor, positions: Tensor, rows: Tensor) -> None:
    """Store keys or values [batch, time, heads, dim] at positions [batch, time]."""
    for sequence, row in enumerate(rows.tolist()):
        for token, position in enumerate(positions[sequence].tolist()):
            if position >= 0:
                buffer[row, position] = new[sequence, token]


def through_fp8(x: Tensor) -> Tensor:
    """What an fp8 cache keeps of x: each vector, rounded with its largest entry scaled to 448."""
    scale = (x.float().abs().amax(-1, keepdim=True) * (1 / 448)).clamp(min=2.0**-126)
    return (x.float() / scale).to(torch.float8_e4m3fn).double() * scale.double()


def attend(
    keys: Tensor,
    values: Tensor,
    q: Tensor,
    positions: Tensor,
    rows: Tensor,
    scale: float | None = None,
    *,
    window: int | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
) -> Tensor:
    """Attention of q [batch, time, heads, dim] at positions [batch, time]."""
    scale = q.shape[3] ** -0.5 if scale is None else scale
    group = q.shape[2] // keys.shape[2]
    out = q.new_zeros(*q.shape[:3], values.shape[3], dtype=torch.float64)
    for sequence, row in enumerate(rows.tolist()):
        for token, position in enumerate(positions[sequence].tolist()):
            if position < 0:
                continue
            seen = slice(0 if window is None else max(0, position + 1 - window), position + 1)
            k, v = (x[row, seen].double().repeat_interleave(group, dim=1) for x in (keys, values))
            scores = scale * (k * q[sequence, token].double()).sum(-1)
            if softcap is not None:
                scores = softcap * torch.tanh(scores / softcap)
            if sinks is not None:
                scores = torch.cat([scores, sinks.double()[None]])
            out[sequence, token] = (scores.softmax(0)[: len(v), :, None] * v).sum(0)
    return out
