"""segment_fsm beside loops over tokens, or beside a running sum where those would take too long."""

from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor

from safeops import Segments, scan, segment_fsm
from safeops._compat import loops as torch_loops
from safeops.fsm import reference
from safeops.fsm.machine import TABLE
from safeops_bench.case import Case, Contender

GPU_SHAPE = CPU_SHAPE = {"batch": 8, "length": 4096}
VARIANTS = ("plain", "scan")
START, END, NEWLINE, OTHER = range(4)  # as ids, and as columns of the table
VOCABULARY = 32
MOST_LOOPED = 2**16  # tokens
CUMSUM = Contender("cumsum", lambda tokens: tokens.cumsum(1), same_result=False)


def ours(tokens: Tensor, backend: str = "auto") -> Segments:
    return segment_fsm(tokens, START, END, NEWLINE, backend=backend)  # type: ignore[arg-type]


def _label(tokens: Tensor, states: Tensor) -> Segments:
    return Segments(states, (tokens == START).cumsum(1), states >= 1, tokens == END)


def _list_loop(tokens: Tensor) -> Segments:
    rows = tokens.clamp(max=OTHER).tolist()
    for row in rows:
        state = 0
        for place, column in enumerate(row):
            row[place] = state = TABLE[state][column]
    return _label(tokens, torch.tensor(rows, device=tokens.device))


def where_loop(tokens: Tensor) -> Segments:
    state, history = tokens.new_zeros(len(tokens)), []
    for token in tokens.unbind(1):
        following = torch.where((state == 0) & (token == START), 1, state)
        following = torch.where((state == 1) & (token == NEWLINE), 2, following)
        following = torch.where(state == 2, 3, following)
        following = torch.where((state == 3) & (token == END), 4, following)
        state = torch.where((state == 4) & (token == NEWLINE), 0, following)
        history.append(state)
    return _label(tokens, torch.stack(history, dim=1))


def _tensor_loop(table: Tensor, tokens: Tensor) -> Segments:
    state, history = tokens.new_zeros(len(tokens)), []
    for column in tokens.clamp(max=OTHER).unbind(1):
        state = table[state, column]
        history.append(state)
    return _label(tokens, torch.stack(history, dim=1))


def _our_scan(table: Tensor, tokens: Tensor) -> Segments:
    def step(state: Tensor, column: Tensor) -> tuple[Tensor, Tensor]:
        state = table[state, column]
        return state, state

    init = tokens.new_zeros(len(tokens), dtype=table.dtype)
    return _label(tokens, scan(step, init, tokens.clamp(max=OTHER), dim=1, unroll=8)[1])


def _torch_scan(table: Tensor, tokens: Tensor) -> Segments:
    def step(carry: list[Tensor], xs: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        state = table[carry[0], xs[0]]
        return [state], [state.clone()]  # the operator refuses results that alias

    init = tokens.new_zeros(len(tokens), dtype=table.dtype)
    _, (states,) = torch_loops.scan(step, [init], [tokens.clamp(max=OTHER).T.contiguous()])
    return _label(tokens, states.T)


def with_table(function: Callable[..., Segments], device: torch.device) -> Callable[..., Segments]:
    return partial(function, torch.tensor(TABLE, device=device))


def our_scan(device: torch.device) -> Callable[..., Segments]:
    return with_table(_our_scan, device)


def make_case(
    names: tuple[str, str], tokens: Tensor, contender: Contender, peers: list[Contender]
) -> Case:
    states = reference.token_fsm(TABLE, range(OTHER + 1), 0, tokens.clamp(max=OTHER))
    return Case(
        *names,
        dict(zip(CPU_SHAPE, tokens.shape, strict=True)),
        [tokens],
        _label(tokens, states),
        tokens.nbytes + 10 * tokens.numel(),  # two int32 results and two bool
        contender,
        peers,
        weigh_on_cpu=peers == [CUMSUM],
    )


def cases(
    shape: dict[str, int],
    dtype: torch.dtype,
    device: torch.device,
    variant: str = "plain",
    compiled: bool = True,
) -> Iterator[Case]:
    tokens = torch.randint(VOCABULARY, tuple(shape.values()), dtype=dtype, device=device)
    looping = partial(Contender, compiled=True, capturable=False)
    torch_scan = looping("torch scan", with_table(_torch_scan, device))
    if variant == "scan":
        contender = looping("safeops", our_scan(device))
        yield make_case(("scan", "unroll=8"), tokens, contender, [torch_scan])
        return
    peers = [
        Contender("list loop", _list_loop, capturable=False),
        Contender("where loop", where_loop, capturable=False),
        Contender("tensor loop", with_table(_tensor_loop, device)),
        torch_scan,
    ]
    contender = Contender("safeops", ours, compiled=compiled)
    peers = peers if tokens.numel() <= MOST_LOOPED else [CUMSUM]
    yield make_case(("segment_fsm", "labels"), tokens, contender, peers)
