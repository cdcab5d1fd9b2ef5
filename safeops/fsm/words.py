"""Steps packed into words, as `safeops_kernels.args` describes, in PyTorch."""

import torch
from einops import rearrange
from torch import Tensor
from torch.nn.functional import pad

from safeops_kernels.args import FIELD, FIELD_MASK, TableMachine, TokenBatch, pack_step

BLOCK = 8
# As an int, it would be converted anew at each of a scan's many small operations.
_MASK = torch.tensor(FIELD_MASK, dtype=torch.int32, device="cpu")


def apply(steps: Tensor, fields: Tensor) -> Tensor:
    shifted = steps.bitwise_right_shift(fields)
    return shifted & FIELD_MASK if torch.compiler.is_compiling() else shifted.bitwise_and_(_MASK)


def _places(states: int, like: Tensor) -> Tensor:
    """Every state's field, along a new first axis."""
    places = torch.arange(0, states * FIELD, FIELD, dtype=torch.int32, device=like.device)
    return places.view(-1, *[1] * like.ndim)


def compose(states: int, *steps: Tensor) -> Tensor:
    """These steps, taken in order, as one."""
    outcomes = places = _places(states, steps[0])
    for step in steps:
        outcomes = apply(step, outcomes)
    return (outcomes << places).sum(0, dtype=torch.int32)


def from_tables(machine: TableMachine, rows: TokenBatch, classes: Tensor) -> Tensor:
    """Each token's step, with its mask and reset."""
    table, _, start = machine
    words = (table.int() * FIELD << _places(machine.states, table[0])).sum(0, dtype=torch.int32)
    steps = words.index_select(0, classes.reshape(-1)).view(classes.shape)
    if rows.mask is not None:
        steps = torch.where(rows.mask, steps, pack_step(range(machine.states)))
    if rows.reset is not None:
        following = (steps >> start * FIELD & FIELD_MASK) // FIELD
        steps = torch.where(rows.reset, following * pack_step([1] * machine.states), steps)
    return steps


def scan(states: int, steps: Tensor, fields: Tensor) -> Tensor:
    """The fields after each of steps [B, T], in linear work and O(log T) tensor operations.

    Each block of steps is composed into one. Scanning those gives the state in which each block
    starts, and then all blocks run side by side.
    """
    length = steps.shape[1]
    if length <= BLOCK:
        return _run(steps.T, fields).T
    columns = rearrange(pad(steps, (0, -length % BLOCK)), "b (n c) -> c b n", c=BLOCK).contiguous()
    composed = compose(states, *columns[:, :, :-1])  # no block starts from the last one's outcome
    starts = torch.cat([fields[:, None], scan(states, composed, fields)], dim=1)
    return rearrange(_run(columns, starts), "c b n -> b (n c)")[:, :length]


def _run(columns: Tensor, fields: Tensor) -> Tensor:
    return torch.stack([fields := apply(column, fields) for column in columns])
