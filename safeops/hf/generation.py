"""Our caches as a transformers `Cache`.

Before each step, and outside what it compiles, `generate` asks the model for an attention mask.
There we plan the step, on the host, and answer with the step's positions. So the compiled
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
from safeops.hf.progress import Extent, Progress, extend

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


class GenerationCache(Cache, Routed):  # type: ignore[misc]
    """Made by `make_cache`.

    Attributes:
        caches: Each layer's `KVCache`. Padding takes no slot in them.
    """

    def __init__(self, caches: Any) -> None:
        self.caches, self._progress = caches, Progress()
        super().__init__(layers=[_Layer(self._progress, cache.keys.shape[1]) for cache in caches])

    def reset(self) -> None:
        self._progress.change(length=0)

    def crop(self, tokens_to_remove: int) -> None:
        """Forget the last tokens. As in transformers, their number is given as a negative one."""
        if tokens_to_remove > 0:
            raise ValueError(
                f"crop takes minus the number of tokens to remove, got {tokens_to_remove}."
            )
        self._progress.change(length=max(self.get_seq_length() + int(tokens_to_remove), 0))

    def batch_select_indices(self, indices: Tensor) -> None:
        """Row n goes on from row `indices[n]`."""
        length, padding = self._progress.extent
        if length == 0:
            return
        rows = torch.arange(len(padding), device="cpu")[torch.as_tensor(indices).cpu()]
        self._check_rows(len(rows))
        sources = rows.to(self.caches[0].keys.device)
        targets = torch.arange(len(rows), device=sources.device)
        for cache in self.caches:
            cache.copy_rows(sources, targets, length=length)
        self._progress.change(padding=tuple(padding[row] for row in rows.tolist()))

    def reorder_cache(self, beam_idx: Tensor) -> None:
        self.batch_select_indices(beam_idx)

    def batch_repeat_interleave(self, repeats: int) -> None:
        rows = torch.arange(len(self._progress.extent.padding))
        self.batch_select_indices(rows.repeat_interleave(repeats))

    def __repr__(self) -> str:
        layers = f"{len(self.caches)} × {self.caches[0]}"
        return f"GenerationCache({self.get_seq_length()} tokens in {layers})"

    def plan(self, route: Route, mask: Any, batch: int, count: int, afresh: bool = False) -> Tensor:
        """The positions of `count` more tokens a row. Reading a mask syncs."""
        first, before = self.caches[0], Extent() if afresh else self._progress.extent
        if (end := before.length + count) > self.get_max_length():
            raise IndexError(
                f"That makes {end} tokens, but the cache has max_length={self.get_max_length()}. "
                "Make a longer one, with room for any guessed tokens, or reset() it if it holds an "
                "earlier conversation."
            )
        self._check_rows(batch)
        support.check_cache_fits(route.body, first, "Call make_cache again.")
        if [cache.window for cache in self.caches] != support.windows(route.body):
            raise ValueError("This cache was made for another model. Call make_cache again.")
        after = extend(before, mask, batch, count)
        if before.length == 0 or route.view is None:  # the model may have changed since the last
            route.view = attention.reroute(route.body)
        self._progress.begin(before, after)
        positions = np.arange(before.length, end) - np.array(after.padding)[:, None]
        return torch.from_numpy(positions).to(first.keys.device, non_blocking=True)

    def serve(self, route: Route, inputs: dict[str, Any]) -> Any:
        """The base model's forward."""
        for name in RECORDINGS:
            asked = inputs.pop(name, None)
            if getattr(route.body.config, name, False) if asked is None else asked:
                raise NotImplementedError(f"A cache from make_cache can't serve {name}=True.")
        if inputs.pop("use_cache", None) is False:
            raise ValueError("A cache from make_cache needs use_cache=True. Pass that with it.")
        if inputs.pop("is_causal", None) is False:
            raise NotImplementedError("A cache from make_cache can't serve is_causal=False.")
        as_tuple = inputs.pop("return_dict", None) is False
        mask = inputs.pop("attention_mask", None)
        if isinstance(mask, dict) and POSITIONS in mask:
            positions = mask[POSITIONS]
        else:
            positions = self._plan_direct_call(route, mask, inputs)
        outputs = attention.run(route.view.forward, self.caches, positions, **inputs)
        self._progress.done = True
        name = "cache" if "cache" in type(outputs).__dataclass_fields__ else "past_key_values"
        outputs = type(outputs)(last_hidden_state=outputs.last_hidden_state, **{name: self})
        return outputs.to_tuple() if as_tuple else outputs

    def _plan_direct_call(self, route: Route, mask: Any, inputs: dict[str, Any]) -> Tensor:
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
        return self.plan(route, mask, batch, count)

    def _check_rows(self, batch: int) -> None:
        if batch > (rows := len(self.caches[0].keys)):
            raise ValueError(
                f"The cache has batch_size={rows}, got {batch} rows. It needs the prompts times "
                "num_beams or num_return_sequences."
            )


class MaskMaker:
    """Stands in for `create_masks_for_generate`, which still serves every other cache."""

    def __init__(self, route: Route, original: Any) -> None:
        self.route, self.original = route, original

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        for name in CACHE_ARGUMENTS:
            if isinstance(cache := kwargs.get(name), GenerationCache):
                batch, count = kwargs["inputs_embeds"].shape[:2]
                afresh = _starts_afresh(kwargs, count, cache.get_seq_length())
                mask = kwargs["attention_mask"]
                return {POSITIONS: cache.plan(self.route, mask, batch, count, afresh)}
        return (self.original or create_masks_for_generate)(*args, **kwargs)


def _starts_afresh(step: dict[str, Any], count: int, cached: int) -> bool:
    """Whether `generate` feeds the whole text again, as it does for guessed tokens."""
    mask, ids = step["attention_mask"], step.get("position_ids")
    if mask is not None:
        return bool(mask.shape[-1] == count)
    if cached == 0 or ids is None or (count == 1 and not step.get("is_first_iteration")):
        return False
    # It drops a mask of ones, and then only the position ids say where the step starts.
    if 0 < (start := int(ids[0, 0])) < cached:
        raise ValueError(
            f"The cache holds {cached} tokens, but generate goes on from token {start}. Pass a "
            "prompt that extends them, or reset() the cache."
        )
    return start == 0
