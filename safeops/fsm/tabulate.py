"""Turns a Python step function into a transition table."""

from collections.abc import Callable, Hashable, Sequence
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from safeops_kernels.args import MOST_SCANNED_STATES

MAX_STATES = 2**15 - 1

Step = Callable[[Any, Any], Hashable]


class Table(NamedTuple):
    states: list[Any]  # what each number stands for
    transitions: NDArray[np.int16]  # [states, classes]
    classes: list[int]  # of each symbol. Symbols that act alike share a class, and the first has 0


def _explore(
    step: Step, start: Hashable, symbols: Sequence[Any]
) -> tuple[list[Any], NDArray[np.int16]]:
    """Find the reachable states, breadth first. Return them and each one's row of the table."""
    states, numbers, rows, scout = [start], {_as_state(start): 0}, [], _Scout(step, start)
    for state in states:
        row = []
        for symbol in symbols:
            following = _as_state(step(state, symbol))
            if following not in numbers:
                scout.meet(state, symbol, following)
                numbers[following] = len(states)
                states.append(following)
            row.append(numbers[following])
        rows.append(np.array(row, np.int16))
        scout.run_ahead()
    return states, np.stack(rows)


class _Scout:
    """Counts states ahead of the table, by trying only the symbols that have led to new ones.

    So a counter without a limit is refused after a call or two for each state, not a whole row.
    """

    def __init__(self, step: Step, start: Hashable) -> None:
        self._step, self._states, self._known = step, [start], {start}
        self._symbols: list[Any] = []
        self._tried = (0, 0)  # So many states have met so many symbols.

    def meet(self, state: Hashable, symbol: Any, following: Hashable) -> None:
        if self._add(state, symbol, following):
            self._symbols.append(symbol)

    def run_ahead(self) -> None:
        states, symbols = self._tried
        for n, state in enumerate(self._states if len(self._symbols) > symbols else ()):
            for symbol in self._symbols[symbols if n < states else 0 :]:
                self._add(state, symbol, _as_state(self._step(state, symbol)))
        self._tried = len(self._states), len(self._symbols)

    def _add(self, state: Hashable, symbol: Any, following: Hashable) -> bool:
        if following in self._known:
            return False
        if len(self._states) == MAX_STATES:
            raise ValueError(
                f"A machine can have {MAX_STATES:,} states, but step reaches more: "
                f"step({state!r:.200}, {symbol!r}) gave another, {following!r:.200}. "
                "Put a limit on any counter or history in the state."
            )
        self._known.add(following)
        self._states.append(following)
        return True


def _as_state(state: Any) -> Hashable:
    # None is most likely a missing return. A tensor hashes by its address, so no two are equal.
    if state is None or type(state).__hash__ is None or isinstance(state, Tensor):
        raise TypeError(
            f"A state must be a plain value such as an int, a string or a tuple, got "
            f"{type(state).__name__}."
        )
    found: Hashable = state
    return found


def tabulate(step: Step, start: Hashable, symbols: Sequence[Any]) -> Table:
    """Ints keep their numbers, unless that makes the machine slower. Otherwise `start` is 0."""
    states, table = _explore(step, start, symbols)
    # Symbols whose columns are equal form one class.
    columns: dict[bytes, int] = {}
    classes = [columns.setdefault(x.tobytes(), len(columns)) for x in table.T]
    table = np.stack([np.frombuffer(x, np.int16) for x in columns], 1)

    limit = MOST_SCANNED_STATES if len(states) <= MOST_SCANNED_STATES else MAX_STATES
    if all(isinstance(state, Integral) and 0 <= int(state) < limit for state in states):
        numbers, reached = np.array(states, np.int16), {int(x): x for x in states}
        states = [reached.get(n, n) for n in range(max(reached) + 1)]
        # A number that is never reached becomes a state that nothing leaves.
        renumbered = np.arange(len(states), dtype=np.int16)[:, None].repeat(len(columns), 1)
        renumbered[numbers] = numbers[table]
        table = renumbered
    return Table(states, table, classes)
