"""Prepares a model for `generate` on our caches."""

from typing import TYPE_CHECKING, Any

import torch

from safeops._backend import Backend
from safeops._checks import check_size
from safeops.cache import KVCache
from safeops.hf import support

if TYPE_CHECKING:
    from safeops.hf.generation import GenerationCache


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
        backend: Passed to each `KVCache`.
    """
    check_size("max_length", max_length)
    support.check_model(model, max_length, "make_cache")
    limit = getattr(model.config, "original_max_position_embeddings", max_length)
    if model.config.model_type == "phi3" and max_length > limit:
        raise NotImplementedError(
            f"make_cache can't serve {type(model).__name__}: its generate drops the cache past "
            f"{limit} tokens; keep max_length ({max_length}) within that, or use a Decoder."
        )
    from safeops.hf.generation import GenerationCache  # they import transformers
    from safeops.hf.routing import route

    sizes = (batch_size, max_length), batch_size
    cache = GenerationCache(support.make_layer_caches(model, KVCache, *sizes, cache_dtype, backend))
    route(model)
    return cache
