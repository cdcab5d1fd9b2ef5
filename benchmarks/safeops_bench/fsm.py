"""segment_fsm beside a loop over tokens, in Python and on torch's scan operator."""

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

from safeops import Segments, segment_fsm
from safeops.fsm import reference
from safeops.fsm.machine import TABLE
from safeops_bench.case import Case, Contender

GPU_SHAPE = CPU_SHAPE = {"batch": 8, "length": 4096}
START, END, NEWLINE, OTHER = range(4)  # as ids, and as columns of the table
VOCABULARY = 32


def _ours(tokens: Tensor) -> Segments:
    return segment_fsm(tokens, START, END, NEWLINE)


def _scan(tokens: Tensor) -> Segments:
    return segment_fsm(tokens, START, END, NEWLINE, backend="scan")


def _label(tokens: Tensor, states: Tensor) -> Segments:
    return Segments(states, (tokens == START).cumsum(1), states >= 1, tokens == END)


def _list_loop(tokens: Tensor) -> Segments:
    rows = tokens.clamp(max=OTHER).tolist()
    for row in rows:
        state = 0
        for place, column in enumerate(row):
            row[place] = state = TABLE[state][column]
    return _label(tokens, torch.tensor(rows, device=tokens.device))


def _tensor_loop(table: Tensor, tokens: Tensor) -> Segments:
    state, history = tokens.new_zeros(len(tokens)), []
    for column in tokens.clamp(max=OTHER).unbind(1):
        state = table[state, column]
        history.append(state)
    return _label(tokens, torch.stack(history, dim=1))


def cases(shape: dict[str, int], dtype: torch.dtype, device: torch.device) -> Iterator[Case]:
    tokens = torch.randint(VOCABULARY, tuple(shape.values()), dtype=dtype, device=device)
    expected = reference.segment_fsm(tokens.cpu(), [START], [END], [NEWLINE])
    yield Case(
        "segment_fsm",
        "labels",
        shape,
        [tokens],
        expected,
        tokens.nbytes + sum(x.nbytes for x in expected),
        Contender("safeops", _ours, compiled=True),
        [
            Contender("list loop", _list_loop, capturable=False),
            Contender("tensor loop", partial(_tensor_loop, torch.tensor(TABLE, device=device))),
            Contender("torch scan", _scan, compiled=True, capturable=False),
        ],
    )
