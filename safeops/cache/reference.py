"""The definition, token by token in float64. Tests and benchmarks check against it."""

import torch
from torch import Tensor


def write(buffer: Tensor, new: Tensor, positions: Tensor, rows: Tensor) -> None:
    """Store keys or values [batch, time, heads, dim] at positions [batch, time]."""
    for sequence, row in enumerate(rows.tolist()):
        for token, position in enumerate(positions[sequence].tolist()):
            if position >= 0:
                buffer[row, position] = new[sequence, token]


def attend(
    keys: Tensor,
    values: Tensor,
    q: Tensor,
    positions: Tensor,
    rows: Tensor,
    scale: float | None = None,
) -> Tensor:
    """Attention of q [batch, time, heads, dim] at positions [batch, time]."""
    scale = q.shape[3] ** -0.5 if scale is None else scale
    group = q.shape[2] // keys.shape[2]
    out = torch.zeros_like(q, dtype=torch.float64)
    for sequence, row in enumerate(rows.tolist()):
        for token, position in enumerate(positions[sequence].tolist()):
            if position >= 0:
                k = keys[row, : position + 1].double().repeat_interleave(group, dim=1)
                v = values[row, : position + 1].double().repeat_interleave(group, dim=1)
                scores = scale * (k * q[sequence, token].double()).sum(-1, keepdim=True)
                out[sequence, token] = (scores.softmax(0) * v).sum(0)
    return out
