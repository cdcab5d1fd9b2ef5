"""The PyTorch path on CUDA, for what the kernels don't cover.

Learning the live length would sync with the host and break CUDA graphs, so this path masks where
`sliced` slices. Its time follows `max_length`.
"""

import torch
from einops import einsum, rearrange
from torch import Tensor

from safeops_kernels.faults import FAULT_SPAN, Fault

SLOT_BLOCK = 512  # bounds the size of the scores


def _screen(
    keys: Tensor, fault: Tensor, positions: Tensor, rows: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Each sequence's row, forced into range, and whether it is bad. Records the fault."""
    row_count, max_length = keys.shape[:2]
    sequences = torch.arange(len(positions), device=keys.device)
    rows = sequences if rows is None else rows.long()
    safe_rows = rows.clamp(0, row_count - 1)
    live = positions >= 0
    active = live.any(1)
    steps = (live[:, :-1] & (positions[:, 1:] == positions[:, :-1] + 1)).sum(1)
    users = rows.new_zeros(row_count).index_add_(
        0, safe_rows, (active & (rows == safe_rows)).long()
    )

    faults = torch.where(users[safe_rows] > 1, Fault.SHARED_ROW.value, Fault.NONE.value)
    faults.masked_fill_(rows != safe_rows, Fault.ROW_RANGE.value)
    faults.masked_fill_(steps != live.sum(1) - 1, Fault.NOT_CONSECUTIVE.value)
    faults.masked_fill_((positions >= max_length).any(1), Fault.POSITION_RANGE.value)
    bad = active & (faults != Fault.NONE.value)
    fault.clamp_(min=((sequences * FAULT_SPAN + faults) * bad).max())
    return safe_rows, bad


def write(
    keys: Tensor,
    values: Tensor,
    fault: Tensor,
    k: Tensor,
    v: Tensor,
    positions: Tensor,
    rows: Tensor | None,
) -> None:
    rows, bad = _screen(keys, fault, positions, rows)
    kept = ((positions >= 0) & ~bad[:, None]).flatten()
    # Shapes can't depend on values, so every token writes. A dropped one repeats a kept one's
    # write; if none is kept, they all write back what one slot already holds.
    source = torch.where(kept, torch.arange(len(kept), device=kept.device), kept.int().argmax())
    sequence, token = source // positions.shape[1], source % positions.shape[1]
    slots = rows[sequence], positions[sequence, token].clamp(0, keys.shape[1] - 1)
    for buffer, new in ((keys, k), (values, v)):
        buffer[slots] = torch.where(kept.any(), new[sequence, token], buffer[slots])


def attend(
    keys: Tensor,
    values: Tensor,
    fault: Tensor,
    q: Tensor,
    positions: Tensor,
    rows: Tensor | None,
    scale: float,
) -> Tensor:
    rows, bad = _screen(keys, fault, positions, rows)
    dtype = torch.promote_types(q.dtype, torch.float32)
    query = rearrange(q.to(dtype) * scale, "b t (h g) d -> b t h g d", h=keys.shape[2])
    out = torch.zeros_like(query)
    total = query.new_zeros(*query.shape[:-1], 1)
    maximum = torch.full_like(total, torch.finfo(dtype).min)

    for begin in range(0, keys.shape[1], SLOT_BLOCK):
        k, v = (x[rows, begin : begin + SLOT_BLOCK].to(dtype) for x in (keys, values))
        slots = torch.arange(begin, begin + k.shape[1], device=q.device)
        hidden = slots > positions[:, :, None]
        v.masked_fill_(hidden.all(1)[:, :, None, None], 0)  # a zero weight doesn't cancel NaN
        scores = einsum(query, k, "b t h g d, b n h d -> b t h g n")
        scores.masked_fill_(hidden[:, :, None, None], -torch.inf)
        new_maximum = torch.maximum(maximum, scores.amax(-1, keepdim=True))
        weights, shrink = (scores - new_maximum).exp(), (maximum - new_maximum).exp()
        out = out * shrink + einsum(weights, v, "b t h g n, b n h d -> b t h g d")
        total = total * shrink + weights.sum(-1, keepdim=True)
        maximum = new_maximum

    out = q.new_empty(q.shape).copy_((out / total).flatten(2, 3))
    out.masked_fill_(bad[:, None, None, None], torch.nan)
    return out.masked_fill_(positions[:, :, None, None] < 0, 0)
