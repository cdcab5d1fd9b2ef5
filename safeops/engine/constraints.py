"""Keeps a call's constraints on the device, where the sampler applies them without the host.

All the machines' tables lie in two buffers, and each row of a step says where its own are. So
other machines need no new graph, unless they outgrow the buffers.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from safeops.engine.requests import Request
from safeops.engine.text import Detokenizer
from safeops.fsm import TokenFSM
from safeops.fsm.constraints import text_checksum
from safeops_kernels.args import ClassMask


class Capacity(NamedTuple):
    machines: int
    entries: int  # of their transition tables together
    classes: int  # of any one


class Place(NamedTuple):
    """Where a machine is in the buffers. The default is one that allows every token."""

    number: int = 0
    offset: int = 0
    classes: int = 1


def distinct_machines(
    requests: list[Request], vocab_size: int, ends: list[int], detokenizer: Detokenizer | None
) -> list[TokenFSM]:
    """List a call's constraints, and refuse one that it couldn't keep to."""
    found: dict[int, TokenFSM] = {}
    for request in requests:
        if (machine := request.constraint) is not None and id(machine) not in found:
            whose = f"The constraint for prompt {request.prompt_index}"
            _check(machine, whose, vocab_size, ends, detokenizer)
            found[id(machine)] = machine
    return list(found.values())


def _check(
    machine: Any, whose: str, vocab_size: int, ends: list[int], detokenizer: Detokenizer | None
) -> None:
    if not isinstance(machine, TokenFSM):
        raise TypeError(
            f"{whose} must be a TokenFSM, got {type(machine).__name__}. Make one with "
            "TokenFSM.from_regex or TokenFSM.from_json_schema."
        )
    if machine.dead is None:
        raise ValueError(f"{whose} has no dead state, so it forbids nothing. Build it with dead=.")
    if detokenizer is not None and detokenizer.stops:
        raise ValueError(f"{whose} can't go with stop strings, which would cut its text short.")
    if not machine.eos_token_ids:
        return
    if not ends:
        raise ValueError(f"{whose} needs an end token. Pass eos_token_id.")
    # In a machine that was built from text, class 0 is never allowed.
    classes = machine.token_classes.numpy(force=True)
    if classes[vocab_size:].any():
        raise ValueError(
            f"{whose} allows ids beyond the model's {vocab_size}. Build it from the model's own "
            "tokenizer, with vocab_size=."
        )
    if detokenizer is not None and machine.text_checksum != text_checksum(
        detokenizer.checksums, classes, machine.eos_token_ids
    ):
        raise ValueError(f"{whose} was built for another tokenizer. Build it from the engine's.")
    for id in ends:
        if id < len(classes) and classes[id] and id not in machine.eos_token_ids:
            raise ValueError(
                f"{whose} reads the end token {id} as text. Build it with eos_token_id={ends}."
            )


def capacity_for(machines: Sequence[TokenFSM], *, roomy: bool) -> Capacity:
    """Recorded steps get room to spare, for the machines of later calls."""
    needed = Capacity(
        len(machines),
        sum(x.transitions.numel() for x in machines),
        max(x.transitions.shape[1] for x in machines),
    )
    if not roomy:
        return needed
    pairs = zip(needed, Capacity(1 if len(machines) == 1 else 16, 2**23, 2**12), strict=True)
    return Capacity(*(max(1 << (n - 1).bit_length(), least) for n, least in pairs))


class Constraints:
    def __init__(self, capacity: Capacity, slots: int, vocab: int, device: torch.device) -> None:
        self.capacity, self._places = capacity, dict[TokenFSM | None, Place]()
        # The next state, or −1 for the dead one. Each state's row is contiguous. The first row is
        # the machine that allows every token, and we read past the last.
        self._table = torch.zeros(
            capacity.entries + 2 * capacity.classes, dtype=torch.int16, device=device
        )
        self._classes = torch.zeros(capacity.machines, vocab, dtype=torch.int32, device=device)
        self._states = torch.zeros(slots, dtype=torch.int16, device=device)

    def load(self, machines: Sequence[TokenFSM], ends: list[int]) -> None:
        """The call's end tokens take the place of each machine's own."""
        self._places, offset, device = {None: Place()}, self.capacity.classes, self._table.device
        for number, machine in enumerate(machines):
            transitions = machine.transitions
            table = self._table[offset : offset + transitions.numel()].view(transitions.shape)
            table.masked_fill_(table.copy_(transitions).eq(machine.dead or 0), -1)
            given, classes = machine.token_classes.to(device), self._classes[number].zero_()
            classes[: len(given)] = given[: len(classes)]
            if own := list(machine.eos_token_ids):
                classes[own], classes[ends] = 0, given[own[0]]
            self._places[machine] = Place(number, offset, transitions.shape[1])
            offset += transitions.numel()

    def row(self, request: Request | None, *, is_new: bool) -> tuple[int, ...]:
        """Its machine's place, and its state, or −1 if the slot has that from the last step."""
        if request is None or (machine := request.constraint) is None:
            return *Place(), 0
        state = machine.start if is_new else -1
        if is_new and request.tokens:  # It was preempted.
            table = machine.transitions.numpy(force=True)
            classes = machine.token_classes.numpy(force=True)
            for token in request.tokens:
                state = int(table[state, classes[token] if token < len(classes) else 0])
        return *self._places[machine], state

    def mask(self, rows: Tensor, slots: Tensor) -> ClassMask:
        """`rows` has a column for each result of `row`."""
        machines, offsets, classes, given = rows
        starts = offsets.addcmul(torch.where(given < 0, self._states[slots], given), classes)
        return ClassMask(self._table, starts, self._classes, machines, self.capacity.classes)

    def advance(self, mask: ClassMask, slots: Tensor, tokens: Tensor) -> None:
        following = self._table[mask.starts + self._classes[mask.machines, tokens]]
        self._states[slots] = following.clamp(min=0)
