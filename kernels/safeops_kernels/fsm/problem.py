"""A state machine's arguments, as every path takes them.

A step maps every state to the next. For a few states it fits in a word, of FIELD bits per state,
where both a field's place and its content are `state * FIELD`. Applying it is then one shift and
one mask.
"""

from collections.abc import Iterable
from typing import NamedTuple

from torch import Tensor

FIELD = 5
FIELD_MASK = 2**FIELD - 1
MOST_PACKED_STATES = 31 // FIELD


class Tables(NamedTuple):
    transitions: Tensor  # [states, classes], uint8
    token_classes: Tensor  # [vocabulary], int32
    start: int

    @property
    def states(self) -> int:
        return self.transitions.shape[0]


class Markers(NamedTuple):
    """A machine that needs no tensors, and so no copy to the GPU, which a graph couldn't capture.

    Besides states, it gives the count of start tokens, `state >= first_inside` and the end tokens.
    """

    ids: tuple[tuple[int, ...], ...]  # of start, end and newline tokens
    steps: tuple[int, ...]  # as words: for those three, and for other tokens
    states: int
    first_inside: int
    start: int = 0


class Rows(NamedTuple):
    tokens: Tensor  # [B, T]
    state: Tensor | None = None  # [B]. A row whose state is no state gets −1 throughout
    mask: Tensor | None = None  # [B, T], bool, like reset
    reset: Tensor | None = None
    starts: Tensor | None = None  # [B]: the count of start tokens so far


def pack(step: Iterable[int]) -> int:
    return sum(following * FIELD << state * FIELD for state, following in enumerate(step))
