"""Token state machines beside loops over tokens, or a running sum where loops take too long."""

from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor

from safeops import Segments, TokenFSM, scan, segment_fsm
from safeops.fsm import reference
from safeops_bench.harness.case import Case, Contender, Setup, total_bytes
from safeops_bench.harness.results import COMPILE_TIME

START, END, NEWLINE, OTHER = range(4)  # as ids, and as columns of the table
VOCABULARY = 32
CLASSES = 8  # of tokens, in a random machine
MOST_LOOPED = 2**16  # tokens
CUMSUM = Contender("cumsum", lambda tokens: tokens.cumsum(1), same_result=False)
COMPILE_BATCH, COMPILE_TRIES = 8, 3
COMPILE_LENGTHS, UNROLLED_LENGTHS = (32, 32768), (2, 4, 8, 16, 32)


def next_state(state: Tensor, token: Tensor) -> Tensor:
    """The segment machine's step, as people write it."""
    following = torch.where((state == 0) & (token == START), 1, state)
    following = torch.where((state == 1) & (token == NEWLINE), 2, following)
    following = torch.where(state == 2, 3, following)
    following = torch.where((state == 3) & (token == END), 4, following)
    return torch.where((state == 4) & (token == NEWLINE), 0, following)


TABLE = next_state(torch.arange(5)[:, None], torch.arange(OTHER + 1)).tolist()


def _ours(tokens: Tensor, backend: str = "auto") -> Segments:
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


def _where_loop(tokens: Tensor) -> Segments:
    state, history = tokens.new_zeros(len(tokens)), []
    for token in tokens.unbind(1):
        state = next_state(state, token)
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
    _, states = scan(step, init, tokens.clamp(max=OTHER), dim=1, unroll=8, backend="torch")
    return _label(tokens, states)


def _torch_scan(table: Tensor, tokens: Tensor) -> Segments:
    def step(state: Tensor, column: Tensor) -> tuple[Tensor, Tensor]:
        state = table[state, column]
        return state, state.clone()  # the operator refuses results that alias

    init = tokens.new_zeros(len(tokens), dtype=table.dtype)
    _, states = torch._higher_order_ops.scan(step, init, tokens.clamp(max=OTHER).T.contiguous())
    return _label(tokens, states.T)


def _random_tokens(setup: Setup, batch: int, length: int) -> Tensor:
    return torch.randint(VOCABULARY, (batch, length), dtype=setup.dtype, device=setup.device)


def _case(block: str, task: str, tokens: Tensor, ours: Contender, peers: list[Contender]) -> Case:
    states = reference.token_fsm(TABLE, range(OTHER + 1), 0, tokens.clamp(max=OTHER))
    return Case(
        block,
        task,
        {"batch": tokens.shape[0], "length": tokens.shape[1]},
        inputs=[tokens],
        expected=_label(tokens, states),
        bytes_moved=tokens.nbytes + 10 * tokens.numel(),  # two int32 results and two bool
        ours=ours,
        peers=peers,
        cpu_peak_memory=peers == [CUMSUM],
    )


def segments(setup: Setup) -> Iterator[Case]:
    """segment_fsm, or in the `scan` variant the same machine on safeops.scan, unfused."""
    tokens, table = _random_tokens(setup, **setup.shape), torch.tensor(TABLE, device=setup.device)
    compiled_loop = partial(Contender, compiled=True, capturable=False)
    torch_scan = compiled_loop("torch scan", partial(_torch_scan, table))
    if setup.variant == "scan":
        ours = compiled_loop("safeops", partial(_our_scan, table))
        yield _case("scan", "unroll=8", tokens, ours, [torch_scan])
        return
    loops = [
        Contender("list loop", _list_loop, capturable=False),
        Contender("where loop", _where_loop, capturable=False),
        Contender("tensor loop", partial(_tensor_loop, table)),
        torch_scan,
    ]
    ours = Contender("safeops", _ours, compiled=setup.compiled)
    peers = loops if tokens.numel() <= MOST_LOOPED else [CUMSUM]
    yield _case("segment_fsm", "labels", tokens, ours, peers)


def random_machine(setup: Setup) -> Iterator[Case]:
    """TokenFSM on a machine that never forgets its state: each token permutes the states."""
    batch, length, states = setup.sizes("batch", "length", "states")
    table = torch.rand(states, CLASSES).argsort(0).tolist()
    classes = torch.randint(CLASSES, (VOCABULARY,)).tolist()
    tokens = _random_tokens(setup, batch, length)
    expected = reference.token_fsm(table, classes, 0, tokens)
    machine = TokenFSM(table, classes, device=setup.device)
    yield Case(
        "TokenFSM",
        "states",
        setup.shape,
        inputs=[tokens],
        expected=[expected],
        bytes_moved=total_bytes(tokens, expected),
        ours=Contender("safeops", machine, compiled=setup.compiled),
        peers=[CUMSUM],
    )


def compile_times(setup: Setup) -> Iterator[Case]:
    """The segment machine by length. The `op` variant leaves out the loops, which take minutes."""

    def by_length(task: str, function: Callable[..., Segments]) -> Iterator[Case]:
        unrolls = function is _where_loop
        tries = 1 if unrolls else COMPILE_TRIES
        ours = Contender(task, function, compiled=True, capturable=False, cold_tries=tries)
        for length in UNROLLED_LENGTHS if unrolls else COMPILE_LENGTHS:
            yield _case(COMPILE_TIME, task, _random_tokens(setup, COMPILE_BATCH, length), ours, [])

    backends = ["triton", "torch"] if setup.on_cuda else ["torch"]
    for backend in backends if setup.variant == "op" else [*backends, "scan", "while_loop"]:
        yield from by_length(f"segment_fsm, {backend}", partial(_ours, backend=backend))
    if setup.variant != "op":
        table = torch.tensor(TABLE, device=setup.device)
        yield from by_length("scan, unroll=8", partial(_our_scan, table))
        yield from by_length("where loop, unrolled", _where_loop)
