"""Turns a Python step function into a transition table."""

from collections.abc import Callable, Hashable, Sequence
from numbers import Integral
from typing import Any, NamedTuple

from torch import Tensor

MAX_STATES = 256


class Table(NamedTuple):
    states: list[Any]  # what each number stands for
    transitions: list[tuple[int, ...]]  # [states, classes]
    classes: list[int]  # of each symbol. Symbols that act alike share a class, and the first has 0


def _explore(
    step: Callable[[Any, Any], Hashable], start: Hashable, symbols: Sequence[Any]
) -> tuple[list[Any], list[bytearray]]:
    """Find the reachable states, breadth first. Return them and each one's row of the table."""
    states, numbers, rows = [start], {_as_state(start): 0}, []
    for state in states:
        rows.append(row := bytearray())
        for symbol in symbols:
            following = _as_state(step(state, symbol))
            if following not in numbers:
                if len(states) == MAX_STATES:
                    raise ValueError(
                        f"A machine can have {MAX_STATES} states, but step reaches more: "
                        f"step({state!r}, {symbol!r}) gave another, {following!r}. "
                        "Put a limit on any counter or history in the state."
                    )
                numbers[following] = len(states)
                states.append(following)
            row.append(numbers[following])
    return states, rows


def _as_state(state: Any) -> Hashable:
    # None is most likely a missing return. A tensor hashes by its address, so no two are equal.
    if state is None or type(state).__hash__ is None or isinstance(state, Tensor):
        raise TypeError(
            f"A state must be a plain value such as an int, a string or a tuple, got "
            f"{type(state).__name__}."
        )
    found: Hashable = state
    return found


def tabulate(
    step: Callable[[Any, Any], Hashable], start: Hashable, symbols: Sequence[Any]
) -> Table:
    """States keep their numbers if all are ints below MAX_STATES. Otherwise `start` is 0."""
    states, rows = _explore(step, start, symbols)
    if all(isinstance(state, Integral) and 0 <= int(state) < MAX_STATES for state in states):
        numbers = bytes(map(int, states)).ljust(MAX_STATES)
        reached = {int(x): (x, row.translate(numbers)) for x, row in zip(states, rows, strict=True)}
        # A number that is never reached becomes a state that nothing leaves.
        entries = [
            reached.get(n, (n, bytearray([n]) * len(symbols))) for n in range(max(reached) + 1)
        ]
        states, rows = [state for state, _ in entries], [row for _, row in entries]
    # Symbols whose columns are equal form one class.
    columns: dict[tuple[int, ...], int] = {}
    classes = [columns.setdefault(x, len(columns)) for x in zip(*rows, strict=True)]
    return Table(states, list(zip(*columns, strict=True)), classes)
