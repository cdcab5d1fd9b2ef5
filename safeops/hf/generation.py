"""Our caches as a transformers `Cache`.

Before each step, and outside what it compiles, `generate` asks the model for an attention mask.
There we move the length on, on the host, and answer with the step's positions. So the compiled
call sees one small tensor, and no number that changes.
"""

from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor
from transformers.cache_utils import Cache, CacheLayerMixin
from transformers.masking_utils import create_masks_for_generate

from safeops.hf import attention, support
from safeops.hf.attention import CACHE_ARGUMENTS, RECORDINGS, Route, Routed

POSITIONS = "safeops_positions"  # our key in a dict of masks

attention.register()  # a cache may be unpickled in a new process


class _Layer(CacheLayerMixin):  # type: ignore[misc]
    """What transformers asks of a layer. The cache as a whole does the work."""

    is_compileable = is_croppable = True
    is_sliding = supports_early_init = False

    def __init__(self, owner: "GenerationCache", max_length: int) -> None:
        super().__init__()
        self.owner, self.max_length, self.is_initialized = owner, max_length, True

    def _refuse(self, *_: object, **__: object) -> NoReturn:
        raise NotImplementedError(
            "A cache from safeops.hf.make_cache serves only a model that make_cache was called "
            "with, and must be passed by keyword."
        )

    update = lazy_initialization = get_mask_sizes = _refuse

    def get_seq_length(self) -> int:
        return self.owner.length

    def get_max_length(self) -> int:
        return self.max_length


class GenerationCache(Cache, Routed):  # type: ignore[misc]
    """Made by `make_cache`.

    Attributes:
        caches: Each layer's `KVCache`. Padding takes no slot in them.
        length: The tokens of each row so far, padding included.
    """

    def __init__(self, caches: Any) -> None:
        super().__init__(layers=[_Layer(self, cache.keys.shape[1]) for cache in caches])
        self.caches = caches
        self.length = 0
        self._padding: list[int] = []  # the tokens on the left of each row

    def reset(self) -> None:
        self.length = 0

    def crop(self, tokens_to_remove: int) -> None:
        """Forget the last tokens. As in transformers, their number is given as a negative one."""
        if tokens_to_remove > 0:
            raise ValueError(
                f"crop takes minus the number of tokens to remove, got {tokens_to_remove}."
            )
        self.length = max(self.length + int(tokens_to_remove), 0)

    def batch_select_indices(self, indices: Tensor) -> None:
        """Row n goes on from row `indices[n]`."""
        if self.length == 0:
            return
        indices = torch.as_tensor(indices)
        rows = torch.arange(len(self._padding), device=indices.device)[indices]
        self._check_rows(len(rows))
        sources = rows.to(self.caches[0].keys.device)
        targets = torch.arange(len(rows), device=sources.device)
        for cache in self.caches:
            cache.copy_rows(sources, targets, length=self.length)
        self._padding = [self._padding[row] for row in rows.tolist()]

    def reorder_cache(self, beam_idx: Tensor) -> None:
        self.batch_select_indices(beam_idx)

    def batch_repeat_interleave(self, repeats: int) -> None:
        self.batch_select_indices(torch.arange(len(self._padding)).repeat_interleave(repeats))

    def __repr__(self) -> str:
        return f"GenerationCache({self.length} tokens in {len(self.caches)} × {self.caches[0]})"

    def advance(self, route: Route, mask: Any, batch: int, count: int) -> Tensor:
        """Take `count` more tokens a row, and return their positions. Reading a mask syncs."""
        first, end = self.caches[0], self.length + count
        if end > self.get_max_length():
            raise IndexError(
                f"That makes {end} tokens, but the cache has max_length={self.get_max_length()}. "
                "Make a longer one, or reset() it if it holds an earlier conversation."
            )
        self._check_rows(batch)
        support.check_cache_fits(route.body, first, "Call make_cache again.")
        if [cache.window for cache in self.caches] != support.windows(route.body):
            raise ValueError("This cache was made for another model. Call make_cache again.")
        padding = [0] * batch if mask is None else self._read_padding(mask, batch, end)
        before, now = ([min(n, self.length) for n in x] for x in (self._padding, padding))
        if self.length > 0 and before != now:
            raise ValueError(
                f"The cache holds {len(before)} rows with {before} tokens of padding, got {batch} "
                f"with {now}. Pass the same attention_mask, extended, or reset() the cache."
            )
        if self.length == 0 or route.view is None:  # the model may have changed since the last one
            route.view = attention.reroute(route.body)
        self.length, self._padding = end, padding
        positions = np.arange(end - count, end) - np.array(padding)[:, None]
        return torch.from_numpy(positions).to(first.keys.device, non_blocking=True)

    def serve(self, route: Route, input_ids: Tensor | None = None, **inputs: Any) -> Any:
        """The base model's forward."""
        for name in RECORDINGS:
            asked = inputs.pop(name, None)
            if getattr(route.body.config, name, False) if asked is None else asked:
                raise NotImplementedError(f"A cache from make_cache can't serve {name}=True.")
        if inputs.pop("use_cache", None) is False:
            raise ValueError("A cache from make_cache needs use_cache=True.")
        if inputs.pop("is_causal", None) is False:
            raise NotImplementedError("A cache from make_cache can't serve is_causal=False.")
        as_tuple = inputs.pop("return_dict", None) is False
        mask, start = inputs.pop("attention_mask", None), None
        if isinstance(mask, dict) and POSITIONS in mask:
            positions = mask[POSITIONS]
        else:
            start = self.length
            positions = self._advance_directly(route, mask, input_ids, inputs)
        try:
            outputs = attention.run(
                route.view.forward, self.caches, positions, input_ids=input_ids, **inputs
            )
        except BaseException:
            if start is not None:
                self.length = start
            raise
        name = "cache" if "cache" in type(outputs).__dataclass_fields__ else "past_key_values"
        outputs = type(outputs)(last_hidden_state=outputs.last_hidden_state, **{name: self})
        return outputs.to_tuple() if as_tuple else outputs

    def _advance_directly(
        self, route: Route, mask: Any, input_ids: Tensor | None, inputs: dict[str, Any]
    ) -> Tensor:
        """For a call of the model that doesn't come from `generate`."""
        if torch.compiler.is_compiling():
            raise NotImplementedError(
                "A cache from make_cache is compiled by generate alone. For your own loop, compile "
                "a safeops.hf.Decoder."
            )
        tokens = inputs.get("inputs_embeds") if input_ids is None else input_ids
        if tokens is None:
            raise ValueError("The model needs input_ids or inputs_embeds.")
        batch, count = tokens.shape[:2]
        positions = self.advance(route, mask, batch, count)
        if inputs.get("position_ids") is None:
            ids = torch.arange(self.length - count, self.length, device=tokens.device)
            inputs["position_ids"] = ids[None]
        return positions

    def _check_rows(self, batch: int) -> None:
        if batch > (rows := len(self.caches[0].keys)):
            raise ValueError(
                f"The cache has batch_size={rows}, got {batch} rows. It needs the prompts times "
                "num_beams or num_return_sequences."
            )

    def _read_padding(self, mask: Any, batch: int, end: int) -> list[int]:
        if not isinstance(mask, Tensor) or mask.ndim != 2:
            raise NotImplementedError("A cache from make_cache takes a 2-D attention_mask only.")
        if mask.shape != (batch, end):
            raise ValueError(
                f"attention_mask must be {[batch, end]}, for the {self.length} tokens in the "
                f"cache and the new ones, got {list(mask.shape)}. To start afresh, reset() it."
            )
        hidden = mask == 0
        holes = hidden[:, 1:] > hidden[:, :-1]
        padding: list[int] = torch.where(holes.any(), -1, hidden.sum(1)).tolist()
        if -1 in padding:
            raise NotImplementedError(
                "A cache from make_cache takes padding on the left only, but attention_mask has a "
                "0 after a 1. Tokenize with padding_side='left'."
            )
        return padding


class MaskMaker:
    """Stands in for `create_masks_for_generate`, which still serves every other cache."""

    def __init__(self, route: Route, original: Any) -> None:
        self.route, self.original = route, original

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        for name in CACHE_ARGUMENTS:
            if isinstance(cache := kwargs.get(name), GenerationCache):
                batch, count = kwargs["inputs_embeds"].shape[:2]
                mask = kwargs["attention_mask"]
                return {POSITIONS: cache.advance(self.route, mask, batch, count)}
        return (self.original or create_masks_for_generate)(*args, **kwargs)
