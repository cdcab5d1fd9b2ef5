"""Turns a Python step function into a table."""

from collections.abc import Callable, Hashable, Sequence
from numbers import Integral
from typing import Any, NamedTuple

MAX_STATES = 256


class Table(NamedTuple):
    states: list[Any]  # what each number stands for
    transitions: list[tuple[int, ...]]  # [states, classes]
    classes: list[int]  # of each symbol. Those that act alike share one, and the first's is 0


def _explore(
    step: Callable[[Any, Any], Hashable], start: Hashable, symbols: Sequence[Any]
) -> dict[Any, list[Any]]:
    """Each state that can be reached, with the state that each symbol leads to."""
    rows: dict[Any, list[Any]] = {}
    found = [start]
    known = {_hashable(start): start}
    for state in found:
        row = rows[state] = []
        for symbol in symbols:
            following = _hashable(step(state, symbol))
            if following not in known:
                if len(known) == MAX_STATES:
                    raise ValueError(
                        f"A machine can have {MAX_STATES} states, but step reaches more: "
                        f"step({state!r}, {symbol!r}) gave another, {following!r}. "
                        "Put a limit on any counter or history in the state."
                    )
                known[following] = following
                found.append(following)
            row.append(known[following])
    return rows


def _hashable(state: Any) -> Hashable:
    # A tensor hashes by its address, so no two would be found equal.
    if not isinstance(state, Hashable) or getattr(state, "requires_grad", None) is not None:
        raise TypeError(
            f"A state must be a plain value such as an int, a string or a tuple, got "
            f"{type(state).__name__}."
        )
    return state


def tabulate(
    step: Callable[[Any, Any], Hashable], start: Hashable, symbols: Sequence[Any]
) -> Table:
    """States that are all ints below MAX_STATES keep their numbers. Otherwise `start` is 0."""
    rows = _explore(step, start, symbols)
    states = list(rows)
    if all(isinstance(state, Integral) and 0 <= int(state) < MAX_STATES for state in states):
        states = list(range(max(states) + 1))
    number = {state: n for n, state in enumerate(states)}
    numbered = [[number[x] for x in rows.get(state, [state] * len(symbols))] for state in states]
    columns: dict[tuple[int, ...], int] = {}
    classes = [columns.setdefault(x, len(columns)) for x in zip(*numbered, strict=True)]
    return Table(states, list(zip(*columns, strict=True)), classes)
