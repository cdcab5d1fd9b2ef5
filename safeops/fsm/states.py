"""Starts a scan from each row's initial state, which may be no state."""

from collections.abc import Callable

import torch
from torch import Tensor

from safeops_kernels.args import FIELD, MarkerMachine, TableMachine, TokenBatch

WordScan = Callable[[Tensor, Tensor], Tensor]  # steps [B, T] and fields [B], to fields [B, T]


def check_states(machine: TableMachine | MarkerMachine, state: Tensor | None) -> None:
    """Raise, where the values can be read without a sync."""
    if state is None or not state.is_cpu or torch.compiler.is_compiling():
        return
    if (wrong := state[(state < 0) | (state >= machine.states)]).numel() > 0:
        raise ValueError(
            f"The states to continue from must be from 0 to {machine.states - 1}, got "
            f"{wrong.unique()[:8].tolist()}. Pass what this machine returned for the tokens before."
        )


def from_initial(
    machine: TableMachine | MarkerMachine, rows: TokenBatch, run: Callable[[Tensor], Tensor]
) -> Tensor:
    """`run(states)`, with −1 throughout each row that had no state to start from."""
    if rows.state is None:
        start = rows.tokens.new_full(rows.tokens.shape[:1], machine.start, dtype=torch.int32)
        return run(start).contiguous()
    clamped = rows.state.clamp(0, machine.states - 1)
    return torch.where((clamped == rows.state)[:, None], run(clamped.int()), -1).contiguous()


def by_words(
    machine: TableMachine | MarkerMachine, rows: TokenBatch, steps: Tensor, scan: WordScan
) -> Tensor:
    # Times 13 / 64 divides a field by 5, several times faster than a CPU's division.
    return from_initial(machine, rows, lambda state: scan(steps, state * FIELD) * 13 >> 6)
