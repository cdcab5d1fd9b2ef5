"""`make_cache`, and the methods that it adds to a model so that `generate` can use our cache.

Any call without such a cache goes on to the model's own methods.
"""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from safeops._backend import Backend
from safeops._checks import check_size
from safeops.hf import support
from safeops.hf.head import body_of
from safeops.hf.subclass import CACHE_ARGUMENTS, Mixin, adapt, by_name
from safeops.hf.unwrap import unwrap

if TYPE_CHECKING:  # It imports transformers, so the functions below import it when they run.
    from safeops.hf.generation_cache import GenerationCache

OWN_MASKS = "_safeops_own_masks"  # It holds a create_masks_for_generate that was set on the model.


def make_cache(
    model: Any,
    batch_size: int,
    max_length: int,
    *,
    cache_dtype: torch.dtype | None = None,
    backend: Backend = "auto",
) -> "GenerationCache":
    """A cache to pass to `model.generate` as `past_key_values`.

    The model and its base model become subclasses of their classes, which recognise such a cache.
    Their other calls work as before.

    Args:
        batch_size: The prompts times `num_beams` or `num_return_sequences`, or more.
        max_length: The padded prompt's length plus the new tokens and any guessed ones, or more.
        cache_dtype: `torch.float8_e4m3fn` stores keys and values in 8 bits.
        backend: Passed to each cache.
    """
    check_size("max_length", max_length)
    model, autocast, _ = unwrap(model)
    reading = support.read_model(model, max_length, autocast, "make_cache")
    from safeops.hf.generation_cache import GenerationCache

    mixers = reading.mixers(body_of(model), max_length, autocast, backend)
    caches = [x.make_cache(batch_size, max_length, cache_dtype=cache_dtype) for x in mixers]
    adapt_for_generate(model)
    return GenerationCache(nn.ModuleList(caches), max_length, autocast)


def adapt_for_generate(model: Any) -> None:
    adapt(body_of(model), BaseModelMixin)
    adapt(model, CausalLMMixin)
    if (own := vars(model).pop("create_masks_for_generate", None)) is not None:
        vars(model)[OWN_MASKS] = own


def _our_cache(inputs: Mapping[str, Any]) -> "GenerationCache | None":
    from safeops.hf.generation_cache import GenerationCache

    for name in CACHE_ARGUMENTS:
        if isinstance(cache := inputs.get(name), GenerationCache):
            return cache
    return None


class BaseModelMixin(Mixin):
    """Hands a base model's call over to our cache, if it was given one."""

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        inputs = by_name(self, args, kwargs)
        if (cache := _our_cache(inputs)) is None:
            return super().forward(*args, **kwargs)  # type: ignore[misc]
        return cache.forward(self, {n: x for n, x in inputs.items() if n not in CACHE_ARGUMENTS})


class CausalLMMixin(Mixin):
    """Tells our cache of each prompt and each step of `generate`."""

    def generate(self, *args: Any, **kwargs: Any) -> Any:
        if (cache := _our_cache(kwargs)) is None:
            return super().generate(*args, **kwargs)  # type: ignore[misc]
        if not isinstance(body_of(self), BaseModelMixin):
            raise ValueError("This model has another base model now. Call make_cache again.")
        embeds = kwargs.get("inputs_embeds")
        given = embeds, *args[:1], kwargs.get("inputs"), kwargs.get("input_ids")
        count = next((x.shape[1] for x in given if isinstance(x, Tensor) and x.ndim > 1), 1)
        with cache.generating(count, kwargs.get("attention_mask"), embeds is not None):
            return super().generate(*args, **kwargs)  # type: ignore[misc]

    def _prefill(
        self, input_ids: Tensor, config: Any, inputs: dict[str, Any], *args: Any, **kwargs: Any
    ) -> Any:
        """Here the prompt is whole, repeated for its beams, and has its mask and positions."""
        if (cache := _our_cache(inputs)) is not None:
            cache.keep_matching(inputs | {"input_ids": input_ids}, config.num_beams or 1)
        return super()._prefill(input_ids, config, inputs, *args, **kwargs)  # type: ignore[misc]

    def prepare_inputs_for_generation(self, *args: Any, **kwargs: Any) -> Any:
        inputs = super().prepare_inputs_for_generation(*args, **kwargs)  # type: ignore[misc]
        mask = inputs.get("attention_mask")
        if (cache := _our_cache(inputs)) is not None and isinstance(mask, dict):  # We planned it.
            cache.record(inputs)
        return inputs

    def create_masks_for_generate(self, *args: Any, **kwargs: Any) -> Any:
        if (cache := _our_cache(kwargs)) is None:
            from transformers.masking_utils import create_masks_for_generate

            stock = getattr(super(), "create_masks_for_generate", create_masks_for_generate)
            return vars(self).get(OWN_MASKS, stock)(*args, **kwargs)
        batch, count = kwargs["inputs_embeds"].shape[:2]
        mask = kwargs["attention_mask"]
        afresh = cache.starts_afresh(mask, count)
        return cache.plan(body_of(self), mask, batch, count, afresh)

    def __getstate__(self) -> dict[str, Any]:
        """The step that `generate` compiled is bound to this model, and not to a copy."""
        state: Any = super().__getstate__()
        return {name: x for name, x in state.items() if name != "_compiled_call"}
