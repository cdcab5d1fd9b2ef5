"""The PyTorch path on CUDA: it copies the call's rows out and back, and never syncs."""

from typing import NamedTuple

import torch
from torch import Tensor

from safeops.cache.ledger_device import is_foreign, stamp_of
from safeops.cache.screen import Screened, record_faults, screen
from safeops.linear import torch_chunk
from safeops_kernels.args import REFUSED, VALID, LinearInputs, LinearOutputs, StateRows
from safeops_kernels.cache.formats import Fault
from safeops_kernels.cache.problem import Index, Progress, Store
from safeops_kernels.common.padding import gather_states, mask_by_status_, zero_padding


class Step(NamedTuple):
    homes: StateRows
    screened: Screened


def _store_rows(buffer: Tensor, targets: Tensor, new: Tensor) -> None:
    """A sequence with no target repeats another's write, or if none has one, rewrites row 0."""
    stored = targets >= 0
    numbers = torch.arange(len(targets), device=targets.device)
    writer = numbers.where(stored, stored.int().argmax())
    buffer[targets[writer].clamp(min=0)] = new[writer].where(stored.any(), buffer[:1])


def _faults(found: Screened, progress: Progress) -> Tensor:
    """`[N + 1]`: why each sequence can't go on from its row's state, or 0."""
    rows, start = found.homes[:, 0], found.start
    faults = (start != progress.next_positions[rows]) * Fault.OUT_OF_STEP.value
    if progress.last_stamps is not None:
        foreign = is_foreign(found.given, start - 1, progress.last_stamps[rows])
        faults.masked_fill_(foreign & (faults == 0), Fault.UNWRITTEN.value)
    return faults * ((found.size > 0) & (start != 0))


def refusals(store: Store, index: Index, progress: list[Progress]) -> Tensor:
    found = screen(store, index, written=False)
    faults = torch.stack([_faults(found, layer) for layer in progress], 1)
    record_faults(store, faults.amax(1))
    return ((faults > 0) | found.refused[:, None])[:-1]


def advance(store: Store, index: Index, progress: Progress) -> Step:
    found = screen(store, index, written=False)
    start, end, faults = found.start, found.start + found.size, _faults(found, progress)
    record_faults(store, faults)
    targets = found.homes[:, 0].where((found.size > 0) & (faults == 0), -1)[:-1]
    _store_rows(progress.next_positions, targets, end[:-1])
    if progress.last_stamps is not None:
        numbers = torch.arange(len(targets), device=targets.device)
        _store_rows(progress.last_stamps, targets, stamp_of(index, numbers, end[:-1] - 1))
    kept = found.kept & (faults == 0)[found.sequence]
    marks = (found.live * torch.where(kept, VALID, REFUSED)).contiguous()
    return Step(StateRows(targets.where(start[:-1] > 0, -1), targets, marks), found)


def recur(step: Step, problem: LinearInputs, outputs: LinearOutputs) -> None:
    (sources, targets, marks), states = step.homes, outputs.final_state
    assert states is not None
    initial = gather_states(states, sources)
    final = torch.empty_like(initial)
    problem, outputs = problem._replace(initial_state=initial), outputs._replace(final_state=final)
    torch_chunk.forward(zero_padding(problem, marks), outputs)
    mask_by_status_(outputs.out, marks)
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
    return mask_by_status_(y.view(batch, length, channels), marks).to(x.dtype)
