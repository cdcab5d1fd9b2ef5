"""TokenFSM on a random machine that never forgets its state, beside a running sum."""

from collections.abc import Iterator

import torch

from safeops import TokenFSM
from safeops.fsm import reference
from safeops.fsm.tabulate import MAX_STATES
from safeops_bench import fsm
from safeops_bench.case import Case, Contender

GPU_SHAPE = CPU_SHAPE = fsm.CPU_SHAPE | {"states": 16}
CLASSES = 8


def check_shape(shape: dict[str, int]) -> None:
    if shape["states"] > MAX_STATES:
        raise ValueError(f"states must be at most {MAX_STATES}, got {shape['states']}")


def cases(
    shape: dict[str, int], dtype: torch.dtype, device: torch.device, compiled: bool = True
) -> Iterator[Case]:
    batch, length, states = shape.values()
    table = torch.rand(states, CLASSES).argsort(0).tolist()
    classes = torch.randint(CLASSES, (fsm.VOCABULARY,)).tolist()
    tokens = torch.randint(fsm.VOCABULARY, (batch, length), dtype=dtype, device=device)
    expected = reference.token_fsm(table, classes, 0, tokens)
    yield Case(
        "TokenFSM",
        "states",
        shape,
        [tokens],
        [expected],
        tokens.nbytes + expected.nbytes,
        Contender("safeops", TokenFSM(table, classes, device=device), compiled=compiled),
        [fsm.CUMSUM],
    )
