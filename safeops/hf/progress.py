"""How far `generate` has got in a cache, kept on the host."""

from typing import Any, NamedTuple

import torch
from torch import Tensor


class Extent(NamedTuple):
    length: int = 0  # the tokens of each row, padding included
    padding: tuple[int, ...] = ()  # on the left of each row


class Progress:
    """A step counts once it has run, so one that fails leaves the cache where it was.

    The compiled call only sets `done`. Reading a length there would compile it for each one.
    """

    def __init__(self) -> None:
        self.begin(Extent(), Extent())

    @property
    def extent(self) -> Extent:
        return self._after if self.done else self._before

    def begin(self, before: Extent, after: Extent) -> None:
        self._before, self._after, self.done = before, after, False

    def change(self, **fields: Any) -> None:
        extent = self.extent._replace(**fields)
        self.begin(extent, extent)


def extend(before: Extent, mask: Any, batch: int, count: int) -> Extent:
    """After `count` more tokens a row, whose mask must agree with the earlier ones."""
    end = before.length + count
    padding = (0,) * batch if mask is None else _read_padding(mask, batch, before.length, end)
    if before.length > 0:
        if batch != len(before.padding):
            raise ValueError(
                f"The cache holds {len(before.padding)} rows, got {batch}. Repeat them with "
                "batch_repeat_interleave, as beams need, or reset() the cache."
            )
        was, now = ([min(n, before.length) for n in x] for x in (before.padding, padding))
        if was != now:
            raise ValueError(
                f"The cache holds rows with {was} tokens of padding, got {now}. Pass the same "
                "attention_mask, extended, or reset() the cache."
            )
    return Extent(end, padding)


def _read_padding(mask: Any, batch: int, start: int, end: int) -> tuple[int, ...]:
    if not isinstance(mask, Tensor) or mask.ndim != 2:
        raise NotImplementedError("A cache from make_cache takes a 2-D attention_mask only.")
    if mask.shape != (batch, end):
        raise ValueError(
            f"attention_mask must be {[batch, end]}, for the {start} tokens in the cache and the "
            f"new ones, got {list(mask.shape)}. To start afresh, reset() the cache."
        )
    hidden = mask == 0
    holes = hidden[:, 1:] > hidden[:, :-1]
    padding = tuple(torch.where(holes.any(), -1, hidden.sum(1)).tolist())
    if -1 in padding:
        raise NotImplementedError(
            "A cache from make_cache takes padding on the left only, but attention_mask has a 0 "
            "after a 1. Tokenize whole conversations with padding_side='left', or use a Decoder."
        )
    return padding
