"""The transformers `Cache` that `make_cache` returns.

Before each step, and outside what it compiles, `generate` asks the model for an attention mask.
There we plan the step, on the host, and answer with the step's positions. So the compiled
call sees one small tensor, and no number that changes.
"""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any, NamedTuple, NoReturn

import numpy as np
import torch
from torch import Tensor
from transformers.cache_utils import Cache, CacheLayerMixin

from safeops.cache import KVCache, StateCache
from safeops.hf import probe
from safeops.hf.attention import own_masks
from safeops.hf.cached_tokens import CachedTokens, Progress
from safeops.hf.context import ForwardContext, Plan, run_view
from safeops.hf.inputs import (
    has_mrope,
    holds_more_than_ids,
    ids_and_positions,
    marks_argument,
    needs_own_masks,
    reorder,
)
from safeops.hf.mixers import check_caches_fit, first_kv_cache
from safeops.hf.models import spec_of
from safeops.hf.packing import PACKING_ARGUMENTS, first_given
from safeops.hf.rotary import FEED_ANEW
from safeops.hf.subclass import CACHE_ARGUMENTS
from safeops.hf.view import EXTRA_OUTPUTS, make_view

# `generate` passes a step's plan to the model as its mask, under these keys.
POSITIONS = "safeops_positions"
ORDER = "safeops_order"  # With padding between tokens, the columns in the order that we feed them.

LENGTHS = "safeops_lengths"  # Each token's sequence's, where rotary frequencies depend on that.


def _passes(limit: int, shorter: np.ndarray, longer: np.ndarray | int) -> bool:
    """Whether some row is within the limit at the first of its two lengths alone."""
    return bool(((shorter <= limit) & (longer > limit)).any())


class _View(NamedTuple):
    body: Any  # the model's own
    view: Any
    plan: Plan
    marks: str | None  # the argument that marks the tokens of images


class _Layer(CacheLayerMixin):  # type: ignore[misc]
    """What transformers asks of a layer. The cache as a whole does the work."""

    is_compileable = is_croppable = True
    is_sliding = supports_early_init = False

    def __init__(self, progress: Progress, max_length: int, is_croppable: bool) -> None:
        super().__init__()
        self.is_croppable = is_croppable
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
        caches: Each mixer's `KVCache` or `StateCache`. Padding takes no slot in them.
    """

    _prompt_length: int | None = None  # It is set until a whole prompt is compared with our tokens.
    follows = False  # The prompt is only the new tokens, which go on from ours.
    _autocast: torch.dtype | None = None  # that the model's forward runs under
    _view: _View | None = None  # of the model that it serves now
    _steady_length: int | None = None  # Past it, rotary frequencies depend on a row's length.
    _has_late_keys = False  # A row was cropped back to it, and holds keys of later frequencies.

    def __init__(
        self, caches: Any, max_length: int, autocast: torch.dtype | None, steady_length: int | None
    ) -> None:
        self._steady_length = steady_length
        self.caches, self._progress, self._autocast = caches, Progress(), autocast
        super().__init__(
            layers=[_Layer(self._progress, max_length, type(x) is KVCache) for x in caches]
        )

    @property
    def _has_states(self) -> bool:
        """A recurrent state can go on or start afresh, but can't go back."""
        return any(isinstance(cache, StateCache) for cache in self.caches)

    @property
    def _stored(self) -> Tensor:
        """A buffer whose first axis is the rows."""
        first = first_kv_cache(self.caches)
        stored: Tensor = self.caches[0].states if first is None else first.keys
        return stored

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_view": None}

    def reset(self) -> None:
        self._progress.change(CachedTokens())

    def crop(self, tokens_to_remove: int) -> None:
        """Forget the last tokens. As in transformers, their number is given as a negative one."""
        if tokens_to_remove > 0:
            raise ValueError(
                f"crop takes minus the number of tokens to remove, got {tokens_to_remove}."
            )
        length = max(self.get_seq_length() + int(tokens_to_remove), 0)
        if self._has_states and 0 < length < self.get_seq_length():
            raise NotImplementedError(
                "A hybrid model's recurrent states can't forget tokens, so its cache can't be "
                "cropped. reset() it, or keep a copy.deepcopy of it from before those tokens."
            )
        if tokens_to_remove:
            held, steady = self._progress.cached, self._steady_length
            kept = held.cropped(length)
            if steady is not None and length > 0:
                self._has_late_keys |= _passes(steady, kept.real.sum(1), held.real.sum(1))
            self._progress.change(kept)

    def batch_select_indices(self, indices: Tensor) -> None:
        """Row n goes on from row `indices[n]`."""
        held = self._progress.cached
        if held.length == 0:
            return
        rows = torch.arange(held.rows, device="cpu")[torch.as_tensor(indices).cpu()]
        self._check_rows(len(rows))
        sources = rows.to(self._stored.device)
        targets = torch.arange(len(rows), device=sources.device)
        for cache in self.caches:
            slots = {"length": held.length} if isinstance(cache, KVCache) else {}
            cache.copy_rows(sources, targets, **slots)
        self._progress.change(held.select(rows.tolist()))

    def reorder_cache(self, beam_idx: Tensor) -> None:
        self.batch_select_indices(beam_idx)

    def batch_repeat_interleave(self, repeats: int) -> None:
        rows = torch.arange(self._progress.cached.rows)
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
        self._prompt_length, self.follows = None if earlier else count, earlier > 0
        self._view = None  # The model may have changed.
        try:
            yield
        finally:
            self._prompt_length, self.follows, self._view = None, False, None

    def keep_matching(self, prompt: dict[str, Any], beams: int) -> None:
        """Forget the tokens that a whole prompt doesn't start with. `generate` feeds the rest."""
        held, mask = self._progress.cached, prompt.get("attention_mask")
        if isinstance(mask, Tensor) and mask.ndim == 2 and not mask[:, -1].all():
            raise NotImplementedError(
                "generate can't go on from padding, but a row of attention_mask ends with a 0. "
                "Tokenize each turn with padding_side='left'."
            )
        if self.follows:
            firsts = [row - row % beams for row in range(held.rows)]
            if held.tokens is not None and not torch.equal(held.tokens, held.tokens[firsts]):
                raise ValueError(
                    "A prompt's beams must start from the same tokens, but the cache's rows "
                    "differ, as after a beam search. Pass the whole conversation."
                )
        elif held.length > 0:
            batch, count = first_given(prompt, "inputs_embeds", "input_ids").shape[:2]
            self._check_room(batch, count)
            wanted = CachedTokens().extended(mask, batch, count)
            kept = held.common_prefix(wanted._replace(tokens=self._tokens_of(prompt, wanted)))
            if self._has_states and (kept.length < held.length or self._progress.has_failed):
                kept = CachedTokens()
            self._progress.change(kept)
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
        if afresh and self.follows:  # transformers 5.17's chunked prefill does this.
            raise NotImplementedError(
                "This way of generating starts from the first token. Pass the whole conversation."
            )
        return afresh

    def record(self, body: Any, inputs: dict[str, Any]) -> None:
        """Note the tokens of the step just planned."""
        self._progress.record(self._tokens_of(inputs, self._progress.planned))
        if has_mrope(body):
            self._progress.record_mrope(inputs["position_ids"])

    def rope_deltas(self, batch: int) -> Tensor:
        """For each prompt that goes on from our rows, which may be repeated for its beams."""
        deltas = self._progress.cached.rope_deltas()
        return deltas[torch.arange(batch) * len(deltas) // batch]

    def _tokens_of(self, inputs: dict[str, Any], rows: CachedTokens) -> Tensor | None:
        """None if their keys would be of no use to another prompt that starts with them."""
        is_steady = self._steady_length is None or rows.length <= self._steady_length
        return ids_and_positions(inputs) if is_steady else None

    def changes_frequencies(self, mask: Tensor | None, length: int) -> bool:
        """Whether this step would give a row other rotary frequencies than its keys have."""
        held, steady = self._progress.cached, self._steady_length
        if steady is None or held.length == 0:
            return False
        if self._has_late_keys or length <= steady:
            return self._has_late_keys
        lengths = length if mask is None else (mask != 0).sum(1).cpu().numpy()
        return _passes(steady, held.real.sum(1), lengths)

    def plan(
        self, body: Any, mask: Any, batch: int, count: int, afresh: bool = False
    ) -> dict[str, Tensor]:
        """Begin a step of `count` tokens a row, and return its plan. A mask syncs."""
        before = CachedTokens() if afresh else self._progress.cached
        self._check_room(batch, before.length + count)
        check_caches_fit(body, self.caches, self._autocast, "Call make_cache again.")
        if before.length == 0 or self._view is None or self._view.body is not body:
            self._view = self._make_view(body)  # The model may have changed.
        after = before.extended(mask, batch, count)
        may_be_stale = spec_of(body).recomputes and not afresh
        if may_be_stale and self.changes_frequencies(torch.from_numpy(after.real), after.length):
            raise IndexError(f"{FEED_ANEW.format(self._steady_length)} First reset() the cache.")
        self._progress.begin(before, after)
        self._has_late_keys &= before.length > 0

        earlier, real = after.real[:, : before.length], after.real[:, before.length :]
        positions = np.where(real, earlier.sum(1, keepdims=True) + real.cumsum(1) - 1, -1)
        plan = {POSITIONS: positions}
        if (real[:, :-1] > real[:, 1:]).any():  # A cache takes padding at a call's ends only.
            order = real.argsort(1, kind="stable")
            plan = {POSITIONS: np.take_along_axis(positions, order, 1), ORDER: order}
        if self._steady_length is not None:
            plan[LENGTHS] = after.real.sum(1, keepdims=True).repeat(count, 1)
        device = self._stored.device
        return {name: torch.from_numpy(x).to(device, non_blocking=True) for name, x in plan.items()}

    def _make_view(self, body: Any) -> _View:
        reading, length = probe.read(body, self._autocast), self.get_max_length()
        windows = [getattr(cache, "window", None) for cache in self.caches]
        if windows != [site.window(length) for site in reading.sites]:
            raise ValueError("This cache was made for another model. Call make_cache again.")
        return _View(body, make_view(body), reading.plan, marks_argument(body))

    def forward(self, body: Any, inputs: dict[str, Any]) -> Any:
        """Run one call of the base model on these caches."""
        for name in EXTRA_OUTPUTS:
            asked = inputs.pop(name, None)
            if getattr(body.config, name, False) if asked is None else asked:
                raise NotImplementedError(f"A cache from make_cache can't serve {name}=True.")
        if inputs.pop("use_cache", None) is False:
            raise ValueError("A cache from make_cache needs use_cache=True. Pass that with it.")
        if inputs.pop("is_causal", None) is False:
            raise NotImplementedError("A cache from make_cache can't serve is_causal=False.")
        if first_given(inputs, *PACKING_ARGUMENTS) is not None:
            raise ValueError("A cache from make_cache can't hold packed sequences. Use a Decoder.")
        inputs.pop("logits_to_keep", None)  # Gemma 4 would drop tokens before its last layers.
        as_tuple = inputs.pop("return_dict", None) is False
        mask = inputs.pop("attention_mask", None)
        is_planned = isinstance(mask, dict) and POSITIONS in mask
        plan = mask if is_planned else self._plan_direct_call(body, mask, inputs)
        if (order := plan.get(ORDER)) is not None:
            inputs = {name: reorder(name, x, order) for name, x in inputs.items()}
        if inputs.get("position_ids") is None:  # `generate` makes none if a forward names none.
            inputs["position_ids"] = plan[POSITIONS].clamp(min=0)
        assert self._view is not None
        caches, view = list(self.caches), self._view.view
        indices = [plan[POSITIONS]] * len(caches)
        context = ForwardContext(self._view.plan, caches, indices, plan.get(LENGTHS))
        marks = inputs.get(self._view.marks or "") if plan[POSITIONS].shape[1] > 1 else None
        if is_masked := needs_own_masks(marks, plan[POSITIONS], None):
            inputs["attention_mask"] = plan[POSITIONS] >= 0
        with own_masks(view) if is_masked else nullcontext():
            outputs = run_view(view, context, inputs, view.forward)  # The body's hooks have run.
        self._progress.done = True
        hidden = outputs.last_hidden_state
        if order is not None:
            hidden = hidden.take_along_dim(order.argsort(1)[..., None], 1)
        names = [x for x in CACHE_ARGUMENTS if x in type(outputs).__dataclass_fields__]
        outputs = type(outputs)(last_hidden_state=hidden, **dict.fromkeys(names[-1:], self))
        return outputs.to_tuple() if as_tuple else outputs

    def _plan_direct_call(self, body: Any, mask: Any, inputs: dict[str, Any]) -> dict[str, Tensor]:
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
            if has_mrope(body) and (
                holds_more_than_ids(inputs) or self._progress.cached.has_unknown
            ):
                raise ValueError(
                    "With and after images or embeddings, this model needs its M-RoPE "
                    "position_ids, as from its get_rope_index. Pass them, or use generate."
                )
            inputs["position_ids"] = torch.arange(start, start + count, device=tokens.device)[None]
        plan = self.plan(body, mask, batch, count)
        self.record(body, inputs)
        return plan

    def _check_room(self, batch: int, length: int) -> None:
        if length > (most := self.get_max_length()):
            raise IndexError(
                f"That makes {length} tokens, but the cache has max_length={most}. Make a longer "
                "one, with room for any guessed tokens, or reset() it if direct calls have left an "
                "earlier conversation in it."
            )
        self._check_rows(batch)

    def _check_rows(self, batch: int) -> None:
        if batch > (rows := len(self._stored)):
            raise ValueError(
                f"The cache has batch_size={rows}, got {batch} rows. It needs the prompts times "
                "num_beams or num_return_sequences."
            )
