"""The definition, token by token in float64. Both back ends are tested against it."""

from itertools import pairwise

import torch
from torch import Tensor


def causal_conv1d(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    activation: str | None = None,
    cu_seqlens: Tensor | None = None,
) -> Tensor:
    x, weight = x.double(), weight.double()
    (batch, length, channels), width = x.shape, weight.shape[1]
    bounds = [(0, length)] if cu_seqlens is None else list(pairwise(cu_seqlens.tolist()))
    ys = [x[:, :0]]
    for start, stop in bounds:
        for t in range(start, stop):
            seen = x[:, max(start, t - width + 1) : t + 1]
            y = (seen * weight[:, width - seen.shape[1] :].T).sum(1, keepdim=True)
            y = y if bias is None else y + bias.double()
            ys.append(y * y.sigmoid() if activation == "silu" else y)
    return torch.cat([*ys, x.new_zeros(batch, length + 1 - len(ys), channels)], 1)
