"""The PyTorch path off CUDA: read the index on the host, then work on slices of live slots."""

from dataclasses import dataclass
from itertools import dropwhile

import torch
from einops import rearrange
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from safeops.cache.faults import explain
from safeops_kernels.faults import Fault

QUERY_BLOCK = 512  # bounds the size of a mask


@dataclass
class Run:
    """Neighbouring sequences in neighbouring rows, with the same tokens at the same positions."""

    sequence: int
    row: int
    tokens: slice
    slots: slice
    size: int = 1

    @property
    def sequences(self) -> slice:
        return slice(self.sequence, self.sequence + self.size)

    @property
    def rows(self) -> slice:
        return slice(self.row, self.row + self.size)

    def continues(self, other: "Run") -> bool:
        neighbours = (self.sequence, self.row) == (other.sequences.stop, other.rows.stop)
        return neighbours and (self.tokens, self.slots) == (other.tokens, other.slots)


def find_runs(keys: Tensor, positions: Tensor, rows: Tensor | None) -> list[Run]:
    """The live sequences. Raises IndexError for a bad index."""
    row_count, max_length = keys.shape[:2]
    row_list = range(len(positions)) if rows is None else rows.tolist()
    owners: dict[int, int] = {}
    runs: list[Run] = []

    def bad_index(fault: Fault, found: str) -> IndexError:
        return IndexError(f"Bad cache index: {explain(fault, sequence, keys, found)}")

    for sequence, (row, given) in enumerate(zip(row_list, positions.tolist(), strict=True)):
        live = list(dropwhile(lambda position: position < 0, given))
        first = len(given) - len(live)
        while live and live[-1] < 0:
            live.pop()
        if not live:
            continue
        if max(live) >= max_length:
            raise bad_index(Fault.POSITION_RANGE, str(max(live)))
        if live != list(range(live[0], live[0] + len(live))):
            t = next(t for t in range(1, len(live)) if live[t] != live[t - 1] + 1)
            raise bad_index(Fault.NOT_CONSECUTIVE, f"{live[t]} after {live[t - 1]}")
        if not 0 <= row < row_count:
            raise bad_index(Fault.ROW_RANGE, str(row))
        if owners.setdefault(row, sequence) != sequence:
            raise bad_index(Fault.SHARED_ROW, f"row {row} like sequence {owners[row]}")

        run = Run(sequence, row, slice(first, first + len(live)), slice(live[0], live[-1] + 1))
        if runs and run.continues(runs[-1]):
            runs[-1].size += 1
        else:
            runs.append(run)
    return runs


def write(
    keys: Tensor,
    values: Tensor,
    fault: Tensor,
    k: Tensor,
    v: Tensor,
    positions: Tensor,
    rows: Tensor | None,
) -> None:
    for run in find_runs(keys, positions, rows):
        keys[run.rows, run.slots] = k[run.sequences, run.tokens]
        values[run.rows, run.slots] = v[run.sequences, run.tokens]


def attend(
    keys: Tensor,
    values: Tensor,
    fault: Tensor,
    q: Tensor,
    positions: Tensor,
    rows: Tensor | None,
    scale: float,
) -> Tensor:
    out = q.new_zeros(q.shape)
    if scale <= 0:  # SDPA scales its causal mask too, and −inf must stay −inf
        q, scale = q * (-1 if scale < 0 else 0), -scale or 1.0
    for run in find_runs(keys, positions, rows):
        count = run.tokens.stop - run.tokens.start
        block = count if run.slots.start == 0 else QUERY_BLOCK
        for begin in range(0, count, block):
            end = min(begin + block, count)
            tokens = run.sequences, slice(run.tokens.start + begin, run.tokens.start + end)
            live = run.rows, slice(run.slots.start + end)
            out[tokens] = _attend_last(q[tokens], keys[live], values[live], scale)
    return out


def _attend_last(q: Tensor, k: Tensor, v: Tensor, scale: float) -> Tensor:
    """Causal attention for queries that are the last tokens of k and v. All are [B, ·, H, D]."""
    count, length = q.shape[1], k.shape[1]
    k, v = k.transpose(1, 2), v.transpose(1, 2)
    if count == 1:
        # A group of heads poses as several queries of one head, and so reads its keys once.
        q = rearrange(q, "b 1 (h g) d -> b h g d", h=k.shape[1])
        return rearrange(
            scaled_dot_product_attention(q, k, v, scale=scale), "b h g d -> b 1 (h g) d"
        )
    mask = None
    if count < length:
        mask = q.new_ones(count, length, dtype=torch.bool).tril_(length - count)
    return scaled_dot_product_attention(
        q.transpose(1, 2), k, v, mask, is_causal=mask is None, scale=scale, enable_gqa=True
    ).transpose(1, 2)
