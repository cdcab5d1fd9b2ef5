"""Refuses, with the reason, any model that isn't known to give stock results on our caches.

Each private function below returns such a reason, or "" if it finds none.
"""

from collections.abc import Iterator
from importlib.util import find_spec
from typing import Any, Literal

from safeops._compat.wrappers import bare_module, read_forward, wrapped_module
from safeops.hf import gated_delta
from safeops.hf.models import MODELS, REFUSED, ModelSpec
from safeops.hf.subclass import Mixin, is_adapted

FIXED_ROPE_TYPES = ("default", "linear", "llama3", "yarn")
CHANGING_ROPE_TYPES = ("dynamic", "longrope")  # Their frequencies change past some length.


def is_transformers_model(model: Any) -> bool:
    return any(cls.__module__ == "transformers.modeling_utils" for cls in type(model).__mro__)


def check_model(
    model: Any, max_length: int, adapter: Literal["Decoder", "Engine", "make_cache"]
) -> None:
    if find_spec("transformers") is None:
        raise ImportError("safeops.hf needs transformers. Install safeops with its [hf] extra.")
    if not is_transformers_model(model):
        raise TypeError(f"model must be a transformers model, got {type(model).__name__}.")
    config = model.config
    if not (reason := _unknown_family(config)):
        spec = MODELS[config.model_type]
        limits = length_limits(config, spec, generate=adapter == "make_cache")
        reason = (
            _altered_model(model, spec)
            or _unsupported_mask(config, spec)
            or _unsupported_rope(config, spec)
            or _unsupported_hybrid(model, spec)
            or (_wrapped_base(model) if adapter == "make_cache" else "")
            or next((_too_long(*x, max_length) for x in limits if max_length > x[0]), "")
        )
    if reason:
        raise NotImplementedError(f"{adapter} can't serve {type(model).__name__}: {reason}.")


def length_limits(config: Any, spec: ModelSpec, *, generate: bool) -> Iterator[tuple[int, str]]:
    """Each length past which we would differ from transformers, and what happens there."""
    # transformers' own caches follow these two settings even where the model's masks ignore them.
    layer_types = set(getattr(config, "layer_types", None) or [])
    ignored = spec.sliding == "none" and not spec.gated_delta and layer_types != {"full_attention"}
    if ignored and (window := getattr(config, "sliding_window", None)) is not None:
        yield window, f"its config has a sliding window of {window} that its masks ignore"
    if size := getattr(config, "attention_chunk_size", None):
        yield size, "its config has an attention_chunk_size that its masks ignore"
    rope = getattr(config, "rope_parameters", None) or {}
    if spec.learned_positions:
        yield config.max_position_embeddings, "it has no position embeddings"
    elif (kind := rope.get("rope_type")) in CHANGING_ROPE_TYPES:
        limit = config.max_position_embeddings
        if kind == "longrope":
            limit = rope["original_max_position_embeddings"]
        yield limit, f"its {kind!r} rotary frequencies change"
    if generate and spec.generate_limit and hasattr(config, spec.generate_limit):
        yield getattr(config, spec.generate_limit), "its generate drops the cache"


def _too_long(limit: int, what: str, max_length: int) -> str:
    return f"{what} past {limit} tokens; keep max_length ({max_length}) within that"


def _unknown_family(config: Any) -> str:
    if config.model_type in MODELS:
        return ""
    if config.model_type in REFUSED:
        return REFUSED[config.model_type]
    reason = f"its model_type is {config.model_type!r}, not one of {', '.join(MODELS)}"
    if config.get_text_config().model_type in MODELS:
        reason += "; for its text model alone, load it with AutoModelForCausalLM"
    return reason


def _wrapped_base(model: Any) -> str:
    if "forward" in vars(model.base_model) or wrapped_module(model.base_model) is not None:
        return "its base model is compiled or wrapped; compile the whole model's forward instead"
    return ""


def _altered_model(model: Any, spec: ModelSpec) -> str:
    if getattr(model.config, "is_heterogeneous", False):
        return "its layers have configs of their own"
    if not hasattr(model, "lm_head"):
        return "it has no lm_head; load it with AutoModelForCausalLM"
    base_model = bare_module(model.base_model)
    for module in (model, base_model):
        stock = (x for x in type(module).__mro__ if not is_adapted(x) and Mixin not in x.__bases__)
        owner = next(cls for cls in stock if "forward" in vars(cls))
        is_stock = owner.__module__.startswith("transformers.models.")
        if read_forward(module).is_replaced or not is_stock:
            return f"{type(module).__name__} has its own forward, whose effect is unknown"
    mixers = map(spec.mixer, spec.decoder_layers(base_model))
    numbers = [getattr(mixer, "layer_idx", None) for mixer in mixers]
    if numbers != list(range(len(numbers))):
        return f"its layers' layer_idx must count up from 0, got {numbers}"
    if len({parameter.device for parameter in model.parameters()}) > 1:
        return "its weights are on several devices"
    return ""


def _unsupported_mask(config: Any, spec: ModelSpec) -> str:
    bidirectional = getattr(config, "use_bidirectional_attention", False)
    if bidirectional or not getattr(config, "is_causal", True):
        return "its attention is not causal"
    if getattr(config, "add_cross_attention", False):
        return "it has cross-attention"
    layer_types = set(getattr(config, "layer_types", None) or [])
    other = "linear_attention" if spec.gated_delta else "sliding_attention"
    if unknown := layer_types - {"full_attention", other}:
        return f"it has layers of type {', '.join(sorted(unknown))}"
    return ""


def _unsupported_rope(config: Any, spec: ModelSpec) -> str:
    rope = {} if spec.learned_positions else config.rope_parameters or {}
    by_layer_type = [part for part in rope.values() if isinstance(part, dict)]
    kinds = {part.get("rope_type", "default") for part in by_layer_type or [rope]}
    if others := kinds - {*FIXED_ROPE_TYPES, *(() if by_layer_type else CHANGING_ROPE_TYPES)}:
        return f"its rope_type is {min(others)!r}, not one of {', '.join(FIXED_ROPE_TYPES)}"
    return ""


def _unsupported_hybrid(model: Any, spec: ModelSpec) -> str:
    layers = spec.decoder_layers(bare_module(model.base_model))
    recurrent = [spec.mixer(layer) for layer in layers if spec.is_gated_delta(layer)]
    if len(recurrent) == len(layers):
        return "it has no layer of full attention"
    return next(filter(None, map(gated_delta.unsupported_layer, recurrent)), "")
