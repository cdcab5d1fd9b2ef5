"""What a cache holds, and how far `generate` has got in it."""

from typing import Any, NamedTuple

import torch
from torch import Tensor


class Extent(NamedTuple):
    length: int = 0  # the tokens of each row, padding included
    padding: tuple[int, ...] = ()  # on the left of each row
    # [rows, known, 2]: the ids and position ids of the first tokens, as far as they are known
    tokens: Tensor | None = None

    def cropped(self, length: int) -> "Extent":
        if length == 0:
            return Extent()
        tokens = None if self.tokens is None else self.tokens[:, :length].clone()
        return Extent(length, self.padding, tokens)

    def select(self, rows: list[int]) -> "Extent":
        tokens = None if self.tokens is None else self.tokens[rows]
        return Extent(self.length, tuple(self.padding[row] for row in rows), tokens)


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

    def change(self, extent: Extent) -> None:
        self.begin(extent, extent)

    def record(self, tokens: Tensor | None) -> None:
        """Note the tokens of the step that has begun. Nothing is known past an unknown token."""
        known, length = self._before.tokens, self._before.length
        if tokens is None or length != (0 if known is None else known.shape[1]):
            return
        tokens = tokens if known is None else torch.cat([known, tokens.to(known.device)], 1)
        self._after = self._after._replace(tokens=tokens)


def identify(inputs: dict[str, Any]) -> Tensor | None:
    """A call's tokens as `Extent` has them, or None if their keys depend on more than that."""
    ids, positions = inputs.get("input_ids"), inputs.get("position_ids")
    others = inputs.get("inputs_embeds"), inputs.get("token_type_ids")
    if ids is None or positions is None or any(x is not None for x in others):
        return None
    return torch.stack([ids.long(), positions.to(ids.device).long().expand_as(ids)], 2)


def shared_start(held: Extent, prompt: Extent) -> Extent:
    """As much of `held` as every row of the prompt starts with. It syncs.

    The prompt's last token is left out, because its logits are needed.
    """
    rows = len(prompt.padding)
    if held.tokens is None or prompt.tokens is None or rows > len(held.padding):
        return Extent()
    paddings = zip(held.padding, prompt.padding, strict=False)
    length = min(
        held.tokens.shape[1], prompt.length - 1, *(min(x) for x in paddings if x[0] != x[1])
    )
    same = held.tokens[:rows, :length] == prompt.tokens[:, :length].to(held.tokens.device)
    return held.select(list(range(rows))).cropped(int(same.all(2).all(0).cumprod(0).sum()))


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
    return Extent(end, padding, before.tokens)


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
