"""The transformers `Cache` that `make_cache` returns.

Before each step, and outside what it compiles, `generate` asks the model for an attention mask.
There we plan the step, on the host, and answer with the step's positions. So the compiled
call sees one small tensor, and no number that changes.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple, NoReturn

import numpy as np
import torch
from torch import Tensor
from transformers.cache_utils import Cache, CacheLayerMixin

from safeops.hf import attention
from safeops.hf.attention import EXTRA_OUTPUTS, POSITIONS, VIEW
from safeops.hf.models import spec_of
from safeops.hf.packing import PACKING_ARGUMENTS, first_given

attention.register()  # A cache may be unpickled in a new process.


class CachedTokens(NamedTuple):
    """What a cache holds.

    Attributes:
        length: The number of tokens in each row, padding included.
        padding: How many of them are padding, on the left of each row.
        tokens: `[rows, known, 2]`, the ids and position ids of as many first tokens as are known.
    """

    length: int = 0
    padding: tuple[int, ...] = ()
    tokens: Tensor | None = None

    def cropped(self, length: int) -> "CachedTokens":
        if length == 0:
            return CachedTokens()
        tokens = None if self.tokens is None else self.tokens[:, :length].clone()
        return CachedTokens(length, self.padding, tokens)

    def select(self, rows: list[int]) -> "CachedTokens":
        tokens = None if self.tokens is None else self.tokens[rows]
        return CachedTokens(self.length, tuple(self.padding[row] for row in rows), tokens)


class Progress:
    """The cache before and after a step. A step that fails leaves the cache where it was.

    The compiled call only sets `done`. Reading a length there would compile it for each one.
    """

    def __init__(self) -> None:
        self.begin(CachedTokens(), CachedTokens())

    @property
    def cached(self) -> CachedTokens:
        return self._after if self.done else self._before

    def begin(self, before: CachedTokens, after: CachedTokens) -> None:
        self._before, self._after, self.done = before, after, False

    def change(self, cached: CachedTokens) -> None:
        self.begin(cached, cached)

    def record(self, tokens: Tensor | None) -> None:
        """Note the tokens of the step that has begun. Nothing is known past an unknown token."""
        known, length = self._before.tokens, self._before.length
        if tokens is None or length != (0 if known is None else known.shape[1]):
            return
        tokens = tokens if known is None else torch.cat([known, tokens.to(known.device)], 1)
        self._after = self._after._replace(tokens=tokens)


class _Layer(CacheLayerMixin):  # type: ignore[misc]
    """What transformers asks of a layer. The cache as a whole does the work."""

    is_compileable = is_croppable = True
    is_sliding = supports_early_init = False

    def __init__(self, progress: Progress, max_length: int) -> None:
        super().__init__()
        self.progress, self.max_length, self.is_initialized = progress, max_length, True

    def _refuse(self, *_: object, **__: object) -> NoReturn:
        raise NotImplementedError(
            "A cache from safeops.hf.make_cache serves only a model that make_cache was called "
            "with."
        )

    update = lazy_initialization = get_mask_sizes = _refuse

    def get_seq_length(self) -> int:
        return self.progress.cached.length

    def get_max_length(self) -> int:
        return self.max_length


class GenerationCache(Cache):  # type: ignore[misc]
    """Made by `make_cache`.

    Attributes:
        caches: Each layer's `KVCache`. Padding takes no slot in them.
    """

    _prompt_length: int | None = None  # It is set until a whole prompt is compared with our tokens.
    _follows = False  # The prompt is only the new tokens, which go on from ours.

    def __init__(self, caches: Any) -> None:
        self.caches, self._progress = caches, Progress()
        super().__init__(layers=[_Layer(self._progress, cache.keys.shape[1]) for cache in caches])

    def reset(self) -> None:
        self._progress.change(CachedTokens())

    def crop(self, tokens_to_remove: int) -> None:
        """Forget the last tokens. As in transformers, their number is given as a negative one."""
        if tokens_to_remove > 0:
            raise ValueError(
                f"crop takes minus the number of tokens to remove, got {tokens_to_remove}."
            )
        length = max(self.get_seq_length() + int(tokens_to_remove), 0)
        self._progress.change(self._progress.cached.cropped(length))

    def batch_select_indices(self, indices: Tensor) -> None:
        """Row n goes on from row `indices[n]`."""
        held = self._progress.cached
        if held.length == 0:
            return
        rows = torch.arange(len(held.padding), device="cpu")[torch.as_tensor(indices).cpu()]
        self._check_rows(len(rows))
        sources = rows.to(self.caches[0].keys.device)
        targets = torch.arange(len(rows), device=sources.device)
        for cache in self.caches:
            cache.copy_rows(sources, targets, length=held.length)
        self._progress.change(held.select(rows.tolist()))

    def reorder_cache(self, beam_idx: Tensor) -> None:
        self.batch_select_indices(beam_idx)

    def batch_repeat_interleave(self, repeats: int) -> None:
        rows = torch.arange(len(self._progress.cached.padding))
        self.batch_select_indices(rows.repeat_interleave(repeats))

    def __repr__(self) -> str:
        layers = f"{len(self.caches)} × {self.caches[0]}"
        return f"GenerationCache({self.get_seq_length()} tokens in {layers})"

    @contextmanager
    def generating(self, count: int, mask: Any, embedded: bool) -> Iterator[None]:
        """Wrap a `generate` on `count` tokens. A longer mask says that they follow ours."""
        earlier = mask.shape[1] - count if isinstance(mask, Tensor) and mask.ndim == 2 else 0
        if earlier != 0 and (embedded or earlier != self.get_seq_length()):
            raise ValueError(
                f"attention_mask must cover the prompt's {count} tokens, or for input_ids those "
                f"and the {self.get_seq_length()} in the cache before them, got {list(mask.shape)}."
            )
        self._prompt_length, self._follows = None if earlier else count, earlier > 0
        try:
            yield
        finally:
            self._prompt_length, self._follows = None, False

    def keep_matching(self, prompt: dict[str, Any], beams: int) -> None:
        """Forget the tokens that a whole prompt doesn't start with. `generate` feeds the rest."""
        held = self._progress.cached
        if self._follows:
            firsts = [row - row % beams for row in range(len(held.padding))]
            if held.tokens is not None and not torch.equal(held.tokens, held.tokens[firsts]):
                raise ValueError(
                    "A prompt's beams must start from the same tokens, but the cache's rows "
                    "differ, as after a beam search. Pass the whole conversation."
                )
        elif held.length > 0:
            batch, count = first_given(prompt, "inputs_embeds", "input_ids").shape[:2]
            self._check_room(batch, count)
            wanted = _extend(CachedTokens(), prompt.get("attention_mask"), batch, count)
            self._progress.change(
                _common_prefix(held, wanted._replace(tokens=_ids_and_positions(prompt)))
            )
        self._prompt_length = None

    def starts_afresh(self, mask: Any, count: int) -> bool:
        """Whether this step feeds the whole text, as the first with guessed tokens does."""
        unchecked, self._prompt_length = self._prompt_length, None
        if mask is not None:
            afresh = bool(mask.shape[-1] == count)
        else:
            afresh = unchecked is not None and count >= unchecked
        if unchecked is not None and not afresh and self.get_seq_length() > 0:
            raise NotImplementedError(
                f"This way of generating would go on from the {self.get_seq_length()} tokens in "
                "the cache without comparing them with the prompt. First reset() the cache."
            )
        if afresh and self._follows:  # transformers 5.17's chunked prefill does this.
            raise NotImplementedError(
                "This way of generating starts from the first token. Pass the whole conversation."
            )
        return afresh

    def record(self, inputs: dict[str, Any]) -> None:
        """Note the tokens of the step just planned."""
        self._progress.record(_ids_and_positions(inputs))

    def plan(
        self, base_model: Any, mask: Any, batch: int, count: int, afresh: bool = False
    ) -> Tensor:
        """Begin a step of `count` tokens a row, and return their positions. A mask syncs."""
        first, before = self.caches[0], CachedTokens() if afresh else self._progress.cached
        self._check_room(batch, end := before.length + count)
        attention.check_cache_fits(base_model, first, "Call make_cache again.")
        if [cache.window for cache in self.caches] != spec_of(base_model).windows(base_model):
            raise ValueError("This cache was made for another model. Call make_cache again.")
        after = _extend(before, mask, batch, count)
        if before.length == 0 or VIEW not in vars(base_model):  # The model may have changed.
            vars(base_model)[VIEW] = attention.make_view(base_model)  # setattr would add a child.
        self._progress.begin(before, after)
        positions = np.arange(before.length, end) - np.array(after.padding)[:, None]
        return torch.from_numpy(positions).to(first.keys.device, non_blocking=True)

    def forward(self, base_model: Any, inputs: dict[str, Any]) -> Any:
        """Run one call of the base model on these caches."""
        for name in EXTRA_OUTPUTS:
            asked = inputs.pop(name, None)
            if getattr(base_model.config, name, False) if asked is None else asked:
                raise NotImplementedError(f"A cache from make_cache can't serve {name}=True.")
        if inputs.pop("use_cache", None) is False:
            raise ValueError("A cache from make_cache needs use_cache=True. Pass that with it.")
        if inputs.pop("is_causal", None) is False:
            raise NotImplementedError("A cache from make_cache can't serve is_causal=False.")
        if first_given(inputs, *PACKING_ARGUMENTS) is not None:
            raise ValueError("A cache from make_cache can't hold packed sequences. Use a Decoder.")
        as_tuple = inputs.pop("return_dict", None) is False
        mask = inputs.pop("attention_mask", None)
        if isinstance(mask, dict) and POSITIONS in mask:
            positions = mask[POSITIONS]
        else:
            positions = self._plan_direct_call(base_model, mask, inputs)
        view = getattr(base_model, VIEW)
        outputs = attention.run_view(view.forward, list(self.caches), positions, **inputs)
        self._progress.done = True
        name = "cache" if "cache" in type(outputs).__dataclass_fields__ else "past_key_values"
        outputs = type(outputs)(last_hidden_state=outputs.last_hidden_state, **{name: self})
        return outputs.to_tuple() if as_tuple else outputs

    def _plan_direct_call(self, base_model: Any, mask: Any, inputs: dict[str, Any]) -> Tensor:
        """Plan a call of the model that doesn't come from `generate`."""
        if torch.compiler.is_compiling():
            raise NotImplementedError(
                "A cache from make_cache is compiled by generate alone. For your own loop, compile "
                "a safeops.hf.Decoder."
            )
        if (tokens := first_given(inputs, "input_ids", "inputs_embeds")) is None:
            raise ValueError("The model needs input_ids or inputs_embeds.")
        start, (batch, count) = self.get_seq_length(), tokens.shape[:2]
        if inputs.get("position_ids") is None:
            inputs["position_ids"] = torch.arange(start, start + count, device=tokens.device)[None]
        positions = self.plan(base_model, mask, batch, count)
        self.record(inputs)
        return positions

    def _check_room(self, batch: int, length: int) -> None:
        if length > (most := self.get_max_length()):
            raise IndexError(
                f"That makes {length} tokens, but the cache has max_length={most}. Make a longer "
                "one, with room for any guessed tokens, or reset() it if direct calls have left an "
                "earlier conversation in it."
            )
        self._check_rows(batch)

    def _check_rows(self, batch: int) -> None:
        if batch > (rows := len(self.caches[0].keys)):
            raise ValueError(
                f"The cache has batch_size={rows}, got {batch} rows. It needs the prompts times "
                "num_beams or num_return_sequences."
            )


def _ids_and_positions(inputs: dict[str, Any]) -> Tensor | None:
    """A call's ids and position ids, or None if its keys and values depend on more than those."""
    ids, positions = inputs.get("input_ids"), inputs.get("position_ids")
    other = first_given(inputs, "inputs_embeds", "token_type_ids")
    if ids is None or positions is None or other is not None:
        return None
    return torch.stack([ids.long(), positions.to(ids.device).long().expand_as(ids)], 2)


def _common_prefix(held: CachedTokens, prompt: CachedTokens) -> CachedTokens:
    """As much of `held` as every row of the prompt starts with. It syncs.

    The prompt's last token is left out, because its logits are needed.
    """
    rows = len(prompt.padding)
    if held.tokens is None or prompt.tokens is None or rows > len(held.padding):
        return CachedTokens()
    paddings = zip(held.padding, prompt.padding, strict=False)
    differences = [min(old, new) for old, new in paddings if old != new]
    length = min(held.tokens.shape[1], prompt.length - 1, *differences)
    same = held.tokens[:rows, :length] == prompt.tokens[:, :length].to(held.tokens.device)
    return held.select(list(range(rows))).cropped(int(same.all(2).all(0).cumprod(0).sum()))


def _extend(before: CachedTokens, mask: Any, batch: int, count: int) -> CachedTokens:
    """What is cached after `count` more tokens a row, whose mask must agree with earlier ones."""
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
    return CachedTokens(end, padding, before.tokens)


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
