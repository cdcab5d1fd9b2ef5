"""Our caches as a transformers `Cache`.

Before each step, and outside what it compiles, `generate` asks the model for an attention mask.
There we plan the step, on the host, and answer with the step's positions. So the compiled
call sees one small tensor, and no number that changes.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor
from transformers.cache_utils import Cache, CacheLayerMixin

from safeops.hf import attention, support
from safeops.hf.attention import RECORDINGS, VIEW, View
from safeops.hf.migration import MaskMaker as MaskMaker  # pickles name it here
from safeops.hf.packing import MARKS
from safeops.hf.progress import Extent, Progress, extend, identify, shared_start

POSITIONS = "safeops_positions"  # our key in a dict of masks

attention.register()  # a cache may be unpickled in a new process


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
        return self.progress.extent.length

    def get_max_length(self) -> int:
        return self.max_length


class GenerationCache(Cache):  # type: ignore[misc]
    """Made by `make_cache`.

    Attributes:
        caches: Each layer's `KVCache`. Padding takes no slot in them.
    """

    _prompt_length: int | None = None  # of a whole prompt that is yet to be compared with ours
    _follows = False  # the prompt is no whole one, and goes on from our tokens

    def __init__(self, caches: Any) -> None:
        self.caches, self._progress = caches, Progress()
        super().__init__(layers=[_Layer(self._progress, cache.keys.shape[1]) for cache in caches])

    def reset(self) -> None:
        self._progress.change(Extent())

    def crop(self, tokens_to_remove: int) -> None:
        """Forget the last tokens. As in transformers, their number is given as a negative one."""
        if tokens_to_remove > 0:
            raise ValueError(
                f"crop takes minus the number of tokens to remove, got {tokens_to_remove}."
            )
        length = max(self.get_seq_length() + int(tokens_to_remove), 0)
        self._progress.change(self._progress.extent.cropped(length))

    def batch_select_indices(self, indices: Tensor) -> None:
        """Row n goes on from row `indices[n]`."""
        length, padding, _ = self._progress.extent
        if length == 0:
            return
        rows = torch.arange(len(padding), device="cpu")[torch.as_tensor(indices).cpu()]
        self._check_rows(len(rows))
        sources = rows.to(self.caches[0].keys.device)
        targets = torch.arange(len(rows), device=sources.device)
        for cache in self.caches:
            cache.copy_rows(sources, targets, length=length)
        self._progress.change(self._progress.extent.select(rows.tolist()))

    def reorder_cache(self, beam_idx: Tensor) -> None:
        self.batch_select_indices(beam_idx)

    def batch_repeat_interleave(self, repeats: int) -> None:
        rows = torch.arange(len(self._progress.extent.padding))
        self.batch_select_indices(rows.repeat_interleave(repeats))

    def __repr__(self) -> str:
        layers = f"{len(self.caches)} × {self.caches[0]}"
        return f"GenerationCache({self.get_seq_length()} tokens in {layers})"

    @contextmanager
    def generating(self, count: int, mask: Any, embedded: bool) -> Iterator[None]:
        """Around `generate`, given `count` tokens. A longer mask says that they follow ours."""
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
        held = self._progress.extent
        if self._follows:
            firsts = [row - row % beams for row in range(len(held.padding))]
            if held.tokens is not None and not torch.equal(held.tokens, held.tokens[firsts]):
                raise ValueError(
                    "A prompt's beams must start from the same tokens, but the cache's rows "
                    "differ, as after a beam search. Pass the whole conversation."
                )
        elif held.length > 0:
            embeds = prompt.get("inputs_embeds")
            batch, count = (prompt["input_ids"] if embeds is None else embeds).shape[:2]
            self._check_room(batch, count)
            wanted = extend(Extent(), prompt.get("attention_mask"), batch, count)
            self._progress.change(shared_start(held, wanted._replace(tokens=identify(prompt))))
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
        if afresh and self._follows:  # transformers 5.17's chunked prefill
            raise NotImplementedError(
                "This way of generating starts from the first token. Pass the whole conversation."
            )
        return afresh

    def record(self, inputs: dict[str, Any]) -> None:
        """Note the tokens of the step just planned."""
        self._progress.record(identify(inputs))

    def plan(self, body: Any, mask: Any, batch: int, count: int, afresh: bool = False) -> Tensor:
        """The positions of `count` more tokens a row. Reading a mask syncs."""
        first, before = self.caches[0], Extent() if afresh else self._progress.extent
        self._check_room(batch, end := before.length + count)
        support.check_cache_fits(body, first, "Call make_cache again.")
        if [cache.window for cache in self.caches] != support.windows(body):
            raise ValueError("This cache was made for another model. Call make_cache again.")
        after = extend(before, mask, batch, count)
        if before.length == 0 or VIEW not in vars(body):  # the model may have changed
            setattr(body, VIEW, View(body))
        self._progress.begin(before, after)
        positions = np.arange(before.length, end) - np.array(after.padding)[:, None]
        return torch.from_numpy(positions).to(first.keys.device, non_blocking=True)

    def serve(self, body: Any, inputs: dict[str, Any]) -> Any:
        """The base model's forward."""
        for name in RECORDINGS:
            asked = inputs.pop(name, None)
            if getattr(body.config, name, False) if asked is None else asked:
                raise NotImplementedError(f"A cache from make_cache can't serve {name}=True.")
        if inputs.pop("use_cache", None) is False:
            raise ValueError("A cache from make_cache needs use_cache=True. Pass that with it.")
        if inputs.pop("is_causal", None) is False:
            raise NotImplementedError("A cache from make_cache can't serve is_causal=False.")
        if any(inputs.get(name) is not None for name in MARKS):
            raise ValueError("A cache from make_cache can't hold packed sequences. Use a Decoder.")
        as_tuple = inputs.pop("return_dict", None) is False
        mask = inputs.pop("attention_mask", None)
        if isinstance(mask, dict) and POSITIONS in mask:
            positions = mask[POSITIONS]
        else:
            positions = self._plan_direct_call(body, mask, inputs)
        outputs = attention.run(
            getattr(body, VIEW).module.forward, self.caches, positions, **inputs
        )
        self._progress.done = True
        name = "cache" if "cache" in type(outputs).__dataclass_fields__ else "past_key_values"
        outputs = type(outputs)(last_hidden_state=outputs.last_hidden_state, **{name: self})
        return outputs.to_tuple() if as_tuple else outputs

    def _plan_direct_call(self, body: Any, mask: Any, inputs: dict[str, Any]) -> Tensor:
        """For a call of the model that doesn't come from `generate`."""
        if torch.compiler.is_compiling():
            raise NotImplementedError(
                "A cache from make_cache is compiled by generate alone. For your own loop, compile "
                "a safeops.hf.Decoder."
            )
        given = (inputs.get(name) for name in ("input_ids", "inputs_embeds"))
        if (tokens := next((x for x in given if x is not None), None)) is None:
            raise ValueError("The model needs input_ids or inputs_embeds.")
        start, (batch, count) = self.get_seq_length(), tokens.shape[:2]
        if inputs.get("position_ids") is None:
            inputs["position_ids"] = torch.arange(start, start + count, device=tokens.device)[None]
        positions = self.plan(body, mask, batch, count)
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
