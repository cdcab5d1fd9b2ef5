"""The definition, as a plain loop. Tests and benchmarks check against it."""

from collections.abc import Container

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
