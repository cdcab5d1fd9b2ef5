"""Refuses, with the reason, any model that isn't known to give stock results on our caches.

Each function below `check_model` returns such a reason, or "" if it finds none.
"""

from importlib.util import find_spec
from typing import Any, Literal

from safeops.hf import gated_delta
from safeops.hf.models import MODELS, ModelSpec
from safeops.hf.subclass import Mixin, is_adapted

FIXED_ROPE_TYPES = ("default", "linear", "llama3", "yarn")
CHANGING_ROPE_TYPES = ("dynamic", "longrope")  # Their frequencies change past some length.


def check_model(model: Any, max_length: int, adapter: Literal["Decoder", "make_cache"]) -> None:
    if find_spec("transformers") is None:
        raise ImportError("safeops.hf needs transformers. Install safeops with its [hf] extra.")
    from transformers import PreTrainedModel

    if not isinstance(model, PreTrainedModel):
        raise TypeError(
            f"model must be a transformers model, got {type(model).__name__}. "
            "Unwrap it first, and don't compile it yourself."
        )
    config = model.config
    if not (reason := _unknown_family(config, serves_hybrids=adapter == "Decoder")):
        spec = MODELS[config.model_type]
        reason = (
            _altered_model(model, spec)
            or _unsupported_mask(config, spec, max_length)
            or _unsupported_positions(config, spec, max_length)
            or _unsupported_hybrid(model, spec)
            or (_dropped_cache(config, spec, max_length) if adapter == "make_cache" else "")
        )
    if reason:
        raise NotImplementedError(f"{adapter} can't serve {type(model).__name__}: {reason}.")


def _unknown_family(config: Any, serves_hybrids: bool) -> str:
    served = [name for name, spec in MODELS.items() if serves_hybrids or spec.gated_delta is None]
    if config.model_type in served:
        return ""
    reason = f"its model_type is {config.model_type!r}, not one of {', '.join(served)}"
    if config.model_type in MODELS:
        reason += "; use a Decoder"
    elif config.get_text_config().model_type in served:
        reason += "; for its text model alone, load it with AutoModelForCausalLM"
    return reason


def _altered_model(model: Any, spec: ModelSpec) -> str:
    if getattr(model.config, "is_heterogeneous", False):
        return "its layers have configs of their own"
    if not hasattr(model, "lm_head"):
        return "it has no lm_head; load it with AutoModelForCausalLM"
    for module in (model, model.base_model):
        stock = (x for x in type(module).__mro__ if not is_adapted(x) and Mixin not in x.__bases__)
        owner = next(cls for cls in stock if "forward" in vars(cls))
        if "forward" in vars(module) or not owner.__module__.startswith("transformers.models."):
            return f"{type(module).__name__} has its own forward, whose effect is unknown"
    mixers = map(spec.mixer, spec.decoder_layers(model.base_model))
    numbers = [getattr(mixer, "layer_idx", None) for mixer in mixers]
    if numbers != list(range(len(numbers))):
        return f"its layers' layer_idx must count up from 0, got {numbers}"
    if len({parameter.device for parameter in model.parameters()}) > 1:
        return "its weights are on several devices"
    return ""


def _unsupported_mask(config: Any, spec: ModelSpec, max_length: int) -> str:
    bidirectional = getattr(config, "use_bidirectional_attention", False)
    if bidirectional or not getattr(config, "is_causal", True):
        return "its attention is not causal"
    if getattr(config, "add_cross_attention", False):
        return "it has cross-attention"
    layer_types = set(getattr(config, "layer_types", None) or [])
    other = "linear_attention" if spec.gated_delta else "sliding_attention"
    if unknown := layer_types - {"full_attention", other}:
        return f"it has layers of type {', '.join(sorted(unknown))}"
    # transformers' own caches follow these settings even where the model's masks ignore them.
    window = getattr(config, "sliding_window", None)
    ignored = spec.sliding == "none" and not spec.gated_delta and layer_types != {"full_attention"}
    if ignored and window is not None and window < max_length:
        return (
            f"its config has a sliding window of {window} that its masks ignore; keep max_length "
            f"({max_length}) within that"
        )
    if (getattr(config, "attention_chunk_size", None) or max_length) < max_length:
        return "its config has an attention_chunk_size that its masks ignore"
    return ""


def _unsupported_positions(config: Any, spec: ModelSpec, max_length: int) -> str:
    if spec.learned_positions:
        limit, what = config.max_position_embeddings, "it has no position embeddings"
    else:
        rope = config.rope_parameters or {}
        by_layer_type = [part for part in rope.values() if isinstance(part, dict)]
        kinds = {part.get("rope_type", "default") for part in by_layer_type or [rope]}
        if not (others := kinds - set(FIXED_ROPE_TYPES)):
            return ""
        if by_layer_type or (kind := rope["rope_type"]) not in CHANGING_ROPE_TYPES:
            return f"its rope_type is {min(others)!r}, not one of {', '.join(FIXED_ROPE_TYPES)}"
        limit = config.max_position_embeddings
        if kind == "longrope":
            limit = rope["original_max_position_embeddings"]
        what = f"its {kind!r} rotary frequencies change"
    if max_length > limit:
        return f"{what} past {limit} tokens; keep max_length ({max_length}) within that"
    return ""


def _unsupported_hybrid(model: Any, spec: ModelSpec) -> str:
    layers = spec.decoder_layers(model.base_model)
    recurrent = [spec.mixer(layer) for layer in layers if spec.is_gated_delta(layer)]
    if len(recurrent) == len(layers):
        return "it has no layer of full attention"
    return next(filter(None, map(gated_delta.unsupported_layer, recurrent)), "")


def _dropped_cache(config: Any, spec: ModelSpec, max_length: int) -> str:
    limit = getattr(config, spec.generate_limit, max_length) if spec.generate_limit else max_length
    if max_length > limit:
        return (
            f"its generate drops the cache past {limit} tokens; keep max_length ({max_length}) "
            "within that, or use a Decoder"
        )
    return ""
