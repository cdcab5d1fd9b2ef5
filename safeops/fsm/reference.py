"""The definitions, as plain loops. Tests and benchmarks check against them."""

from collections.abc import Container, Sequence

import torch
from torch import Tensor


def segment_fsm(
    tokens: Tensor,
    start_ids: Container[int],
    end_ids: Container[int],
    newline_ids: Container[int],
    include_prefix: bool = True,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The fields of `Segments`, for tokens [batch, time]."""
    labels = []
    for row in tokens.tolist():
        state = count = 0
        for token in row:
            if state == 0 and token in start_ids:
                state = 1
            elif state == 1 and token in newline_ids:
                state = 2
            elif state == 2:
                state = 3
            elif state == 3 and token in end_ids:
                state = 4
            elif state == 4 and token in newline_ids:
                state = 0
            count += token in start_ids
            labels.append((state, count, token in end_ids))
    table = torch.tensor(labels, dtype=torch.int32, device=tokens.device)
    states, counts, ends = table.reshape(*tokens.shape, 3).unbind(-1)
    return states, counts, states >= (1 if include_prefix else 3), ends.bool()


def token_fsm(
    transitions: Sequence[Sequence[int]],
    token_classes: Sequence[int],
    start: int,
    tokens: Tensor,
    initial_state: Tensor | None = None,
    mask: Tensor | None = None,
    reset: Tensor | None = None,
) -> Tensor:
    """The state after each of tokens [batch, time]."""
    states, vocabulary = [], len(token_classes)
    for b, row in enumerate(tokens.tolist()):
        state = start if initial_state is None else int(initial_state[b])
        moves = [True] * len(row) if mask is None else mask[b].tolist()
        resets = [False] * len(row) if reset is None else reset[b].tolist()
        for token, move, afresh in zip(row, moves, resets, strict=True):
            if afresh:
                state = start
            if move:
                state = transitions[state][token_classes[token] if 0 <= token < vocabulary else 0]
            states.append(state)
    return torch.tensor(states, dtype=torch.int32, device=tokens.device).view(tokens.shape)
