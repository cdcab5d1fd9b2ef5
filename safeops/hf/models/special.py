"""Decoders whose attention needs more of us, and multimodal wrappers."""

from typing import Any

from torch import Tensor

from safeops.hf.models.spec import ModelSpec


def _llama4_temperature(attention: Any, positions: Tensor) -> Tensor:
    scale: Tensor = ((positions + 1) // attention.floor_scale).log1p() * attention.attn_scale + 1
    return scale


def _adapt_llama4(view: Any) -> None:
    """Its layers without rotary embeddings scale each query by its column, and not its position."""
    for layer in view.layers:
        if (attention := layer.self_attn).attn_temperature_tuning and not attention.use_rope:
            attention.attn_temperature_tuning = False
            attention.safeops_query_scale = _llama4_temperature


def _gemma3n_needs_host(model: Any) -> bool:
    """Before transformers 5.27 it makes its constants, such as this, on the host each time."""
    return not any(hasattr(module, "std_multiplier") for module in model.modules())


MODELS = {
    "gemma3_text": ModelSpec(),
    "gemma3n_text": ModelSpec(needs_host=_gemma3n_needs_host),
    "gemma4_text": ModelSpec(),
    "gemma4_unified_text": ModelSpec(),
    "llama4_text": ModelSpec(adapt=_adapt_llama4),
    "minimax_m2": ModelSpec(),
    "phi3": ModelSpec(recomputes=True),
}

# The text models of wrappers, which transformers has no causal model for.
MODELS |= dict.fromkeys(
    ["qwen2_vl_text", "qwen2_5_vl_text", "qwen3_vl_text", "qwen3_vl_moe_text"], ModelSpec()
)

# Multimodal models that put their images or sounds among the embeddings of a text model's tokens.
WRAPPERS = {
    *("aya_vision", "cohere2_vision", "fuyu", "got_ocr2", "idefics3", "internvl", "smolvlm"),
    *("gemma3", "gemma3n", "gemma4", "gemma4_unified", "llama4", "mistral3"),
    *(
        "llava",
        "llava_next",
        "llava_onevision",
        "vipllava",
        "minimax_m3_vl",
        "moss_transcribe_diarize",
    ),
    *("qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe"),
    *("qwen4", "qwen4_exp", "qwen4_moe", "glm5_next"),
}
