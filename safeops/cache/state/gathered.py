"""The PyTorch path on CUDA: it copies the call's rows out and back, and never syncs."""

from typing import NamedTuple

import torch
from torch import Tensor

from safeops.cache.screen import Screened, screen
from safeops.linear import chunked
from safeops_kernels.cache.faults import FAULT_SPAN, Fault
from safeops_kernels.cache.problem import Index, Store
from safeops_kernels.linear.problem import DROPPED, KEPT, Homes, Outputs, Problem, gather_states
from safeops_kernels.state.padding import as_marked, run_padded


class Step(NamedTuple):
    homes: Homes
    screened: Screened


def _store_rows(buffer: Tensor, targets: Tensor, new: Tensor) -> None:
    """A sequence with no target repeats another's write, or if none has one, rewrites row 0."""
    stored = targets >= 0
    numbers = torch.arange(len(targets), device=targets.device)
    writer = numbers.where(stored, stored.int().argmax())
    buffer[targets[writer].clamp(min=0)] = new[writer].where(stored.any(), buffer[:1])


def advance(store: Store, index: Index, next_positions: Tensor) -> Step:
    found = screen(store, index, written=False)
    rows, start, count = found.homes[:, 0], found.start, found.size
    out_of_step = (count > 0) & (start != 0) & (start != next_positions[rows])
    numbers = torch.arange(len(rows), device=rows.device)
    store.fault.clamp_(min=((numbers * FAULT_SPAN + Fault.OUT_OF_STEP.value) * out_of_step).max())
    targets = rows.where((count > 0) & ~out_of_step, -1)[:-1]
    _store_rows(next_positions, targets, (start + count)[:-1])
    kept = found.kept & ~out_of_step[found.sequence]
    marks = (found.live * torch.where(kept, KEPT, DROPPED)).contiguous()
    return Step(Homes(targets.where(start[:-1] > 0, -1), targets, marks), found)


def recur(step: Step, problem: Problem, outputs: Outputs) -> None:
    (sources, targets, marks), states = step.homes, outputs.final_state
    assert states is not None
    initial = gather_states(states, sources)
    final = torch.empty_like(initial)
    problem, outputs = problem._replace(initial_state=initial), outputs._replace(final_state=final)
    run_padded(chunked.forward, problem, outputs, marks)
    _store_rows(states, targets, final)


def convolve(history: Tensor, step: Step, x: Tensor, weight: Tensor) -> Tensor:
    (sources, targets, marks), found = step
    (batch, length, channels), held = x.shape, history.shape[1]
    old = history[sources].masked_fill_((sources < 0)[:, None, None], 0)
    # One table of every sequence's history, and then of the tokens.
    table = torch.cat([old.flatten(0, 1), x.flatten(0, 1).to(old.dtype)])
    sequence = found.sequence.flatten().clamp(max=len(old) - 1)
    places = torch.arange(batch * length, device=x.device)
    first = torch.full_like(sources, len(places))
    first.scatter_reduce_(0, sequence, places.where(found.kept.flatten(), len(places)), "amin")

    def inputs(n: Tensor, place: Tensor) -> Tensor:
        """Sequence n's input at a place, which may be before its first token's."""
        entry = torch.where(place < first[n], (n + 1) * held - first[n], len(old) * held) + place
        return table[entry.clamp(0, len(table) - 1)]

    taps = weight.to(table.dtype).T
    y = table[len(old) * held :] * taps[held]
    for back in range(1, held + 1):
        y.addcmul_(inputs(sequence, places - back), taps[held - back])
    numbers, slots = (torch.arange(n, device=x.device) for n in (len(old), held))
    ends = (first + found.size[:-1])[:, None]
    _store_rows(history, targets, inputs(numbers[:, None], ends - held + slots))
    return as_marked(y.view(batch, length, channels), marks).to(x.dtype)
