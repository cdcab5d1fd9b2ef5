"""Finds where the packed samples of a batch start.

They are marked by `position_ids`, by the offsets `cu_seq_lens_q`, by `seq_idx`, or by a 4-D mask.
"""

from typing import Any, NamedTuple, TypeGuard

import torch
from torch import Tensor
from torch.nn.functional import pad

from safeops._checks import INDEX_DTYPES, check_tensor
from safeops._varlen import check_cu_seqlens, check_offsets

MASKED_SCORE = -1e3  # Adding this or less leaves a key no weight. People use -1e4, -1e9, and so on.


class Mask(NamedTuple):
    """What a call's attention mask says of each token. Only a 4-D mask says what a token sees."""

    real: Tensor | None = None  # [batch, time], false for padding
    sees_earlier: Tensor | None = None  # [batch, time], whether it sees any earlier token
    sees_previous: Tensor | None = None  # [batch, time − 1], whether it sees the one just before


def has_axes(mask: Any, count: int) -> TypeGuard[Tensor]:
    return isinstance(mask, Tensor) and mask.ndim == count


def read_mask(given: Any, tokens: Tensor) -> Mask:
    real = given.get("linear_attention", given.get("conv")) if isinstance(given, dict) else given
    sees_earlier = sees_previous = None
    if has_axes(real, 4):  # It is boolean, or is added to the scores.
        visible = (real > MASKED_SCORE if real.is_floating_point() else real != 0).any(1)
        if real is given:
            sees_earlier = visible.tril(-1).any(2).to(tokens.device)
            sees_previous = visible.diagonal(-1, 1, 2).to(tokens.device)
        real = visible.diagonal(0, 1, 2)
    if not has_axes(real, 2):
        return Mask()
    real = real[:, -tokens.shape[1] :].to(tokens.device) != 0
    return Mask(real.expand(tokens.shape[:2]), sees_earlier, sees_previous)


def refuse_shared_prefix(mask: Mask, starts: Tensor) -> None:
    """A recurrence can't go on from an earlier token than the last."""
    if mask.real is None or mask.sees_earlier is None or mask.sees_previous is None:
        return
    skips = pad(~mask.sees_previous & mask.real[:, :-1], (1, 0))
    if (starts & skips & mask.sees_earlier).any():
        raise NotImplementedError(
            "attention_mask lets packed samples share a prefix, which a recurrent layer can't do. "
            "Repeat the prefix in each sample."
        )


def find_starts(inputs: dict[str, Any], tokens: Tensor, mask: Mask, jumps: bool) -> Tensor | None:
    """`[batch, time]`, true where any mark starts a sample other than a row's first.

    Args:
        jumps: A position that skips ahead starts one too, as it does for stock attention layers
            in a call with no mask and no cache.
    """
    shape, real, found = tokens.shape[:2], mask.real, []
    if (ids := inputs.get("position_ids")) is not None:
        if ids.ndim == 3 and ids.shape[0] == 4:  # The text's axis comes before M-RoPE's three.
            ids = ids[0]
        if ids.ndim == 2:
            steps, follows = find_steps(ids.to(tokens.device).expand(shape), real)
            found.append(follows & (steps != 1 if jumps else steps <= 0))
    if (numbers := inputs.get("seq_idx")) is not None:
        check_tensor("seq_idx", numbers, INDEX_DTYPES)
        if numbers.shape != shape:
            raise ValueError(
                f"seq_idx must be [batch, time] = {list(shape)}, got {list(numbers.shape)}."
            )
        steps, follows = find_steps(numbers.to(tokens.device), real)
        found.append(follows & (steps != 0))
    if (offsets := inputs.get("cu_seq_lens_q")) is not None:
        found.append(_starts_at(offsets, tokens, real))
    if real is not None and mask.sees_earlier is not None:
        found.append(~mask.sees_earlier & real & (real.cumsum(1) > 1))
    return torch.stack(found).any(0) if found else None


def find_steps(values: Tensor, real: Tensor | None) -> tuple[Tensor, Tensor]:
    """Each value less that of the last real token before it, and where both tokens are real."""
    columns = torch.arange(values.shape[1], device=values.device).expand(values.shape)
    real = columns >= 0 if real is None else real
    before = pad(columns.where(real, -1).cummax(1).values[:, :-1], (1, 0), value=-1)
    return values - values.gather(1, before.clamp(min=0)), real & (before >= 0)


def _starts_at(offsets: Tensor, tokens: Tensor, real: Tensor | None) -> Tensor:
    """Where the offsets start a sample. They run over the rows end to end, padding included."""
    batch, length = tokens.shape[:2]
    check_cu_seqlens(offsets, 1, "the tokens", tokens.device)
    if not torch.compiler.is_compiling():
        check_offsets(offsets, batch * length)
        end = int(offsets[-1])
        left_out = end < batch * length if real is None else real.flatten()[end:].any()
        if left_out and (batch > 1 or (real is not None and not real.flatten()[:end].all())):
            raise ValueError(
                f"cu_seq_lens_q must run over all {batch} × {length} tokens, padding included, "
                f"but it ends at {end}. Count the rows as laid end to end."
            )
    starts = torch.zeros(batch * length + 1, dtype=torch.bool, device=tokens.device)
    starts = starts.index_fill(0, offsets.long().clamp(0, batch * length), True)
    return pad(starts[:-1].view(batch, length)[:, 1:], (1, 0))


def count_positions(starts: Tensor, real: Tensor | None) -> Tensor:
    """`[batch, time]`, from 0 in each sample. A row's first one starts after its padding."""
    if real is not None:
        starts = starts | (real & (real.cumsum(1) == 1))
    columns = torch.arange(starts.shape[1], device=starts.device)
    return columns - (columns * starts).cummax(1).values
