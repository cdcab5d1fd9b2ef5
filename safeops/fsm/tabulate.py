"""Turns a Python step function into a table."""

from collections.abc import Callable, Hashable, Sequence
from numbers import Integral
from typing import Any, NamedTuple

from torch import Tensor

MAX_STATES = 256


class Table(NamedTuple):
    states: list[Any]  # what each number stands for
    transitions: list[tuple[int, ...]]  # [states, classes]
    classes: list[int]  # of each symbol. Those that act alike share one, and the first's is 0


def _explore(
    step: Callable[[Any, Any], Hashable], start: Hashable, symbols: Sequence[Any]
) -> tuple[list[Any], list[bytearray]]:
    """The states that can be reached, and for each, the place of the one that each symbol gives."""
    states, places, rows = [start], {_plain(start): 0}, []
    for state in states:
        rows.append(row := bytearray())
        for symbol in symbols:
            following = _plain(step(state, symbol))
            if following not in places:
                if len(states) == MAX_STATES:
                    raise ValueError(
                        f"A machine can have {MAX_STATES} states, but step reaches more: "
                        f"step({state!r}, {symbol!r}) gave another, {following!r}. "
                        "Put a limit on any counter or history in the state."
                    )
                places[following] = len(states)
                states.append(following)
            row.append(places[following])
    return states, rows


def _plain(state: Any) -> Hashable:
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
    """States that are all ints below MAX_STATES keep their numbers. Otherwise `start` is 0."""
    states, rows = _explore(step, start, symbols)
    if all(isinstance(state, Integral) and 0 <= int(state) < MAX_STATES for state in states):
        numbers = bytes(map(int, states)).ljust(MAX_STATES)
        reached = {int(x): (x, row.translate(numbers)) for x, row in zip(states, rows, strict=True)}
        entries = [
            reached.get(n, (n, bytearray([n]) * len(symbols))) for n in range(max(reached) + 1)
        ]
        states, rows = [state for state, _ in entries], [row for _, row in entries]
    columns: dict[tuple[int, ...], int] = {}
    classes = [columns.setdefault(x, len(columns)) for x in zip(*rows, strict=True)]
    return Table(states, list(zip(*columns, strict=True)), classes)
