"""Launches that reach every kernel and tile of the token state machines."""

import torch

from safeops.fsm.ops import Markers, marker_machine
from safeops_kernels.args import TableMachine, TokenBatch
from safeops_kernels.fsm import launch

KERNELS = {"fsm_packed_scan", "fsm_chunk_compose", "fsm_chunk_walk"}


def launch_markers(length):
    machine = marker_machine(Markers([0], [], [2, 3], include_prefix=True))
    launch.run_marker_machine(machine, TokenBatch(torch.empty(1, length, dtype=torch.int64)))


def launch_table(states, length):
    tokens = torch.empty(1, length, dtype=torch.int64)
    table = torch.empty(4, states, dtype=torch.uint8 if states <= 256 else torch.int16).T
    batch = TokenBatch(tokens, state=tokens[:, 0].int(), mask=tokens.bool(), reset=tokens.bool())
    launch.run_table_machine(TableMachine(table, tokens[0].int(), start=0), batch)


def launch_all(capability):
    (short, _), (long, _), _ = launch.PACKED_TILES
    for length in (short, long, 2 * long):
        launch_markers(length)
    launch_table(states=6, length=256)
    launch_table(states=200, length=64)
    launch_table(states=30_000, length=64)
