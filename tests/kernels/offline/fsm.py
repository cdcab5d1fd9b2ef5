"""Launches that reach every kernel and tile of the token state machines."""

import torch

from safeops.fsm import machine
from safeops_kernels.args import (
    TableMachine,
    TokenBatch,
)
from safeops_kernels.fsm import launch as fsm_passes
from safeops_kernels.fsm import packed

KERNELS = {"_scan_rows", "_summarise_chunks", "_walk"}


def launch_fsm(states, length, *, options=False):
    """The segment machine, or one with tables. `options` adds a state, a mask and resets."""
    tokens = torch.empty(1, length, dtype=torch.int64)
    rows = (
        TokenBatch(tokens, tokens[:, 0].int(), *[tokens.bool()] * 2)
        if options
        else TokenBatch(tokens)
    )
    if states is None:
        described = machine.describe(([0], [], [2, 3]), include_prefix=True)
        fsm_passes.run(described, rows, [tokens.int()] * 2 + [tokens.bool()] * 2)
    else:
        table = torch.empty(4, states, dtype=torch.uint8).T
        fsm_passes.run(TableMachine(table, tokens[0].int(), 0), rows, [tokens.int()])


def launch_all(capability):
    for length in (packed.TILES[0][0], packed.TILES[1][0], 2 * packed.TILES[1][0]):
        launch_fsm(None, length)
    launch_fsm(6, 256, options=True)
    launch_fsm(200, 64, options=True)
