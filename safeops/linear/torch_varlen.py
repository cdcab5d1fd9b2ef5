"""Which tokens the PyTorch path takes at each step: a chunk of every row, or of one sequence.

Token tensors are [B, T, H, D], chunks are [B, H, C, D] and states are [B, H, K, V].
"""

from collections.abc import Iterable

import torch
from torch import Tensor

from safeops._varlen import are_bad_offsets
from safeops_kernels.common.hardware import cdiv

CHUNK = 64
Results = Iterable[Tensor | None]


class Layout:
    """Sequences of one length, a row each."""

    def __init__(self, length: int) -> None:
        self.steps = max(1, cdiv(length, CHUNK))

    def prepare(self, results: Results, given: Tensor | None, wanted: Tensor | None) -> None:
        """Prepare results for `write`, and states for `leave`, which an empty sequence may skip."""

    def read(self, x: Tensor, step: int) -> Tensor:
        return x[:, step * CHUNK : (step + 1) * CHUNK].transpose(1, 2)

    def write(self, x: Tensor, step: int, chunk: Tensor) -> None:
        self.read(x, step).copy_(chunk)

    def enter(self, state: Tensor, given: Tensor | None, step: int, *, reverse: bool) -> Tensor:
        """The state that a step starts from: a given one at a sequence's edge."""
        at_edge = step == (self.steps - 1 if reverse else 0)
        return given if at_edge and given is not None else state

    def leave(self, state: Tensor, wanted: Tensor | None, step: int, *, reverse: bool) -> None:
        """Store the state that a step ends with, if it is a sequence's last."""
        if wanted is not None and step == (0 if reverse else self.steps - 1):
            wanted.copy_(state)

    def finish(self, results: Results) -> None:
        """Fill all that a pass has written with NaN, if the offsets are bad."""


class VarlenLayout(Layout):
    """Packed sequences, each of which takes a step for each of its chunks.

    Reading `cu_seqlens` would sync on a GPU. There we know only a bound on the number of steps, so
    steps with no tokens follow the last.
    """

    def __init__(self, length: int, cu_seqlens: Tensor) -> None:
        count, offsets = len(cu_seqlens) - 1, cu_seqlens.long()
        self.bad = are_bad_offsets(offsets, length)
        offsets = offsets.masked_fill(self.bad, 0)
        lengths = offsets.diff()
        chunk = CHUNK if offsets.is_cpu else min(CHUNK, cdiv(length, count))
        taken = (lengths + chunk - 1) // chunk
        if offsets.is_cpu:
            chunk, self.steps = max(1, min(chunk, int(lengths.max()))), max(1, int(taken.sum()))
        else:
            self.steps = length // chunk + min(count, length)

        first_steps = taken.cumsum(0) - taken
        step = torch.arange(self.steps, device=offsets.device)
        self.sequence = torch.searchsorted(first_steps, step, right=True) - 1
        self.opens = step == first_steps[self.sequence]
        self.closes = self.opens.roll(-1)
        start = offsets[self.sequence] + (step - first_steps[self.sequence]) * chunk
        tokens = start[:, None] + torch.arange(chunk, device=offsets.device)
        self.beyond = tokens >= offsets[self.sequence + 1, None]
        self.tokens = tokens.clamp(max=length - 1)

    def prepare(self, results: Results, given: Tensor | None, wanted: Tensor | None) -> None:
        for result in results:
            if result is not None:
                result.zero_()
        if wanted is not None:
            wanted[:] = 0 if given is None else given

    def read(self, x: Tensor, step: int) -> Tensor:
        # Not index_select, which on a CPU first copies all of an x that isn't contiguous.
        chunk = x[:, self.tokens[step]].transpose(1, 2)
        return chunk.masked_fill_(self.beyond[step, :, None], 0)

    def write(self, x: Tensor, step: int, chunk: Tensor) -> None:
        chunk = chunk.masked_fill(self.beyond[step, :, None], 0)
        # Adding zeros leaves other sequences' tokens as they are, in any order.
        x.index_add_(1, self.tokens[step], chunk.transpose(1, 2).to(x.dtype))

    def enter(self, state: Tensor, given: Tensor | None, step: int, *, reverse: bool) -> Tensor:
        at_edge = (self.closes if reverse else self.opens)[step]
        if given is None:
            return state.masked_fill(at_edge, 0)
        return given[self.sequence[step, None]].where(at_edge, state)

    def leave(self, state: Tensor, wanted: Tensor | None, step: int, *, reverse: bool) -> None:
        if wanted is not None:
            wanted.index_copy_(0, self.sequence[step, None], state)

    def finish(self, results: Results) -> None:
        for result in results:
            if result is not None:
                result.masked_fill_(self.bad, torch.nan)
