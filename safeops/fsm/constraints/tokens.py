"""Turns an automaton over bytes into a machine over token ids.

A token's transition maps every state to the next, and is its bytes' transitions composed. Tokens
with equal transitions form one class. We compose one byte at a time for the whole vocabulary, and
merge as we go, so the work follows the number of classes and not the number of tokens.
"""

from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from safeops._tokenizers import TokenBytes
from safeops.fsm.constraints.automaton import DEAD, START, Automaton

MAX_ENTRIES = 2**28  # of a transition table, at two bytes each
REJECTED, EMPTY = 0, 1  # the transitions that lead every state to DEAD, and to itself

Integers = NDArray[np.int64]


class Tables(NamedTuple):
    steps: NDArray[np.int16]  # [classes, states]. Class 0 leads every state to DEAD.
    classes: Integers  # [vocabulary]
    ends: list[int]
    checksum: int = 0  # of the text of the tokens that it reads
    start: int = START
    dead: int = DEAD


class _Transitions:
    """Numbers each distinct transition of the automaton's states."""

    def __init__(self, automaton: Automaton) -> None:
        self._states = len(automaton.accepts)
        self._numbers: dict[bytes, int] = {}
        self.rows: list[NDArray[np.int16]] = []
        self._number(np.full(self._states, DEAD, np.int16))
        self._number(np.arange(self._states, dtype=np.int16))
        self._of_byte = np.array([self._number(x) for x in automaton.transitions.T])
        self._composed: dict[tuple[int, int], int] = {}

    def _number(self, row: NDArray[np.int16]) -> int:
        number = self._numbers.setdefault(key := row.tobytes(), len(self.rows))
        if number == len(self.rows):
            self.rows.append(np.frombuffer(key, np.int16))
            if len(self.rows) * self._states > MAX_ENTRIES:
                raise ValueError(
                    f"A machine's table can have {MAX_ENTRIES:,} entries, but this one has "
                    f"{self._states:,} states and over {len(self.rows):,} classes of tokens. List "
                    "fewer values, or lower its longest repeats."
                )
        return number

    def _compose(self, first: int, second: int) -> int:
        if (pair := (first, second)) not in self._composed:
            self._composed[pair] = self._number(self.rows[second].take(self.rows[first]))
        return self._composed[pair]

    def of_texts(self, texts: Sequence[bytes]) -> Integers:
        lengths = np.fromiter(map(len, texts), np.int64, len(texts))
        starts, symbols = lengths.cumsum() - lengths, np.frombuffer(b"".join(texts), np.uint8)
        found, live = np.full(len(texts), EMPTY), np.arange(len(texts))
        for n in range(lengths.max(initial=0)):
            live = live[(lengths[live] > n) & (found[live] != REJECTED)]
            pairs = found[live] << 32 | self._of_byte[symbols[starts[live] + n]]
            distinct, inverse = np.unique(pairs, return_inverse=True)
            composed = [self._compose(*divmod(x, 2**32)) for x in distinct.tolist()]
            found[live] = np.array(composed, np.int64)[inverse]
        return found


def token_tables(
    automaton: Automaton, texts: TokenBytes, special: Collection[int], ends: list[int], size: int
) -> Tables:
    """The machine has `size` ids. It never allows a special one, except `ends` after a match."""
    transitions, later = _Transitions(automaton), texts.later[:size]
    unused = [id for id, text in enumerate(later) if not text or id in special]
    of_tokens = transitions.of_texts(later)
    # The machine starts in a state of its own, where each token reads as a text's first.
    of_first = of_tokens if texts.first is None else transitions.of_texts(texts.first[:size])
    from_start = np.array([row[START] for row in transitions.rows], np.int64)[of_first]
    keys = np.zeros(1 + size, np.int64)  # The first is for the ids outside the vocabulary.
    keys[1:][: len(later)] = of_tokens << 16 | from_start
    keys[1:][unused + ends] = REJECTED << 16 | DEAD
    keys, classes = np.unique(keys, return_inverse=True)

    start, ended = len(automaton.accepts), len(automaton.accepts) + 1
    steps = np.full((len(keys) + 1, ended + 1), DEAD, np.int16)
    for row, key in zip(steps, keys.tolist(), strict=False):
        row[:start], row[start] = transitions.rows[key >> 16], key & 0xFFFF
    del transitions
    accepts = [*automaton.accepts, automaton.accepts[START], True]
    steps[-1, accepts], classes[1:][ends] = ended, len(keys)

    # A vocabulary may lack some bytes, so a state can have no way on. Nothing may lead there.
    is_live = _reaches(steps, ended)
    if not is_live[start]:
        raise ValueError("No text that this tokenizer can write meets the constraint.")
    # Every machine starts at the same number, which a compiled function takes as a constant.
    swapped = np.arange(len(is_live))
    swapped[[START, start]] = start, START
    kept = np.where(is_live, swapped, DEAD).astype(np.int16)
    for row in steps:
        row[:] = kept.take(row.take(swapped))
    return Tables(steps, classes[1:], ends)


def text_checksum(checksums: Integers, classes: NDArray[Any], ends: Sequence[int]) -> int:
    """Two tokenizers give the same if they agree on every token that a machine reads as text."""
    is_read = classes != 0
    is_read[list(ends)] = False
    return int(checksums[: len(classes)].sum(where=is_read[: len(checksums)]))


def _reaches(steps: NDArray[np.int16], goal: int) -> NDArray[np.bool_]:
    """The states from which some tokens lead to `goal`."""
    sources: list[list[int]] = [[] for _ in range(steps.shape[1])]
    for first in range(0, len(sources), 64):
        for state, targets in enumerate(steps[:, first : first + 64].T.copy(), first):
            for target in set(targets[targets != DEAD].tolist()):
                sources[target].append(state)
    found, queue = np.zeros(len(sources), np.bool_), [goal]
    found[goal] = True
    for state in queue:
        for source in sources[state]:
            if not found[source]:
                found[source] = True
                queue.append(source)
    return found
