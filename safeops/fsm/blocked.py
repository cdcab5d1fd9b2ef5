"""The PyTorch path: by words for a machine with few states, and otherwise by lookups."""

from functools import partial

from torch import Tensor

from safeops.fsm import lookups, words
from safeops.fsm import machine as segment_machine
from safeops.fsm.states import by_words, from_initial
from safeops_kernels.args import MOST_PACKED_STATES, MarkerMachine, TableMachine, TokenBatch


def run(machine: TableMachine | MarkerMachine, rows: TokenBatch) -> list[Tensor]:
    """For tokens that aren't empty."""
    scan_words = partial(words.scan, machine.states)
    if isinstance(machine, MarkerMachine):
        return segment_machine.label(machine, rows, scan_words)
    tokens = rows.tokens.long()
    clamped = tokens.clamp(0, len(machine.token_classes) - 1)
    classes = machine.token_classes.index_select(0, clamped.reshape(-1)).view(tokens.shape)
    classes *= clamped == tokens
    if machine.states <= MOST_PACKED_STATES:
        return [by_words(machine, rows, words.from_tables(machine, rows, classes), scan_words)]
    return [from_initial(machine, rows, partial(lookups.scan, machine, rows, classes))]
