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
from safeops.hf.inputs import has_mrope, holds_more_than_ids, marks_argument
from safeops.hf.models import spec_of
from safeops.hf.packing import first_given, with_marks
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
        backend: For each cache, and for experts.
    """
    check_size("max_length", max_length)
    model, autocast, _ = unwrap(model)
    reading = support.read_model(model, max_length, autocast, "make_cache")
    from safeops.hf.generation_cache import GenerationCache

    mixers = reading.mixers(body_of(model), max_length, backend)
    caches = [x.make_cache(batch_size, max_length, cache_dtype=cache_dtype) for x in mixers]
    adapt_for_generate(model)
    return GenerationCache(
        nn.ModuleList(caches), max_length, autocast, reading.change_within(max_length)
    )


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
        inputs = with_marks(by_name(self, args, kwargs))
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

    def _prepare_generation_config(self, *args: Any, **kwargs: Any) -> Any:
        """Even a `generate` that was looked up before `make_cache` was called comes here."""
        config, inputs = super()._prepare_generation_config(*args, **kwargs)  # type: ignore[misc]
        if (cache := _our_cache(inputs)) is not None:
            marks = marks_argument(body_of(self)) or ""
            if inputs.get(marks) is not None and not inputs[marks].any():
                del inputs[marks]  # A processor returns them for text too.
            if "cache_params" in self.safeops_parameters:  # Mamba, before transformers 5.27
                inputs = {name: x for name, x in inputs.items() if name not in CACHE_ARGUMENTS}
                inputs["cache_params"] = cache
        return config, inputs

    def _prefill(
        self, input_ids: Tensor, config: Any, inputs: dict[str, Any], *args: Any, **kwargs: Any
    ) -> Any:
        """Here the prompt is whole, repeated for its beams, and has its mask and positions."""
        if (cache := _our_cache(inputs)) is not None:
            if "cache_params" in inputs and not cache.follows:  # All of the prompt will be fed.
                cache.reset()
            cache.keep_matching(inputs | {"input_ids": input_ids}, config.num_beams or 1)
        return super()._prefill(input_ids, config, inputs, *args, **kwargs)  # type: ignore[misc]

    def _prepare_position_ids_for_generation(self, tokens: Tensor, inputs: dict[str, Any]) -> Any:
        """Those of a whole prompt must not depend on what the cache holds from another."""
        if (cache := _our_cache(inputs)) is not None and not cache.follows:
            inputs = {name: x for name, x in inputs.items() if name not in CACHE_ARGUMENTS}
        elif cache is not None and has_mrope(body_of(self)):
            return _following_mrope(self, cache, tokens, inputs)
        return super()._prepare_position_ids_for_generation(tokens, inputs)  # type: ignore[misc]

    def prepare_inputs_for_generation(self, *args: Any, **kwargs: Any) -> Any:
        prepare = super().prepare_inputs_for_generation  # type: ignore[misc]
        if (cache := _our_cache(kwargs)) is None:
            return prepare(*args, **kwargs)
        given = kwargs.get("attention_mask")
        if spec_of(self).recomputes:
            inputs = _prepare_to_recompute(self, cache, *args, **kwargs)
        else:
            inputs = prepare(*args, **kwargs)
        if not isinstance(inputs.get("attention_mask"), dict):  # We weren't asked for a mask.
            tokens = first_given(inputs, "inputs_embeds", "input_ids")
            inputs["attention_mask"] = _plan(self, cache, given, tokens)
        cache.record(body_of(self), inputs)
        return inputs

    def create_masks_for_generate(self, *args: Any, **kwargs: Any) -> Any:
        if (cache := _our_cache(kwargs)) is None:
            from transformers.masking_utils import create_masks_for_generate

            stock = getattr(super(), "create_masks_for_generate", create_masks_for_generate)
            return vars(self).get(OWN_MASKS, stock)(*args, **kwargs)
        return _plan(self, cache, kwargs["attention_mask"], kwargs["inputs_embeds"])

    def __getstate__(self) -> dict[str, Any]:
        """The step that `generate` compiled is bound to this model, and not to a copy."""
        state: Any = super().__getstate__()
        return {name: x for name, x in state.items() if name != "_compiled_call"}


def _plan(model: Any, cache: "GenerationCache", mask: Any, tokens: Tensor) -> dict[str, Tensor]:
    batch, count = tokens.shape[:2]
    return cache.plan(body_of(model), mask, batch, count, cache.starts_afresh(mask, count))


def _following_mrope(
    model: Any, cache: "GenerationCache", tokens: Tensor, inputs: dict[str, Any]
) -> Tensor:
    """The model's own method would go on from its latest prompt, whichever cache that was for."""
    from transformers import GenerationMixin

    if holds_more_than_ids(inputs):
        raise NotImplementedError(
            "This model places an image by all that comes before it. Pass the whole conversation."
        )
    text: Tensor = GenerationMixin._prepare_position_ids_for_generation(model, tokens, inputs)
    return (text + cache.rope_deltas(len(text)))[None]


def _prepare_to_recompute(
    model: Any, cache: "GenerationCache", /, input_ids: Tensor, **inputs: Any
) -> Any:
    """The model's own method would drop our cache, and go by the length of the padded batch."""
    from transformers import GenerationMixin

    mask, length = inputs.get("attention_mask"), input_ids.shape[1]
    if mask is not None:
        length = mask.shape[1]
    elif cache.follows:  # transformers 5.27 drops a mask that has no padding.
        length = cache.get_seq_length() + (inputs.get("next_sequence_length") or length)
    if cache.changes_frequencies(mask, length):
        if input_ids.shape[1] != length:
            raise NotImplementedError(
                "At this length the model's rotary frequencies change, and all of its text must be "
                "fed anew. Pass the whole conversation as input_ids, without prefill_chunk_size."
            )
        cache.reset()
        inputs["next_sequence_length"] = None
    return GenerationMixin.prepare_inputs_for_generation(model, input_ids, **inputs)
