"""The segment machine's table, and its steps packed into integers.

A step maps every state to the next. It is a word of FIELD bits per state, where both a field's
place and its content are `state * FIELD`, so applying it is one shift and one mask. No lookup
table has to be copied to the device, which a CUDA graph couldn't capture.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

OUTSIDE, HEADER, HEADER_NEWLINE, BODY, CLOSED = range(5)
TABLE = (
    # start, end, newline, other
    (HEADER, OUTSIDE, OUTSIDE, OUTSIDE),
    (HEADER, HEADER, HEADER_NEWLINE, HEADER),
    (BODY, BODY, BODY, BODY),
    (BODY, CLOSED, BODY, BODY),
    (CLOSED, CLOSED, OUTSIDE, CLOSED),
)
STATES = len(TABLE)
FIELD = 5
FIELD_MASK = 2**FIELD - 1
STEPS = tuple(
    sum(following * FIELD << state * FIELD for state, following in enumerate(column))
    for column in zip(*TABLE, strict=True)
)


def apply(steps: Tensor, fields: Tensor) -> Tensor:
    return steps.bitwise_right_shift(fields).bitwise_and(FIELD_MASK)


def first_inside(include_prefix: bool) -> int:
    """The lowest state that `segment_mask` covers."""
    return HEADER if include_prefix else BODY


def check_states(state: Tensor) -> None:
    """Reads values, so it is for CPU tensors outside a trace."""
    if ((state < 0) | (state >= STATES)).any():
        raise ValueError(
            f"previous.states must be from 0 to {STATES - 1}, got {state.unique().tolist()}. "
            "Pass what segment_fsm returned for the tokens before."
        )


def _is_any(tokens: Tensor, ids: Sequence[int]) -> Tensor:
    found = torch.zeros_like(tokens, dtype=torch.bool)
    for marker in ids:
        found |= tokens == marker
    return found


def segment(
    scan: Callable[[Tensor, Tensor], Tensor],
    tokens: Tensor,
    ids: Sequence[Sequence[int]],
    state: Tensor | None,
    count: Tensor | None,
    include_prefix: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The fields of `Segments` for tokens [B, T], with T ≥ 1.

    `scan(steps [B, T], fields [B])` returns the fields after each step. `ids` are the start, end
    and newline ids. A row whose `state` is no state gets −1 throughout.
    """
    tokens = tokens.long().contiguous()
    is_start, is_end, is_newline = (_is_any(tokens, group) for group in ids)
    steps = torch.full_like(tokens, STEPS[3], dtype=torch.int32)
    for found, step in zip((is_start, is_end, is_newline), STEPS, strict=False):
        steps.masked_fill_(found, step)

    counts = is_start.cumsum(1, dtype=torch.int32)
    if state is None or count is None:
        states = scan(steps, steps.new_zeros(steps.shape[0])) // FIELD
    else:
        clamped = state.clamp(0, STATES - 1)
        states = scan(steps, clamped * FIELD) // FIELD
        states = torch.where((clamped == state)[:, None], states, -1)
        counts = counts + count[:, None]
    states = states.contiguous()
    return states, counts, states >= first_inside(include_prefix), is_end
