"""Two ways to run packed steps [B, T] from starting fields [B], in PyTorch."""

import torch
from einops import rearrange
from torch import Tensor
from torch.nn.functional import pad

from safeops import _compat
from safeops.fsm.machine import FIELD, STATES, apply

BLOCK = 8


def blocked(steps: Tensor, fields: Tensor) -> Tensor:
    """Linear work in O(log T) tensor operations.

    Each block of steps is composed into one. Scanning those gives the state in which each block
    starts, and then all blocks run side by side.
    """
    length = steps.shape[1]
    if length <= BLOCK:
        return _run(steps.T, fields).T
    columns = rearrange(pad(steps, (0, -length % BLOCK)), "b (n c) -> c b n", c=BLOCK).contiguous()

    places = torch.arange(0, STATES * FIELD, FIELD, dtype=steps.dtype, device=steps.device)
    outcomes = places = places[:, None, None]
    for column in columns[:, :, :-1]:  # no block starts from the last one's outcome
        outcomes = apply(column, outcomes)
    composed = (outcomes << places).sum(0, dtype=steps.dtype)

    starts = torch.cat([fields[:, None], blocked(composed, fields)], dim=1)
    return rearrange(_run(columns, starts), "c b n -> b (n c)")[:, :length]


def _run(columns: Tensor, fields: Tensor) -> Tensor:
    history = []
    for column in columns:
        fields = apply(column, fields)
        history.append(fields)
    return torch.stack(history)


def _scan_step(fields: Tensor, steps: Tensor) -> tuple[Tensor, Tensor]:
    fields = apply(steps, fields)
    return fields, fields.clone()  # the operator refuses outputs that alias


def sequential(steps: Tensor, fields: Tensor) -> Tensor:
    """One token at a time, through torch's scan operator."""
    return _compat.scan(_scan_step, fields, steps.T.contiguous())[1].T
