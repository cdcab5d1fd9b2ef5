"""A machine of any size in PyTorch, in O(log T) tensor operations.

Rows are cut into blocks. Walking each block from every state makes it one step of a machine with
far shorter rows. Running that machine gives the state in which each block starts, and then all
blocks are walked side by side.
"""

from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from safeops_kernels.args import TableMachine, TokenBatch

# On a CPU, this many take as long as starting an operation. A batch that would need more at each
# token is quicker to walk straight through.
LOOKUPS_PER_OPERATION = 4096


class Steps(NamedTuple):
    """Tensors of one shape, with time on the last axis, or on the first once cut into blocks."""

    places: Tensor  # where each token's step starts in the flat table
    mask: Tensor | None = None
    reset: Tensor | None = None


def _walk(table: Tensor, start: int, steps: Steps, t: int, states: Tensor) -> Tensor:
    if steps.reset is not None:
        states = torch.where(steps.reset[t], start, states)
    places = steps.places[t] + states
    following = table.index_select(0, places.reshape(-1)).view(places.shape)
    return following if steps.mask is None else torch.where(steps.mask[t], following, states)


def _cut(x: Tensor, block: int) -> Tensor:
    """[B, T] as [block, B, blocks]."""
    x = pad(x, (0, -x.shape[1] % block)) if x.shape[1] % block else x
    return x.reshape(len(x), -1, block).permute(2, 0, 1).contiguous()


def _scan(table: Tensor, start: int, steps: Steps, state: Tensor) -> Tensor:
    """The states [B, T] after each step, for a table `[classes, states]`."""
    (batch, length), count = steps.places.shape, table.shape[1]
    block = min(count, length)  # so that summaries take no more room than tokens
    if table.is_cpu and batch * count > LOOKUPS_PER_OPERATION:
        block = length
    steps = Steps._make(None if x is None else _cut(x, block) for x in steps)
    walk, states = partial(_walk, table.reshape(-1), start), state[:, None]
    if length > block:
        leading = Steps._make(None if x is None else x[:, :, :-1] for x in steps)
        outcomes = torch.arange(count, dtype=torch.int32, device=state.device)[:, None, None]
        for t in range(block):
            outcomes = walk(leading, t, outcomes)
        summaries = outcomes.permute(1, 2, 0).flatten(0, 1)
        classes = torch.arange(len(summaries), device=state.device).view(batch, -1)
        exits = _scan(summaries, start, Steps(_places(classes, summaries)), state)
        states = torch.cat([states, exits], dim=1)
    history = []
    for t in range(block):
        history.append(states := walk(steps, t, states))
    return torch.stack(history, dim=2).view(batch, -1)[:, :length]


def _places(classes: Tensor, table: Tensor) -> Tensor:
    return classes.to(torch.int32 if table.numel() < 2**31 else torch.int64) * table.shape[1]


def scan(machine: TableMachine, rows: TokenBatch, classes: Tensor, state: Tensor) -> Tensor:
    table = machine.transitions.T
    steps = Steps(_places(classes, table), rows.mask, rows.reset)
    return _scan(table, machine.start, steps, state).int()
