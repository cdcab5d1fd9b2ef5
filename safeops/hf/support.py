"""Which models we serve, and their caches. Anything not known to give stock results is refused."""

from collections.abc import Callable
from importlib.util import find_spec
from typing import Any

import torch
from torch import nn

from safeops.cache import KVCache, StateCache
from safeops.hf import delta
from safeops.hf.attention import attention_layers
from safeops.hf.subclass import Mixin, is_adapted

# All have causal softmax attention in every layer, and take their logits from lm_head.
# They differ in which layers `sliding_window` applies to.
NEVER_SLIDE = ("llama", "gemma", "olmo2", "gpt2")
ALWAYS_SLIDE = ("mistral", "mixtral", "phi3", "qwen3_moe")
SLIDE_BY_LAYER_TYPE = ("qwen2", "qwen3", "gemma2", "gemma3_text", "olmo3", "smollm3", "gpt_oss")
MODEL_TYPES = (*NEVER_SLIDE, *ALWAYS_SLIDE, *SLIDE_BY_LAYER_TYPE)
# These have full attention in some layers, and the gated delta rule in the others.
HYBRID_TYPES = ("qwen3_5_text", "qwen3_5_moe_text", "qwen3_next", "olmo_hybrid")
CAP_THEIR_LOGITS = ("gemma2", "gemma3_text")
FIXED_ROPE_TYPES = ("default", "linear", "llama3", "yarn")


def check_model(model: Any, max_length: int, user: str) -> None:
    if find_spec("transformers") is None:
        raise ImportError("safeops.hf needs transformers. Install safeops with its [hf] extra.")
    from transformers import PreTrainedModel

    if not isinstance(model, PreTrainedModel):
        raise TypeError(
            f"model must be a transformers model, got {type(model).__name__}. "
            "Unwrap it first, and don't compile it yourself."
        )
    config = model.config
    served = MODEL_TYPES + HYBRID_TYPES * (user == "Decoder")
    if config.model_type not in served:
        reason = f"its model_type is {config.model_type!r}, not one of {', '.join(served)}"
        if config.model_type in HYBRID_TYPES:
            reason += "; use a Decoder"
        elif config.get_text_config().model_type in served:
            reason += "; for its text model alone, load it with AutoModelForCausalLM"
    elif getattr(config, "is_heterogeneous", False):
        reason = "its layers have configs of their own"
    else:
        reason = _alteration(model) or _mask_obstacle(config, max_length)
        reason = reason or _position_obstacle(config, max_length) or _hybrid_obstacle(model)
    if reason:
        raise NotImplementedError(f"{user} can't serve {type(model).__name__}: {reason}.")


def make_layer_caches(
    model: Any,
    make: Callable[..., KVCache],
    sizes: tuple[int, int],
    rows: int,
    dtype: torch.dtype | None,
    backend: str,
) -> nn.ModuleList:
    """One cache for each layer. `make` is KVCache or KVCache.paged, and `sizes` its first two."""
    if dtype not in (None, model.dtype, torch.float8_e4m3fn):
        raise ValueError(
            f"cache_dtype must be the model's {model.dtype} or torch.float8_e4m3fn, got {dtype!r}."
        )
    config, body = model.config, model.base_model
    heads = (
        config.num_attention_heads if config.model_type == "gpt2" else config.num_key_value_heads
    )
    options = {"dtype": dtype or model.dtype, "device": model.device, "backend": backend}
    return nn.ModuleList(
        _make_state(attention, rows, options | {"dtype": model.dtype})
        if _is_linear(attention)
        else make(*sizes, heads, attention.head_dim, window=window, **options)
        for attention, window in zip(attention_layers(body), windows(body), strict=True)
    )


def _is_linear(attention: Any) -> bool:
    return hasattr(attention, "conv1d")


def _make_state(layer: Any, rows: int, options: dict[str, Any]) -> StateCache:
    options = options | {"conv_dim": layer.conv_dim, "conv_size": layer.conv_kernel_size}
    options["dtype"] = torch.promote_types(options["dtype"], torch.float32)
    return StateCache(rows, layer.num_v_heads, layer.head_k_dim, layer.head_v_dim, **options)


def check_cache_fits(body: Any, cache: KVCache, remedy: str) -> None:
    """A model can be moved or cast after its caches are made."""
    weight, keys = body.get_input_embeddings().weight, cache.keys
    if weight.device != keys.device or (weight.dtype != keys.dtype and cache.key_scales is None):
        raise ValueError(
            f"The model is now {weight.dtype} on {weight.device}, but its caches are "
            f"{keys.dtype} on {keys.device}. {remedy}"
        )


def logit_cap(config: Any) -> float | None:
    return config.final_logit_softcapping if config.model_type in CAP_THEIR_LOGITS else None


def windows(body: Any) -> list[int | None]:
    """Each layer's, as the model's masks apply them."""
    config, count = body.config, len(attention_layers(body))
    slides = [config.model_type in ALWAYS_SLIDE] * count
    if config.model_type in SLIDE_BY_LAYER_TYPE:
        slides = [kind == "sliding_attention" for kind in config.layer_types[:count]]
    return [config.sliding_window if sliding else None for sliding in slides]


def _alteration(model: Any) -> str:
    if not hasattr(model, "lm_head"):
        return "it has no lm_head; load it with AutoModelForCausalLM"
    for module in (model, model.base_model):
        stock = (x for x in type(module).__mro__ if not is_adapted(x) and Mixin not in x.__bases__)
        owner = next(cls for cls in stock if "forward" in vars(cls))
        if "forward" in vars(module) or not owner.__module__.startswith("transformers.models."):
            return f"{type(module).__name__} has its own forward, whose effect is unknown"
    numbers = [getattr(layer, "layer_idx", None) for layer in attention_layers(model.base_model)]
    if numbers != list(range(len(numbers))):
        return f"its layers' layer_idx must count up from 0, got {numbers}"
    if len({parameter.device for parameter in model.parameters()}) > 1:
        return "its weights are on several devices"
    return ""


def _hybrid_obstacle(model: Any) -> str:
    layers = attention_layers(model.base_model)
    if all(map(_is_linear, layers)):
        return "it has no layer of full attention"
    return next(filter(None, (delta.obstacle(x) for x in layers if _is_linear(x))), "")


def _mask_obstacle(config: Any, max_length: int) -> str:
    bidirectional = getattr(config, "use_bidirectional_attention", False)
    if bidirectional or not getattr(config, "is_causal", True):
        return "its attention is not causal"
    if getattr(config, "add_cross_attention", False):
        return "it has cross-attention"
    layer_types = getattr(config, "layer_types", None) or []
    other = "linear_attention" if config.model_type in HYBRID_TYPES else "sliding_attention"
    if unknown := set(layer_types) - {"full_attention", other}:
        return f"it has layers of type {', '.join(sorted(unknown))}"
    # transformers' own caches follow these settings even where the model's masks ignore them.
    window = getattr(config, "sliding_window", None)
    slides = config.model_type in NEVER_SLIDE and set(layer_types) != {"full_attention"}
    if slides and window is not None and window < max_length:
        return (
            f"its config has a sliding window of {window} that its masks ignore; keep max_length "
            f"({max_length}) within that"
        )
    if (getattr(config, "attention_chunk_size", None) or max_length) < max_length:
        return "its config has an attention_chunk_size that its masks ignore"
    return ""


def _position_obstacle(config: Any, max_length: int) -> str:
    if config.model_type == "gpt2":
        limit, what = config.max_position_embeddings, "it has no position embeddings"
    else:
        rope = config.rope_parameters or {}
        parts = [part for part in rope.values() if isinstance(part, dict)]  # one a layer type
        kinds = {part.get("rope_type", "default") for part in parts or [rope]}
        if not (changing := kinds - set(FIXED_ROPE_TYPES)):
            return ""
        if parts or (kind := rope["rope_type"]) not in ("dynamic", "longrope"):
            return f"its rope_type is {min(changing)!r}, not one of {', '.join(FIXED_ROPE_TYPES)}"
        limit = config.max_position_embeddings
        if kind == "longrope":
            limit = rope["original_max_position_embeddings"]
        what = f"its {kind!r} rotary frequencies change"
    if max_length > limit:
        return f"{what} past {limit} tokens; keep max_length ({max_length}) within that"
    return ""
