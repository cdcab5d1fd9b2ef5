"""The segment machine: its table, and its labels from any way of finding its states."""

from collections.abc import Sequence

import torch
from torch import Tensor

from safeops.fsm.states import WordScan, by_words
from safeops_kernels.args import MarkerMachine, TokenBatch, pack_step

OUTSIDE, HEADER, HEADER_NEWLINE, BODY, CLOSED = range(5)
TABLE = (
    # start, end, newline, other
    (HEADER, OUTSIDE, OUTSIDE, OUTSIDE),
    (HEADER, HEADER, HEADER_NEWLINE, HEADER),
    (BODY, BODY, BODY, BODY),
    (BODY, CLOSED, BODY, BODY),
    (CLOSED, CLOSED, OUTSIDE, CLOSED),
)
STATES = len(TABLE)
STEPS = tuple(map(pack_step, zip(*TABLE, strict=True)))


def describe(ids: Sequence[Sequence[int]], include_prefix: bool) -> MarkerMachine:
    """`ids` are the start, end and newline ids."""
    groups = tuple(tuple(group) for group in ids)
    return MarkerMachine(groups, STEPS, STATES, HEADER if include_prefix else BODY)


def _is_any(tokens: Tensor, ids: Sequence[int]) -> Tensor:
    # Not zeros: for a constant, inductor ignores cumsum's dtype.
    found = tokens == ids[0] if ids else tokens != tokens
    for marker in ids[1:]:
        found |= tokens == marker
    return found


def label(machine: MarkerMachine, rows: TokenBatch, scan: WordScan) -> list[Tensor]:
    """The fields of `Segments`."""
    tokens = rows.tokens.long().contiguous()
    is_start, is_end, is_newline = (_is_any(tokens, group) for group in machine.ids)
    steps = torch.full_like(tokens, machine.steps[3], dtype=torch.int32)
    for found, step in zip((is_start, is_end, is_newline), machine.steps, strict=False):
        steps.masked_fill_(found, step)
    states = by_words(machine, rows, steps, scan)
    counts = is_start.cumsum(1, dtype=torch.int32)
    if rows.starts is not None:
        counts = counts + rows.starts[:, None]
    return [states, counts, states >= machine.first_inside, is_end]
