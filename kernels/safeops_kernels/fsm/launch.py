"""Chooses the kernels for a machine."""

from torch import Tensor

from safeops_kernels.args import MOST_PACKED_STATES, MarkerMachine, TableMachine, TokenBatch
from safeops_kernels.common import hardware
from safeops_kernels.fsm import packed, walks


def run(machine: TableMachine | MarkerMachine, rows: TokenBatch, outputs: list[Tensor]) -> None:
    """Fill the outputs, which are contiguous and not empty."""
    with hardware.device_of(rows.tokens):
        if isinstance(machine, TableMachine) and machine.states > MOST_PACKED_STATES:
            walks.run(machine, rows, outputs[0])
        else:
            packed.run(machine, rows, outputs)
