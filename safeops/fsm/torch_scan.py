"""The PyTorch back end: a parallel prefix scan, in O(log T) tensor operations.

    state_t = f_t(state_{t−1}) = (f_t ∘ ... ∘ f_0)(state_{−1})

A token's transition f maps every state to the next. Rows are cut into chunks, and each chunk's
transitions are composed into one. Scanning those shorter rows gives the state in which each chunk
starts, and then all chunks are walked side by side.

With few states, a transition is bit-packed into an int32 as `safeops_kernels.args` describes, and a
state is carried as its shift, `state * FIELD`. With more, transitions are looked up in the table.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from einops import rearrange
from torch import Tensor
from torch.nn.functional import pad

from safeops_kernels.args import (
    FIELD,
    FIELD_MASK,
    MOST_PACKED_STATES,
    MarkerMachine,
    TableMachine,
    TokenBatch,
    pack_step,
)

# It takes the number of states, transitions [B, T] and initial shifts [B], and gives shifts [B, T].
PackedScan = Callable[[int, Tensor, Tensor], Tensor]

PACKED_CHUNK = 8
# On a CPU, this many lookups take as long as starting an operation. A batch that would need more at
# each token is quicker to walk straight through.
LOOKUPS_PER_OPERATION = 4096
# As an int, it would be converted anew at each of a scan's many small operations.
_FIELD_MASK = torch.tensor(FIELD_MASK, dtype=torch.int32, device="cpu")


def run_table_machine(machine: TableMachine, batch: TokenBatch) -> Tensor:
    tokens = batch.tokens.long()
    clamped = tokens.clamp(0, len(machine.token_classes) - 1)
    classes = _look_up(machine.token_classes, clamped)
    classes *= clamped == tokens  # an id outside the vocabulary has class 0
    initial = _initial_states(machine, batch)
    if machine.states <= MOST_PACKED_STATES:
        transitions = _pack_transitions(machine, batch, classes)
        states = _to_states(_packed_scan(machine.states, transitions, initial * FIELD))
    else:
        table = machine.transitions.T
        lookups = _Lookups(_row_offsets(table, classes), batch.mask, batch.reset)
        states = _table_scan(table, machine.start, lookups, initial).int()
    return _mark_invalid_rows(states, initial, batch)


def run_marker_machine(
    machine: MarkerMachine, batch: TokenBatch, scan: PackedScan | None = None
) -> list[Tensor]:
    tokens = batch.tokens.long().contiguous()
    is_start, is_end, is_newline = (_is_any(tokens, ids) for ids in machine.ids)
    on_start, on_end, on_newline, on_other = machine.steps
    transitions = torch.full_like(tokens, on_other, dtype=torch.int32)
    transitions.masked_fill_(is_start, on_start)
    transitions.masked_fill_(is_end, on_end)
    transitions.masked_fill_(is_newline, on_newline)

    initial = _initial_states(machine, batch)
    states = _to_states((scan or _packed_scan)(machine.states, transitions, initial * FIELD))
    states = _mark_invalid_rows(states, initial, batch)
    counts = is_start.cumsum(1, dtype=torch.int32)
    if batch.starts is not None:
        counts = counts + batch.starts[:, None]
    return [states, counts, states >= machine.first_inside, is_end]


def _is_any(tokens: Tensor, ids: Sequence[int]) -> Tensor:
    # With no ids this must not be zeros_like, since for a constant inductor ignores cumsum's dtype.
    found = tokens == ids[0] if ids else tokens != tokens
    for marker in ids[1:]:
        found |= tokens == marker
    return found


def _look_up(entries: Tensor, index: Tensor) -> Tensor:
    return entries.index_select(0, index.reshape(-1)).view(index.shape)


def _initial_states(machine: TableMachine | MarkerMachine, batch: TokenBatch) -> Tensor:
    """Give each row's initial state, clamped so that it is safe to look up."""
    if batch.state is None:
        return batch.tokens.new_full(batch.tokens.shape[:1], machine.start, dtype=torch.int32)
    return batch.state.clamp(0, machine.states - 1).int()


def _mark_invalid_rows(states: Tensor, initial: Tensor, batch: TokenBatch) -> Tensor:
    """Put −1 throughout each row whose initial state had to be clamped."""
    if batch.state is not None:
        states = torch.where((initial == batch.state)[:, None], states, -1)
    return states.contiguous()


# Bit-packed transitions


def apply(transitions: Tensor, shifts: Tensor) -> Tensor:
    moved = transitions.bitwise_right_shift(shifts)
    return moved & FIELD_MASK if torch.compiler.is_compiling() else moved.bitwise_and_(_FIELD_MASK)


def compose(num_states: int, transitions: Sequence[Tensor]) -> Tensor:
    """Give the one transition that acts like these, taken in order."""
    outcomes = shifts = _all_shifts(num_states, transitions[0])
    for transition in transitions:
        outcomes = apply(transition, outcomes)
    return (outcomes << shifts).sum(0, dtype=torch.int32)


def _all_shifts(num_states: int, like: Tensor) -> Tensor:
    """Give every state's shift, along a new first axis."""
    shifts = torch.arange(0, num_states * FIELD, FIELD, dtype=torch.int32, device=like.device)
    return shifts.view([-1] + [1] * like.ndim)


def _to_states(shifts: Tensor) -> Tensor:
    # Multiplying by 13 / 64 divides a shift by 5, several times faster than a CPU's division.
    return shifts * 13 >> 6


def _pack_transitions(machine: TableMachine, batch: TokenBatch, classes: Tensor) -> Tensor:
    """Give each token's transition, with its mask and reset folded in."""
    table = machine.transitions
    fields = table.int() * FIELD << _all_shifts(machine.states, table[0])
    transitions = _look_up(fields.sum(0, dtype=torch.int32), classes)
    if batch.mask is not None:
        transitions = torch.where(batch.mask, transitions, pack_step(range(machine.states)))
    if batch.reset is not None:
        following = (transitions >> machine.start * FIELD & FIELD_MASK) // FIELD
        from_start = following * pack_step([1] * machine.states)
        transitions = torch.where(batch.reset, from_start, transitions)
    return transitions


def _packed_scan(num_states: int, transitions: Tensor, initial: Tensor) -> Tensor:
    length = transitions.shape[1]
    if length <= PACKED_CHUNK:
        return _packed_walk(transitions.T, initial).T
    padded = pad(transitions, (0, -length % PACKED_CHUNK))
    chunks = rearrange(padded, "b (n c) -> c b n", c=PACKED_CHUNK).contiguous()
    composed = compose(num_states, chunks[:, :, :-1].unbind())  # nothing follows the last chunk
    starts = torch.cat([initial[:, None], _packed_scan(num_states, composed, initial)], dim=1)
    return rearrange(_packed_walk(chunks, starts), "c b n -> b (n c)")[:, :length]


def _packed_walk(transitions: Tensor, shifts: Tensor) -> Tensor:
    """Apply the transitions in turn along their first axis, and keep every result."""
    return torch.stack([shifts := apply(transition, shifts) for transition in transitions])


# Lookups in the transition table, which is [classes, states] here


class _Lookups(NamedTuple):
    """The fields are [B, T], or [chunk size, B, chunks] once they are cut into chunks."""

    offsets: Tensor  # where each token's transition starts in the flattened table
    mask: Tensor | None = None
    reset: Tensor | None = None


def _row_offsets(table: Tensor, classes: Tensor) -> Tensor:
    return classes.to(torch.int32 if table.numel() < 2**31 else torch.int64) * table.shape[1]


def _to_chunks(x: Tensor, size: int) -> Tensor:
    x = pad(x, (0, -x.shape[1] % size)) if x.shape[1] % size else x
    return x.reshape(len(x), -1, size).permute(2, 0, 1).contiguous()


def _table_step(entries: Tensor, start: int, chunks: _Lookups, t: int, states: Tensor) -> Tensor:
    """Advance the states by each chunk's token t."""
    if chunks.reset is not None:
        states = torch.where(chunks.reset[t], start, states)
    following = _look_up(entries, chunks.offsets[t] + states)
    return following if chunks.mask is None else torch.where(chunks.mask[t], following, states)


def _table_scan(table: Tensor, start: int, lookups: _Lookups, initial: Tensor) -> Tensor:
    (rows, length), num_states = lookups.offsets.shape, table.shape[1]
    size = min(num_states, length)  # so that the composed chunks take no more room than the tokens
    if table.is_cpu and rows * num_states > LOOKUPS_PER_OPERATION:
        size = length
    chunks = _Lookups._make(None if x is None else _to_chunks(x, size) for x in lookups)
    entries, states = table.reshape(-1), initial[:, None]
    if length > size:
        # Walking a chunk from every state composes it. It is then a class in a new table.
        leading = _Lookups._make(None if x is None else x[:, :, :-1] for x in chunks)
        outcomes = torch.arange(num_states, dtype=torch.int32, device=initial.device)[:, None, None]
        for t in range(size):
            outcomes = _table_step(entries, start, leading, t, outcomes)
        composed = outcomes.permute(1, 2, 0).flatten(0, 1)
        classes = torch.arange(len(composed), device=initial.device).view(rows, -1)
        shorter = _Lookups(_row_offsets(composed, classes))
        states = torch.cat([states, _table_scan(composed, start, shorter, initial)], dim=1)
    history = [states := _table_step(entries, start, chunks, t, states) for t in range(size)]
    return torch.stack(history, dim=2).view(rows, -1)[:, :length]
