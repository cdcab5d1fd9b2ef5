"""Which models we serve. Anything not known to give the stock result is refused."""

from importlib.util import find_spec
from typing import Any

from safeops._compat import has_forward_hooks

# Causal softmax attention in every layer, and logits straight from lm_head.
MODEL_TYPES = ("llama", "mistral", "qwen2", "qwen3", "gemma", "olmo2", "smollm3")
# The others ("dynamic", "longrope") change their frequencies with the longest position in a call.
ROPE_TYPES = ("default", "linear", "llama3", "yarn")


def check_model(model: Any, max_length: int) -> None:
    if find_spec("transformers") is None:
        raise ImportError("safeops.hf needs transformers. Install safeops with its [hf] extra.")
    from transformers import PreTrainedModel

    if not isinstance(model, PreTrainedModel):
        raise TypeError(
            f"model must be a transformers model, got {type(model).__name__}. "
            "Unwrap it first, and compile the Decoder rather than the model."
        )
    if (reason := _obstacle(model, max_length)) is not None:
        raise NotImplementedError(f"Decoder can't serve {type(model).__name__}: {reason}.")


def _obstacle(model: Any, max_length: int) -> str | None:
    config = model.config
    if config.model_type not in MODEL_TYPES:
        return f"its model_type is {config.model_type!r}, not one of {', '.join(MODEL_TYPES)}"
    if not hasattr(model, "lm_head"):
        return "it has no lm_head; load it with AutoModelForCausalLM"
    for module in (model, model.model):
        owner = next(cls for cls in type(module).__mro__ if "forward" in vars(cls))
        if "forward" in vars(module) or not owner.__module__.startswith("transformers.models."):
            return f"{type(module).__name__} has its own forward, whose effect is unknown"
    if has_forward_hooks(model):
        return "it has forward hooks, which wouldn't run; register them on the Decoder instead"
    numbers = [getattr(layer.self_attn, "layer_idx", None) for layer in model.model.layers]
    if numbers != list(range(len(numbers))):
        return f"its layers' layer_idx must count up from 0, got {numbers}"
    if len({parameter.device for parameter in model.parameters()}) > 1:
        return "its weights are on several devices"
    if getattr(config, "use_bidirectional_attention", False) or not getattr(
        config, "is_causal", True
    ):
        return "its attention is not causal"

    rope_type = config.rope_parameters.get("rope_type", "default")
    if rope_type not in ROPE_TYPES:
        return f"its rope_type is {rope_type!r}, not one of {', '.join(ROPE_TYPES)}"
    layer_types = set(getattr(config, "layer_types", None) or ["sliding_attention"])
    if unknown := layer_types - {"full_attention", "sliding_attention"}:
        return f"it has layers of type {', '.join(sorted(unknown))}"
    window = getattr(config, "sliding_window", None)
    slides = "sliding_attention" in layer_types or config.model_type == "mistral"
    if slides and window is not None and window < max_length:
        return f"it has a sliding window of {window}; keep max_length ({max_length}) within that"
    return None
