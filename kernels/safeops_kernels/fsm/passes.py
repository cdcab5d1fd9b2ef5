"""Chooses the kernels for a machine."""

from torch import Tensor

from safeops_kernels import hardware
from safeops_kernels.fsm import packed, walks
from safeops_kernels.fsm.problem import MOST_PACKED_STATES, Markers, Rows, Tables


def run(machine: Tables | Markers, rows: Rows, outputs: list[Tensor]) -> None:
    """Fill the outputs, which are contiguous and not empty."""
    with hardware.device_of(rows.tokens):
        if isinstance(machine, Tables) and machine.states > MOST_PACKED_STATES:
            walks.run(machine, rows, outputs[0])
        else:
            packed.run(machine, rows, outputs)
