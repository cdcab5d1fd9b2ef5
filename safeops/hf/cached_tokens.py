"""What a cache from `make_cache` holds, as the host knows it: its length, padding and tokens."""

from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor


class CachedTokens(NamedTuple):
    """The rows of a cache.

    Attributes:
        length: The number of tokens in each row, padding included.
        real: `[rows, length]`, false for padding.
        tokens: `[rows, known, 2]`, the ids and position ids of as many first tokens as are known.
        mrope: `[rows, length]`, under M-RoPE each token's largest position on any axis.
    """

    length: int = 0
    real: NDArray[np.bool_] = np.ones((0, 0), bool)
    tokens: Tensor | None = None
    mrope: Tensor | None = None

    @property
    def rows(self) -> int:
        return len(self.real)

    @property
    def has_unknown(self) -> bool:
        return self.length > (0 if self.tokens is None else self.tokens.shape[1])

    def cropped(self, length: int) -> "CachedTokens":
        if length == 0:
            return CachedTokens()
        parts = (None if x is None else x[:, :length].clone() for x in (self.tokens, self.mrope))
        return CachedTokens(length, self.real[:, :length], *parts)

    def select(self, rows: list[int]) -> "CachedTokens":
        parts = (None if x is None else x[rows] for x in (self.tokens, self.mrope))
        return CachedTokens(self.length, self.real[rows], *parts)

    def rope_deltas(self) -> Tensor:
        """`[rows, 1]`: each row's next M-RoPE position, less its number of tokens."""
        assert self.mrope is not None
        real = torch.from_numpy(self.real).to(self.mrope.device)
        return (self.mrope.where(real, -1).amax(1) + 1 - real.sum(1))[:, None]

    def extended(self, mask: Any, batch: int, count: int) -> "CachedTokens":
        """After `count` more tokens a row, whose mask must agree with earlier ones. It syncs."""
        end = self.length + count
        real = np.ones((batch, end), bool) if mask is None else _read_mask(mask, batch, self, end)
        if self.length > 0:
            if batch != self.rows:
                raise ValueError(
                    f"The cache holds {self.rows} rows, got {batch}. Repeat them with "
                    "batch_repeat_interleave, as beams need, or reset() the cache."
                )
            if not np.array_equal(self.real, real[:, : self.length]):
                raise ValueError(
                    f"The cache holds rows with {(~self.real).sum(1).tolist()} tokens of padding, "
                    "and attention_mask puts it elsewhere. Pass the same attention_mask, extended, "
                    "or reset() the cache."
                )
        return self._replace(length=end, real=real)

    def common_prefix(self, prompt: "CachedTokens") -> "CachedTokens":
        """As much of this as every row of the prompt starts with. It syncs.

        The prompt's last token is left out, because its logits are needed.
        """
        if self.tokens is None or prompt.tokens is None or (rows := prompt.rows) > self.rows:
            return CachedTokens()
        length = min(self.tokens.shape[1], prompt.length - 1)
        same = self.tokens[:rows, :length] == prompt.tokens[:, :length].to(self.tokens.device)
        same_masks = self.real[:rows, :length] == prompt.real[:, :length]
        columns = (same.all(2).cpu().numpy() & same_masks).all(0)
        return self.select(list(range(rows))).cropped(int(columns.cumprod().sum()))


def _read_mask(mask: Any, batch: int, before: CachedTokens, end: int) -> NDArray[np.bool_]:
    if not isinstance(mask, Tensor) or mask.ndim != 2:
        raise NotImplementedError("A cache from make_cache takes a 2-D attention_mask only.")
    if mask.shape != (batch, end):
        raise ValueError(
            f"attention_mask must be {[batch, end]}, for the {before.length} tokens in the cache "
            f"and the new ones, got {list(mask.shape)}. To start afresh, reset() the cache."
        )
    return (mask != 0).cpu().numpy()


class Progress:
    """The cache before and after a step. A step that fails leaves the cache where it was.

    The compiled call only sets `done`. Reading a length there would compile it for each one.
    """

    def __init__(self) -> None:
        self.begin(CachedTokens(), CachedTokens())

    @property
    def cached(self) -> CachedTokens:
        return self._after if self.done else self._before

    @property
    def planned(self) -> CachedTokens:
        return self._after

    @property
    def has_failed(self) -> bool:
        """Whether a step began and didn't end. Some layers may have run it."""
        return not self.done and self._after is not self._before

    def begin(self, before: CachedTokens, after: CachedTokens) -> None:
        self._before, self._after, self.done = before, after, False

    def change(self, cached: CachedTokens) -> None:
        self.begin(cached, cached)

    def record(self, tokens: Tensor | None) -> None:
        """Note the tokens of the step that has begun. Nothing is known past an unknown token."""
        if tokens is None or self._before.has_unknown:
            return
        known = self._before.tokens
        tokens = tokens if known is None else torch.cat([known, tokens.to(known.device)], 1)
        self._after = self._after._replace(tokens=tokens)

    def record_mrope(self, position_ids: Tensor) -> None:
        """Note that step's positions. Of four axes, the first counts tokens."""
        new = position_ids[-3:].amax(0) if position_ids.ndim == 3 else position_ids
        new, known = new.expand(self._after.rows, -1), self._before.mrope
        self._after = self._after._replace(
            mrope=new.clone() if known is None else torch.cat([known, new.to(known)], 1)
        )

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        for name in ("_before", "_after"):
            length, counts, tokens = state[name][:3]
            if isinstance(counts, tuple):  # Format 1 counted each row's padding, all on the left.
                real = np.arange(length) >= np.array(counts)[:, None]
                setattr(self, name, CachedTokens(length, real, tokens))
