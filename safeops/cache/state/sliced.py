"""The PyTorch path where the index can be read on the host: each run of rows, where it lies."""

import torch
from torch import Tensor

from safeops.cache.faults import bad_index
from safeops.cache.runs import Run, find_runs
from safeops.linear import torch_chunk
from safeops_kernels.args import LinearInputs, LinearOutputs
from safeops_kernels.cache.formats import Fault
from safeops_kernels.cache.problem import Index, Progress, Store


def _check(store: Store, runs: list[Run], progress: Progress) -> None:
    """Raises IndexError unless each sequence starts afresh, or goes on from its own state."""
    for run in runs:
        if (start := run.positions.start) == 0:
            continue
        for n, expected in enumerate(progress.next_positions[run.rows].tolist(), run.sequence):
            if start != expected:
                found = f"{start} where the next is {expected}"
                raise bad_index(Fault.OUT_OF_STEP, n, store, found, paged=False)
        if run.stamps is not None and progress.last_stamps is not None:
            for member, stamp in enumerate(progress.last_stamps[run.rows].tolist()):
                if not run.allows(member, start - 1, stamp):
                    n, found = run.sequence + member, "a state that other tokens left"
                    raise bad_index(Fault.UNWRITTEN, n, store, found, paged=False)


def refusals(store: Store, index: Index, progress: list[Progress]) -> Tensor:
    """None at all, since a bad index raises."""
    runs = find_runs(store, index, written=False)
    for layer in progress:
        _check(store, runs, layer)
    return index.positions.new_zeros(index.sequences, len(progress), dtype=torch.bool)


def advance(store: Store, index: Index, progress: Progress) -> list[Run]:
    runs = find_runs(store, index, written=False)
    _check(store, runs, progress)
    for run in runs:
        progress.next_positions[run.rows] = run.positions.stop
        if (last := progress.last_stamps) is not None:
            stamps = [run.stamp(member, run.positions[-1]) for member in range(run.size)]
            last[run.rows] = last.new_tensor(stamps)
    return runs


def _tokens(x: Tensor, run: Run) -> Tensor:
    return x[run.entries, run.tokens.start : run.tokens.stop]


def _rows(buffer: Tensor, run: Run) -> Tensor:
    return buffer[run.rows] if run.positions.start else buffer[run.rows].zero_()


def recur(runs: list[Run], problem: LinearInputs, outputs: LinearOutputs) -> None:
    out, states, denominator = outputs
    assert states is not None
    out.zero_()
    for run in runs:
        q, k, v = (_tokens(x, run) for x in problem[:3])
        g, beta = (
            None if x is None else _tokens(x, run) for x in (problem.log_decay, problem.beta)
        )
        rows = _rows(states, run)
        part = problem._replace(
            q=q, k=k, v=v, initial_state=rows, log_decay=g, cu_seqlens=None, beta=beta
        )
        divisors = None if denominator is None else _tokens(denominator.mT, run).mT
        torch_chunk.forward(part, LinearOutputs(_tokens(out, run), rows, divisors))


def convolve(history: Tensor, runs: list[Run], x: Tensor, weight: Tensor) -> Tensor:
    y, taps = x.new_zeros(x.shape), weight.to(history.dtype).T.contiguous()
    for run in runs:
        rows, count = _rows(history, run), len(run.tokens)
        inputs = torch.cat([rows, _tokens(x, run).to(history.dtype)], 1)
        total = inputs[:, :count] * taps[0]
        for place in range(1, len(taps)):
            total.addcmul_(inputs[:, place : place + count], taps[place])
        _tokens(y, run).copy_(total)
        rows.copy_(inputs[:, count:])
    return y
